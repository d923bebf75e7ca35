package audit

import (
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/csi-fence/csi-fence/fencing/admin/internal/objects"
)

// scaler is an object that sets another's number of pods.
type scaler struct {
	name, namespace string
	kind, target    string
	most            int
	// fromZero is set for one that also starts a workload which has no pods. A HorizontalPodAutoscaler leaves that alone.
	fromZero bool
	// rollout is set for one that also replaces the pods.
	rollout objects.Rollout
}

type scalers map[string][]scaler

func (inv *Inventory) scalers() scalers {
	all := scalers{}
	add := func(s scaler) {
		key := nameOf(s.kind, s.namespace, s.target)
		all[key] = append(all[key], s)
	}
	for _, a := range inv.autoscalers {
		target := a.Spec.ScaleTargetRef
		add(scaler{name: "HorizontalPodAutoscaler " + a.Name, namespace: a.Namespace, kind: target.Kind, target: target.Name, most: int(a.Spec.MaxReplicas)})
	}
	for _, c := range inv.customs {
		if s, scales := c.scaler(); scales {
			add(s)
		}
	}
	return all
}

// apply gives a workload the most pods that it, or the object that owns it, may be scaled to.
func (all scalers) apply(w *workload) {
	own := all[w.String()]
	if owner := metav1.GetControllerOfNoCopy(w); owner != nil && len(own) == 0 && w.kind != "Pod" {
		own = all[nameOf(owner.Kind, w.Namespace, owner.Name)]
	}
	for _, s := range own {
		if s.most > w.pods && (w.pods > 0 || s.fromZero) {
			w.pods, w.scaledBy = s.most, s.name
		}
		if s.rollout.Rolling {
			w.rollout, w.custom = s.rollout, true
		}
	}
}
