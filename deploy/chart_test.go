// Package deploy_test installs the chart on a real API server.
package deploy_test

import (
	"bytes"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	authenticationv1 "k8s.io/api/authentication/v1"
	corev1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"

	"github.com/csi-fence/csi-fence/deploy/inject"
	"github.com/csi-fence/csi-fence/deploy/manifest"
	"github.com/csi-fence/csi-fence/lease/leasetest"
)

const (
	namespace = leasetest.Namespace
	image     = "--set=image.repository=csi-fence,image.tag=dev"
	driver    = `--set-json=drivers=[{"namespace":"storage","selector":{"app":"disk-node"},"serviceAccount":"disk-node","mode":"observe"}]`
)

var create = metav1.CreateOptions{}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func render(args ...string) (string, error) {
	output, err := exec.Command("helm", slices.Concat([]string{"template", "csi-fence", "chart", "-n", namespace}, args)...).CombinedOutput()
	return string(output), err
}

func read(text string) manifest.File { return must(manifest.Read(strings.NewReader(text))) }

func injected(path string) string {
	options := inject.Options{Image: "csi-fence:dev", LeaseNamespace: namespace, Watchdog: "/dev/watchdog", MetricsPort: 9810}
	return string(must(inject.Inject(read(string(must(os.ReadFile(path)))), "", options)).Text)
}

type cluster struct {
	kubernetes.Interface
	config     *rest.Config
	kubeconfig string
}

func (c cluster) helm(t *testing.T, args ...string) {
	t.Helper()
	if output, err := exec.Command("helm", append(args, "-n", namespace, "--kubeconfig", c.kubeconfig)...).CombinedOutput(); err != nil {
		t.Fatalf("helm %s: %v\n%s", args, err, output)
	}
}

// as returns the configuration of a service account. With a node, its token is bound to a pod there, as kubelet's are.
func (c cluster) as(t *testing.T, namespace, account, node string) *rest.Config {
	var request authenticationv1.TokenRequest
	if node != "" {
		pod := must(c.CoreV1().Pods(namespace).Create(t.Context(), &corev1.Pod{
			ObjectMeta: metav1.ObjectMeta{GenerateName: account},
			Spec:       corev1.PodSpec{NodeName: node, ServiceAccountName: account, Containers: []corev1.Container{{Name: "main", Image: "main"}}},
		}, create))
		request.Spec.BoundObjectRef = &authenticationv1.BoundObjectReference{APIVersion: "v1", Kind: "Pod", Name: pod.Name, UID: pod.UID}
	}
	config := rest.AnonymousClientConfig(c.config)
	config.BearerToken = must(c.CoreV1().ServiceAccounts(namespace).CreateToken(t.Context(), account, &request, create)).Status.Token
	return config
}

func (c cluster) addAccount(t *testing.T, namespace, name string) {
	must(c.CoreV1().Namespaces().Create(t.Context(), &corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: namespace}}, create))
	must(c.CoreV1().ServiceAccounts(namespace).Create(t.Context(), &corev1.ServiceAccount{ObjectMeta: metav1.ObjectMeta{Name: name}}, create))
}

func TestOnARealAPIServer(t *testing.T) {
	env := leasetest.StartAPIServer(t, map[string]string{"disable-admission-plugins": "TaintNodesByCondition"})
	c := cluster{Interface: kubernetes.NewForConfigOrDie(env.Config), config: env.Config, kubeconfig: filepath.Join(t.TempDir(), "kubeconfig")}
	must(0, os.WriteFile(c.kubeconfig, env.KubeConfig, 0o600))
	c.addAccount(t, "storage", "disk-node")
	c.helm(t, "install", "csi-fence", "chart", image, driver, "-f", "chart/examples/local-driver.yaml")

	t.Run("every setting is valid", func(t *testing.T) {
		c.accepts(t, must(render(image, driver, "-f", "chart/examples/local-driver.yaml", "--set", "manageNamespace=true,image.pullSecrets={a,b},"+
			"proxy.metricsPort=9811,store=etcd,etcd.endpoints={https://a:2379},etcd.secret=etcd,etcd.caCert=ca.crt")))
	})
	t.Run("the example with witnesses is valid, and only it names their port", func(t *testing.T) {
		text := must(render(image, driver, "-f", "chart/examples/witnesses.yaml", "--set", "controller.detachAfter=30s"))
		c.accepts(t, text)
		if !strings.Contains(text, "{protocol: UDP, port: 9811,") || !strings.Contains(text, "witnessPort") || strings.Contains(must(render(image, driver)), "witness") {
			t.Errorf("got\n%s", text)
		}
	})
	t.Run("helm test's objects are valid, and values from before it existed still render", func(t *testing.T) {
		must(c.CoreV1().ServiceAccounts(namespace).Create(t.Context(), &corev1.ServiceAccount{ObjectMeta: metav1.ObjectMeta{Name: "csi-fence-drill"}}, create))
		c.accepts(t, must(render(image, "--set", "drill.storageClass=fast,drill.args={--detach},monitoring.dashboard=true,monitoring.labels.release=metrics")))
		must(render(image, "--set", "drill=null,monitoring=null"))
	})
	t.Run("inject's output is valid", func(t *testing.T) {
		for _, path := range must(filepath.Glob("inject/testdata/*.yaml")) {
			c.accepts(t, injected(path))
		}
	})
	t.Run("a node is confined to its own records", c.testAdmissionPolicy)
	t.Run("the webhook", c.testWebhook)
	t.Run("an order to enforce is not deleted by mistake", c.testDeletingTheModeOrder)
	t.Run("the local driver stays while a PV uses it", c.testRemovingTheLocalDriver)
	t.Run("the namespace goes only after the chart", c.testDeletingTheNamespace)
}

// accepts sends each object as a dry run that allows no unknown field.
func (c cluster) accepts(t *testing.T, text string) {
	t.Helper()
	for _, object := range read(text).Objects() {
		path := "/apis/" + object.APIVersion
		if object.APIVersion == "v1" {
			path = "/api/v1"
		}
		resources := must(c.Discovery().ServerResourcesForGroupVersion(object.APIVersion)).APIResources
		resource := resources[slices.IndexFunc(resources, func(r metav1.APIResource) bool { return r.Kind == object.Kind })]
		if resource.Namespaced {
			path += "/namespaces/" + object.Namespace
		}
		err := c.CoreV1().RESTClient().Patch("application/apply-patch+yaml").AbsPath(path, resource.Name, object.Name).Body(bytes.NewReader(object.Raw)).
			Param("dryRun", "All").Param("fieldValidation", "Strict").Param("fieldManager", "test").Param("force", "true").Do(t.Context()).Error()
		if err != nil {
			t.Errorf("%s: %v", object, err)
		}
	}
}

func TestTheExamplesRenderTheSameEveryTime(t *testing.T) {
	for _, example := range []string{"longhorn", "rook", "rook-drivers-chart", "nfs", "local-driver"} {
		args := []string{image, "-f", "chart/examples/" + example + ".yaml"}
		if diff := cmp.Diff(must(render(args...)), must(render(args...))); diff != "" {
			t.Errorf("%s: %s", example, diff)
		}
	}
}

func TestBadValuesNameTheCause(t *testing.T) {
	for want, values := range map[string]string{
		"image.repository": `image.repository=""`,
		"want string":      `image.tag=1.0`,
		"minProperties":    `drivers=[{"namespace":"a","selector":{},"serviceAccount":"a"}]`,
		"serviceAccount":   `drivers=[{"namespace":"a","selector":{"a":"b"}}]`,
		"/proxy/mode":      `proxy.mode="audit"`,
		"'driver'":         `driver=[]`,
		"etcd.endpoints":   `store="etcd"`,
		"localDriver.root": `localDriver.enabled=true`,
	} {
		if output, err := render(`--set-json=image={"repository":"csi-fence","tag":"1"},` + values); err == nil || !strings.Contains(output, want) {
			t.Errorf("%s: got %v, %.300s; want an error with %q", values, err, output, want)
		}
	}
}

func TestTheChartAndInjectGrantAProxyTheSame(t *testing.T) {
	rules := func(text, prefix string) map[string][]rbacv1.PolicyRule {
		byKind := map[string][]rbacv1.PolicyRule{}
		for _, object := range read(text).Objects() {
			if strings.HasSuffix(object.Kind, "Role") && strings.HasPrefix(object.Name, prefix) {
				var role rbacv1.Role
				must(0, object.Decode(&role))
				byKind[object.Kind] = role.Rules
			}
		}
		return byKind
	}
	fromChart, fromInject := rules(must(render(image, driver)), "csi-fence-proxy"), rules(injected("inject/testdata/bundle.yaml"), "csi-fence:proxy")
	if diff := cmp.Diff(fromChart, fromInject); diff != "" || len(fromChart) != 2 {
		t.Errorf("%d roles; -chart +inject:\n%s", len(fromChart), diff)
	}
}
