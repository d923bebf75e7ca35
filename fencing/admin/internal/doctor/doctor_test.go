package doctor

import (
	"encoding/json"
	"errors"
	"slices"
	"testing"

	jsonpatch "gopkg.in/evanphx/json-patch.v4"
	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/util/intstr"

	"github.com/csi-fence/csi-fence/deploy/inject"
	"github.com/csi-fence/csi-fence/fencing"
	"github.com/csi-fence/csi-fence/fencing/admin/internal/leader"
	"github.com/csi-fence/csi-fence/lease"
)

// sound is one driver on one node, wrapped by the webhook.
func sound(t *testing.T) installation {
	options, selector := inject.Options{Image: "csi-fence:2", LeaseNamespace: "fence"}, map[string]string{"app": "disk"}
	set := &appsv1.DaemonSet{ObjectMeta: metav1.ObjectMeta{Namespace: "storage", Name: "disk", UID: "set"}, Spec: appsv1.DaemonSetSpec{
		Selector: &metav1.LabelSelector{MatchLabels: selector},
		Template: corev1.PodTemplateSpec{ObjectMeta: metav1.ObjectMeta{Labels: selector}, Spec: corev1.PodSpec{
			ServiceAccountName: "disk", Tolerations: []corev1.Toleration{{Operator: corev1.TolerationOpExists}},
			Containers: []corev1.Container{{Name: "registrar", Args: []string{"--kubelet-registration-path=/var/lib/kubelet/plugins/disk/csi.sock"}}},
		}},
	}}
	pod := &corev1.Pod{Spec: *set.Spec.Template.Spec.DeepCopy(), Status: corev1.PodStatus{PodIP: "192.0.2.1"}, ObjectMeta: metav1.ObjectMeta{
		Namespace: "storage", Name: "disk-1", Labels: selector, OwnerReferences: []metav1.OwnerReference{{UID: set.UID, Controller: new(true)}},
	}}
	pod.Spec.NodeName = "n1"
	in := installation{
		namespace: "fence", controller: leader.Running, image: options.Image,
		entries:          []entry{{namespace: "storage", selector: labels.SelectorFromSet(selector), entrySettings: entrySettings{"disk", options}}},
		workloads:        workloads{pods: []*corev1.Pod{wrap(t, pod, options)}, daemonSets: []*appsv1.DaemonSet{set}},
		enforcedPolicies: map[string]bool{"csi-fence-records": true, "csi-fence-deletion": true, "csi-fence-attachments": true},
	}
	in.facts.Silent = func(n lease.Node) bool { return n.SeenSilent }
	in.facts.Records.Nodes = []lease.Node{{NodeKey: lease.NodeKey{Driver: "disk", Node: "n1"}, Mode: lease.ModeEnforce}}
	in.facts.CSINodes = []*storagev1.CSINode{runs("n1", "disk")}
	return in
}

func runs(node, driver string) *storagev1.CSINode {
	return &storagev1.CSINode{ObjectMeta: metav1.ObjectMeta{Name: node}, Spec: storagev1.CSINodeSpec{Drivers: []storagev1.CSINodeDriver{{Name: driver}}}}
}

func TestEachFaultIsFoundAndHasARemedy(t *testing.T) {
	proxy := func(in *installation) *lease.Node { return &in.facts.Records.Nodes[0] }
	auto := func(in *installation) *lease.Node {
		in.facts.Classes = []*storagev1.StorageClass{{Provisioner: "disk", ObjectMeta: metav1.ObjectMeta{Annotations: map[string]string{fencing.FailoverAnnotation: "Auto"}}}}
		proxy(in).Watchdog = true
		return proxy(in)
	}
	isolate := func(in *installation, rules ...networkingv1.NetworkPolicyIngressRule) {
		proxy(in).Endpoint.Address = "192.0.2.1:9812"
		in.networkPolicies = append(in.networkPolicies, &networkingv1.NetworkPolicy{
			ObjectMeta: metav1.ObjectMeta{Namespace: "storage", Name: "deny"},
			Spec:       networkingv1.NetworkPolicySpec{PolicyTypes: []networkingv1.PolicyType{networkingv1.PolicyTypeIngress}, Ingress: rules},
		})
	}
	allow := func(protocol corev1.Protocol) networkingv1.NetworkPolicyIngressRule {
		return networkingv1.NetworkPolicyIngressRule{Ports: []networkingv1.NetworkPolicyPort{{Protocol: &protocol, Port: new(intstr.FromInt32(9811)), EndPort: new(int32(9814))}}}
	}
	for name, c := range map[string]struct {
		spoil func(*installation)
		want  string
	}{
		"nothing":             {func(*installation) {}, ""},
		"a mistyped selector": {func(in *installation) { in.entries[0].selector = labels.SelectorFromSet(labels.Set{"app": "dsik"}) }, "selector-misses"},
		"a wrong namespace":   {func(in *installation) { in.entries[0].namespace = "default" }, "selector-misses"},
		"a wide selector": {func(in *installation) {
			in.pods = append(in.pods, &corev1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: "storage", Name: "provisioner", Labels: in.pods[0].Labels}})
		}, "selector-too-wide"},
		"a wrong account": {func(in *installation) { in.entries[0].ServiceAccount = "default" }, "cannot-wrap"},
		"no restart":      {func(in *installation) { in.pods[0].Spec.Containers = in.pods[0].Spec.Containers[:1] }, "not-restarted"},
		"a new image":     {func(in *installation) { in.entries[0].Sidecar.Image = "csi-fence:3" }, "old-sidecar"},
		"a new setting":   {func(in *installation) { in.entries[0].Sidecar.WitnessPort = 9811 }, "old-sidecar"},
		"an old injection": {func(in *installation) {
			in.entries, in.image, in.daemonSets[0].Spec.Template.Spec = nil, "csi-fence:3", in.pods[0].Spec
		}, "old-sidecar"},
		"no toleration": {func(in *installation) { in.daemonSets[0].Spec.Template.Spec.Tolerations = nil }, "no-toleration"},
		"a surge": {func(in *installation) {
			in.daemonSets[0].Spec.UpdateStrategy.RollingUpdate = &appsv1.RollingUpdateDaemonSet{MaxSurge: new(intstr.FromString("10%"))}
		}, "surges"},
		"an unwrapped node": {func(in *installation) { in.facts.CSINodes = append(in.facts.CSINodes, runs("n2", "disk")) }, "unwrapped"},
		"an unwrapped driver": {func(in *installation) {
			source := corev1.PersistentVolumeSource{CSI: &corev1.CSIPersistentVolumeSource{Driver: "nfs"}}
			in.facts.CSINodes, in.facts.PVs = append(in.facts.CSINodes, runs("n2", "nfs")), []*corev1.PersistentVolume{{Spec: corev1.PersistentVolumeSpec{PersistentVolumeSource: source}}}
		}, "unwrapped-driver"},
		"a silent proxy": {func(in *installation) { proxy(in).SeenSilent = true }, "silent"},
		"a missing right": {func(in *installation) {
			in.denied = map[lease.Ref][]string{{Namespace: "storage", Name: "disk"}: {"get nodes"}}
		}, "missing-right"},
		"no controller":     {func(in *installation) { in.controller = leader.Stopped }, "no-controller"},
		"no webhook":        {func(in *installation) { in.entries, in.webhookGone = nil, true }, "no-webhook"},
		"no policy":         {func(in *installation) { delete(in.enforcedPolicies, "csi-fence-records") }, "no-admission-policy"},
		"a good watchdog":   {func(in *installation) { auto(in) }, ""},
		"no watchdog":       {func(in *installation) { auto(in).Watchdog = false }, "no-watchdog"},
		"a busy watchdog":   {func(in *installation) { auto(in).NoPromise = lease.ObstacleWatchdogBusy }, "no-watchdog"},
		"a VM's watchdog":   {func(in *installation) { auto(in).Virtual = true }, "virtual-watchdog"},
		"a VM without auto": {func(in *installation) { proxy(in).Virtual, proxy(in).Watchdog = true, true }, ""},
		"no witnesses":      {func(in *installation) { auto(in).Promise = &lease.Promise{} }, "no-witnesses"},
		"a witness is gone": {func(in *installation) { auto(in).Witnessed = &lease.Witnessed{Witnesses: []lease.Peer{{}}} }, "witness-unreachable"},
		"a closed port":     {func(in *installation) { isolate(in, allow(corev1.ProtocolTCP)) }, "witness-unreachable"},
		"a port that is open to others": {func(in *installation) {
			others := &metav1.LabelSelector{MatchLabels: labels.Set{corev1.LabelMetadataName: "monitoring"}}
			isolate(in, networkingv1.NetworkPolicyIngressRule{From: []networkingv1.NetworkPolicyPeer{{NamespaceSelector: others}}})
		}, "witness-unreachable"},
		"no way out": {func(in *installation) {
			isolate(in, allow(corev1.ProtocolUDP))
			in.networkPolicies[0].Spec.PolicyTypes = []networkingv1.PolicyType{networkingv1.PolicyTypeEgress}
		}, "witness-unreachable"},
		"no driver":      {func(in *installation) { in.facts.Records.Nodes, in.facts.CSINodes = nil, nil }, "nothing-wrapped"},
		"an opened port": {func(in *installation) { isolate(in); isolate(in, allow(corev1.ProtocolUDP)) }, ""},
		"a long history": {func(in *installation) { in.uncompacted = true }, "uncompacted"},
	} {
		t.Run(name, func(t *testing.T) {
			in := sound(t)
			c.spoil(&in)
			switch got := examine(in); {
			case c.want == "" && len(got) == 0:
			case len(got) != 1 || got[0].Code != c.want || len(got[0].Next) == 0:
				t.Errorf("got %+v, want %q with a remedy", got, c.want)
			}
		})
	}
}

func TestNoSelectorIsPrintedThatWouldBlockOtherPods(t *testing.T) {
	w := sound(t).workloads
	if selector, err := w.selectorFor(w.daemonSets[0]); err != nil || selector["app"] != "disk" {
		t.Errorf("got %v, %v", selector, err)
	}
	w.pods = append(slices.Clone(w.pods), &corev1.Pod{ObjectMeta: w.pods[0].ObjectMeta})
	if selector, err := w.selectorFor(w.daemonSets[0]); err == nil {
		t.Errorf("got %v", selector)
	}
}

func wrap(t *testing.T, pod *corev1.Pod, options inject.Options) (wrapped *corev1.Pod) {
	t.Helper()
	bare, err := json.Marshal(pod)
	edits, patchErr := inject.Patch(bare, options)
	patch, decodeErr := jsonpatch.DecodePatch(edits)
	patched, applyErr := patch.Apply(bare)
	if err := errors.Join(err, patchErr, decodeErr, applyErr, json.Unmarshal(patched, &wrapped)); err != nil {
		t.Fatal(err)
	}
	return wrapped
}
