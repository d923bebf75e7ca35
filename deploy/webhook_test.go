package deploy_test

import (
	"context"
	"crypto/tls"
	"fmt"
	"log/slog"
	"net"
	"net/netip"
	"slices"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/kubernetes"

	"github.com/csi-fence/csi-fence/deploy/webhook"
	"github.com/csi-fence/csi-fence/fencing"
	"github.com/csi-fence/csi-fence/lease/leasetest"
)

const webhookName = "csi-fence-webhook"

// startReplica serves the chart's settings with the controller's own rights, and returns its port.
func (c cluster) startReplica(t *testing.T) int {
	settings := must(c.CoreV1().ConfigMaps(namespace).Get(t.Context(), webhookName, metav1.GetOptions{})).Data["config.json"]
	client := kubernetes.NewForConfigOrDie(c.as(t, namespace, "csi-fence-controller", ""))
	server := must(webhook.New([]byte(settings), func([]string) error { return nil }, client, namespace, slog.New(slog.NewTextHandler(t.Output(), nil))))
	listener := must(net.Listen("tcp", "127.0.0.1:0"))
	ctx, stop := context.WithCancel(t.Context())
	done := make(chan error)
	go func() { done <- server.Serve(ctx, listener) }()
	t.Cleanup(func() {
		stop()
		if err := <-done; err != nil {
			t.Error(err)
		}
	})
	return listener.Addr().(*net.TCPAddr).Port
}

func shakesHands(port int) bool {
	conn, err := tls.Dial("tcp", fmt.Sprint("127.0.0.1:", port), &tls.Config{InsecureSkipVerify: true})
	return err == nil && conn.Close() == nil
}

func (c cluster) patchWebhook(t *testing.T, operation string) {
	must(c.AdmissionregistrationV1().MutatingWebhookConfigurations().Patch(t.Context(), webhookName, types.JSONPatchType,
		[]byte("["+operation+"]"), metav1.PatchOptions{}))
}

func (c cluster) routeTo(t *testing.T, port int) {
	c.patchWebhook(t, fmt.Sprintf(`{"op":"replace","path":"/webhooks/0/clientConfig/service/port","value":%d}`, port))
}

func driverPod(change func(*corev1.Pod)) *corev1.Pod {
	pod := &corev1.Pod{
		ObjectMeta: metav1.ObjectMeta{Name: "disk-node", Labels: map[string]string{"app": "disk-node"}},
		Spec: corev1.PodSpec{ServiceAccountName: "disk-node", Containers: []corev1.Container{
			{Name: "registrar", Image: "registrar", Args: []string{"--kubelet-registration-path=/var/lib/kubelet/plugins/disk/csi.sock"}},
			{Name: "driver", Image: "driver"},
		}},
	}
	change(pod)
	return pod
}

func (c cluster) testWebhook(t *testing.T) {
	ctx := t.Context()
	// There are no pods, so the Service leads to this process.
	must(c.CoreV1().Services(namespace).Patch(ctx, webhookName, types.MergePatchType,
		[]byte(`{"spec":{"type":"ExternalName","externalName":"127.0.0.1"}}`), metav1.PatchOptions{}))
	c.routeTo(t, int(netip.MustParseAddrPort(leasetest.ReserveAddress(t)).Port()))
	admit := func(change func(*corev1.Pod)) (*corev1.Pod, error) {
		return c.CoreV1().Pods("storage").Create(ctx, driverPod(change), metav1.CreateOptions{DryRun: []string{metav1.DryRunAll}})
	}
	asItIs := func(*corev1.Pod) {}
	refused := func(change func(*corev1.Pod), cause string) func() bool {
		return func() bool { _, err := admit(change); return err != nil && strings.Contains(err.Error(), cause) }
	}
	wrapped := func() bool {
		pod, err := admit(asItIs)
		return err == nil && pod.Labels[fencing.WrappedLabel] == "true"
	}

	leasetest.Eventually(t, "with no replica, a driver's pod is refused", refused(asItIs, "connection refused"))
	must(admit(func(pod *corev1.Pod) { pod.Labels = nil }))

	first, second := c.startReplica(t), c.startReplica(t)
	// The API server follows a change of route a moment late, so the first replica's answer can pass for the second's.
	leasetest.Eventually(t, "both replicas have the certificate", func() bool { return shakesHands(first) && shakesHands(second) })
	c.routeTo(t, first)
	leasetest.Eventually(t, "the first replica wraps", wrapped)
	c.routeTo(t, second)
	leasetest.Eventually(t, "the second replica wraps", wrapped)
	pod := must(admit(asItIs))
	if args := pod.Spec.Containers[2].Args; !slices.Contains(args, "--mode=observe") || !slices.Contains(args, "--self-fence-after=15s") {
		t.Errorf("the sidecar has %q, want the driver's mode and the chart's defaults", args)
	}
	if again := must(admit(func(fresh *corev1.Pod) {
		fresh.Labels, fresh.Annotations, fresh.Spec = pod.Labels, pod.Annotations, pod.Spec
	})); len(again.Spec.Containers) != 3 {
		t.Errorf("a wrapped pod has %d containers after admission, want 3", len(again.Spec.Containers))
	}
	if windows := must(admit(func(pod *corev1.Pod) { pod.Spec.OS = &corev1.PodOS{Name: corev1.Windows} })); len(windows.Spec.Containers) != 2 {
		t.Error("a Windows pod was wrapped")
	}
	must(c.CoreV1().ServiceAccounts("storage").Create(ctx, &corev1.ServiceAccount{ObjectMeta: metav1.ObjectMeta{Name: "other"}}, create))
	leasetest.Eventually(t, "another account is refused", refused(func(pod *corev1.Pod) { pod.Spec.ServiceAccountName = "other" }, "serviceAccount"))
	leasetest.Eventually(t, "a pod with no registrar is refused", refused(func(pod *corev1.Pod) { pod.Spec.Containers[0].Args = nil }, "no container has"))

	must(c.CoreV1().Secrets(namespace).Patch(ctx, webhookName, types.MergePatchType, []byte(`{"data":null}`), metav1.PatchOptions{}))
	c.patchWebhook(t, `{"op":"remove","path":"/webhooks/0/clientConfig/caBundle"}`)
	leasetest.Eventually(t, "a lost certificate and caBundle are made anew", func() bool {
		configuration := must(c.AdmissionregistrationV1().MutatingWebhookConfigurations().Get(ctx, webhookName, metav1.GetOptions{}))
		return len(configuration.Webhooks[0].ClientConfig.CABundle) > 0 && wrapped()
	})

	c.patchWebhook(t, `{"op":"replace","path":"/webhooks/0/clientConfig/service/path","value":"/inject/newer"}`)
	leasetest.Eventually(t, "a replica with old settings refuses", refused(asItIs, "other settings"))
}
