package cli

import (
	"strings"
	"testing"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes/fake"

	"github.com/csi-fence/csi-fence/deploy/manifest"
	"github.com/csi-fence/csi-fence/fencing"
)

const nodePlugin = `apiVersion: apps/v1
kind: DaemonSet
metadata: {name: disk, namespace: storage}
spec:
  template:
    metadata: {labels: {app: disk}}
    spec:
      serviceAccountName: disk
      containers:
        - {name: driver, args: [--kubelet-registration-path=/var/lib/kubelet/plugins/disk/csi.sock]}
`

func pipeThrough(t *testing.T, input, args string) (stdout, stderr string, code int) {
	var out, errs strings.Builder
	root := newRootCommand()
	root.SetArgs(strings.Fields(args))
	root.SetIn(strings.NewReader(input))
	root.SetOut(&out)
	root.SetErr(&errs)
	code = run(t.Context(), root)
	return out.String(), errs.String(), code
}

func TestTheProxyAcceptsEveryFlagThatInjectWrites(t *testing.T) {
	wrapped, stderr, _ := pipeThrough(t, nodePlugin, "inject --image i --image-pull-policy never --mode Observe --failover auto --watchdog /dev/watchdog "+
		"--self-fence-after 4s --watchdog-timeout 2s --metrics-port 9810 --proxy-arg=--log-level=debug --store etcd --etcd-endpoints https://a,https://b "+
		"--etcd-prefix /p --etcd-secret s --etcd-cacert ca --etcd-cert crt --etcd-key key --etcd-username u --etcd-password-file password")
	file, err := manifest.Read(strings.NewReader(wrapped))
	if err != nil {
		t.Fatal(err, stderr)
	}
	var set appsv1.DaemonSet
	proxy := newProxyCommand()
	if err = file.Objects()[0].Decode(&set); err == nil {
		err = proxy.ParseFlags(set.Spec.Template.Spec.Containers[1].Args[1:])
	}
	if err != nil {
		t.Fatal(err)
	}
	if policy := set.Spec.Template.Spec.Containers[1].ImagePullPolicy; policy != corev1.PullNever || stderr != "" {
		t.Errorf("the pull policy is %q, with warnings %q", policy, stderr)
	}
	for flag, want := range map[string]string{
		"mode": "observe", "failover": "auto", "watchdog": "/host/watchdog/watchdog", "self-fence-after": "4s", "watchdog-timeout": "2s",
		"http-endpoint": ":9810", "log-level": "DEBUG", "etcd-endpoints": "[https://a,https://b]", "etcd-key": "/etc/csi-fence/etcd/key",
	} {
		if got := proxy.Flag(flag).Value.String(); got != want {
			t.Errorf("--%s is %q, want %q", flag, got, want)
		}
	}
	if bare, _, _ := pipeThrough(t, wrapped, "uninject -f -"); bare != nodePlugin {
		t.Errorf("uninject gave:\n%s", bare)
	}
}

func TestInjectRefusesASidecarThatCouldNotStart(t *testing.T) {
	for args, want := range map[string]string{
		"inject":                                              "--image is required",
		"inject --image i -f a -f b":                          "one file",
		"inject --image i --etcd-endpoints a":                 "--store etcd",
		"inject --image i --proxy-arg=--log-lvl=x":            "unknown flag",
		"inject --image i --proxy-arg=debug":                  "no flag",
		"inject --image i --proxy-arg=--heartbeat-interval=0": "must be positive",
		"inject --image i --proxy-arg=--self-fence-after=1ms": "a setting of its own",
		"inject --image i --proxy-arg=--store=etcd":           "a setting of its own",
		"inject --image i driver.yaml":                        "name a file with -f",
		"uninject driver.yaml":                                "name a file with -f",
	} {
		if stdout, stderr, code := pipeThrough(t, nodePlugin, args); code != 1 || stdout != "" || !strings.Contains(stderr, want) {
			t.Errorf("%s: exit %d, %d bytes and %q; want exit 1, no output and %q", args, code, len(stdout), stderr, want)
		}
	}
}

func TestInjectWarnsOfAutoFailoverWithNoWatchdog(t *testing.T) {
	if _, stderr, code := pipeThrough(t, nodePlugin, "inject --image i --failover auto"); code != 0 || !strings.Contains(stderr, "--watchdog") {
		t.Errorf("exit %d and %q, want a warning that names --watchdog", code, stderr)
	}
}

func TestUninstallIsRefusedOnlyWhileAPodIsWrapped(t *testing.T) {
	bare := &corev1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: "storage", Name: "bare"}}
	wrapped := &corev1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: "storage", Name: "disk", Labels: map[string]string{fencing.WrappedLabel: "true"}}}
	if err := refuseWhileWrapped(t.Context(), fake.NewClientset(bare)); err != nil {
		t.Error(err)
	}
	if err := refuseWhileWrapped(t.Context(), fake.NewClientset(bare, wrapped)); err == nil || !strings.Contains(err.Error(), "storage/disk") {
		t.Errorf("got %v, want a refusal that names the pod", err)
	}
}
