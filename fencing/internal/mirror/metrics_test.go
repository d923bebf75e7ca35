package mirror

import (
	"testing"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/csi-fence/csi-fence/fencing"
	"github.com/csi-fence/csi-fence/fencing/internal/verdict"
	"github.com/csi-fence/csi-fence/lease"
)

func TestOnlyANodeThatCanMountCountsAsUnwrapped(t *testing.T) {
	for name, c := range map[string]struct {
		stopped bool
		ready   corev1.ConditionStatus
		label   string
		wrapped bool
	}{
		"shut down":                       {stopped: true, ready: corev1.ConditionUnknown, wrapped: true},
		"restarted without the proxy":     {stopped: true, ready: corev1.ConditionTrue},
		"crashed":                         {ready: corev1.ConditionUnknown, wrapped: true},
		"crashed, and back with no proxy": {ready: corev1.ConditionTrue},
		"the store is away":               {ready: corev1.ConditionTrue, label: "true", wrapped: true},
	} {
		n1 := metav1.ObjectMeta{Name: "n1"}
		facts := verdict.Facts{
			Silent:   func(lease.Node) bool { return true },
			CSINodes: []*storagev1.CSINode{{ObjectMeta: n1, Spec: storagev1.CSINodeSpec{Drivers: []storagev1.CSINodeDriver{{Name: "disk"}}}}},
		}
		facts.Records.Nodes = []lease.Node{{NodeKey: lease.NodeKey{Driver: "disk", Node: "n1"}, Stopped: c.stopped}}
		facts, _ = asNodesStand(facts,
			[]*corev1.Node{{ObjectMeta: n1, Status: corev1.NodeStatus{Conditions: []corev1.NodeCondition{{Type: corev1.NodeReady, Status: c.ready}}}}},
			[]*corev1.Pod{{ObjectMeta: metav1.ObjectMeta{Labels: map[string]string{fencing.WrappedLabel: c.label}}, Spec: corev1.PodSpec{NodeName: "n1"}}})
		if got := cover(facts, nil).proxies; len(got) != 1 || got[0].Wrapped != c.wrapped {
			t.Errorf("%s: got %+v", name, got)
		}
	}
}
