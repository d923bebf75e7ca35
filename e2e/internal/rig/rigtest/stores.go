package rigtest

import (
	"net/http"
	"os"
	"path/filepath"
	"testing"

	"github.com/go-logr/logr"
	corev1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
	"k8s.io/client-go/tools/clientcmd/api"
	"sigs.k8s.io/controller-runtime/pkg/log"

	"github.com/csi-fence/csi-fence/lease/etcd"
	"github.com/csi-fence/csi-fence/lease/kube"
	"github.com/csi-fence/csi-fence/lease/leasetest"
)

// StoreKind is a value of --store. With Etcd there is no Kubernetes at all.
type StoreKind string

// The stores.
const (
	Kube StoreKind = "kube"
	Etcd StoreKind = "etcd"
)

// proxyRules are all that a proxy is documented to need, and all that it gets here.
var proxyRules = []rbacv1.PolicyRule{
	{APIGroups: []string{"coordination.k8s.io"}, Resources: []string{"leases"}, Verbs: []string{"get", "list", "watch", "create", "update"}},
	{APIGroups: []string{""}, Resources: []string{"pods"}, Verbs: []string{"list", "watch"}},
	{APIGroups: []string{""}, Resources: []string{"persistentvolumeclaims"}, Verbs: []string{"get"}},
	{APIGroups: []string{""}, Resources: []string{"persistentvolumes"}, Verbs: []string{"get"}},
	{APIGroups: []string{"storage.k8s.io"}, Resources: []string{"storageclasses"}, Verbs: []string{"get"}},
	{APIGroups: []string{""}, Resources: []string{"events"}, Verbs: []string{"create", "patch"}},
}

var (
	etcdURL   = shared(func(t testing.TB) string { return "http://" + leasetest.StartEtcd(t, "http") })
	apiServer = shared(func(t testing.TB) *rest.Config {
		log.SetLogger(logr.Discard()) // Or envtest complains, with a stack trace.
		// envtest's own etcd does not sync, which would flatter every write.
		config := rest.CopyConfig(leasetest.StartAPIServer(t, map[string]string{"etcd-servers": etcdURL(t)}).Config)
		config.QPS, config.ContentType = -1, runtime.ContentTypeProtobuf
		return config
	})
)

func (c *Cluster) openEtcd() {
	store, err := etcd.New(etcd.Config{Endpoints: []string{etcdURL(c.t)}, Prefix: "/" + c.Name})
	Must(c.t, err)
	c.t.Cleanup(func() { Must(c.t, store.Close()) })
	c.Store, c.StoreFlags = store, []string{"--store", "etcd", "--etcd-prefix", "/" + c.Name, "--etcd-endpoints", etcdURL(c.t)}
}

func (c *Cluster) openKube() {
	ctx, config, meta := c.t.Context(), apiServer(c.t), metav1.ObjectMeta{Name: c.Name}
	store, err := kube.New(config, c.Name)
	Must(c.t, err)
	c.Store, c.Kube = store, kubernetes.NewForConfigOrDie(config)
	c.StoreFlags = []string{"--lease-namespace", c.Name, "--kubeconfig", writeKubeconfig(c.t, c.dir, config)}

	_, namespaceErr := c.Kube.CoreV1().Namespaces().Create(ctx, &corev1.Namespace{ObjectMeta: meta}, metav1.CreateOptions{})
	_, roleErr := c.Kube.RbacV1().ClusterRoles().Create(ctx, &rbacv1.ClusterRole{ObjectMeta: meta, Rules: proxyRules}, metav1.CreateOptions{})
	_, bindingErr := c.Kube.RbacV1().ClusterRoleBindings().Create(ctx, &rbacv1.ClusterRoleBinding{
		ObjectMeta: meta, RoleRef: rbacv1.RoleRef{Kind: "ClusterRole", Name: c.Name}, Subjects: []rbacv1.Subject{{Kind: rbacv1.UserKind, Name: c.Name}},
	}, metav1.CreateOptions{})
	Must(c.t, namespaceErr, roleErr, bindingErr)
}

// tap returns a way to the store, and the flags that lead a proxy through it. The proxy's user and ClusterRole have the cluster's name.
func (c *Cluster) tap(dir string) (*Tap, []string) {
	if c.Kube == nil {
		var protocols http.Protocols
		protocols.SetUnencryptedHTTP2(true)
		tap, bundle := newTap(c.t, etcdURL(c.t), &http.Transport{Protocols: &protocols}), filepath.Join(dir, "ca.pem")
		Must(c.t, os.WriteFile(bundle, tap.certificate, 0o600))
		return tap, []string{"--store", "etcd", "--etcd-prefix", "/" + c.Name, "--etcd-endpoints", "https://" + tap.Address, "--etcd-cacert", bundle}
	}
	config := rest.CopyConfig(apiServer(c.t))
	config.Impersonate.UserName = c.Name
	transport, err := rest.TransportFor(config)
	Must(c.t, err)
	tap := newTap(c.t, config.Host, transport)
	through := &rest.Config{Host: "https://" + tap.Address, TLSClientConfig: rest.TLSClientConfig{CAData: tap.certificate}}
	return tap, []string{"--lease-namespace", c.Name, "--kubeconfig", writeKubeconfig(c.t, dir, through)}
}

func writeKubeconfig(t testing.TB, dir string, config *rest.Config) string {
	const name = "rig"
	path := filepath.Join(dir, "kubeconfig")
	Must(t, clientcmd.WriteToFile(api.Config{
		Clusters:       map[string]*api.Cluster{name: {Server: config.Host, CertificateAuthorityData: config.CAData}},
		AuthInfos:      map[string]*api.AuthInfo{name: {ClientCertificateData: config.CertData, ClientKeyData: config.KeyData}},
		Contexts:       map[string]*api.Context{name: {Cluster: name, AuthInfo: name}},
		CurrentContext: name,
	}, path))
	return path
}
