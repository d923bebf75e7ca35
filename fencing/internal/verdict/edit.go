package verdict

import (
	"fmt"

	corev1 "k8s.io/api/core/v1"

	"github.com/csi-fence/csi-fence/fencing"
	"github.com/csi-fence/csi-fence/fencing/internal/cluster"
	"github.com/csi-fence/csi-fence/fencing/internal/rules"
	"github.com/csi-fence/csi-fence/lease"
)

// editWaitsFor returns the end of "it applies once ...".
func (j *Judge) editWaitsFor(v lease.Volume, pv *corev1.PersistentVolume, claim *corev1.PersistentVolumeClaim) string {
	const unmounted = "every pod of the claim has stopped at the same time"
	holder := j.nodes[v.HolderKey()]
	wanted := cluster.PolicyWhileHeld(pv, claim, j.classes[pv.Spec.StorageClassName], holder.Defaults, v.Hold.Policy)
	switch {
	case j.stateOf(holder) != Live:
		return fmt.Sprintf("the proxy on %s is back", v.Hold.Node)
	case !holder.AppliesEdits:
		return fmt.Sprintf("the proxy on %s is upgraded, or %s", v.Hold.Node, unmounted)
	case v.Hold.Seal != nil:
		return "the volume is released"
	case v.PV != pv.Name:
		return fmt.Sprintf("%s: the volume is held through another PV, or none", unmounted)
	case !rules.IsEdited(v.Hold, wanted) && (pv.Spec.StorageClassName == "" || j.classes[pv.Spec.StorageClassName] != nil):
		return fmt.Sprintf("%s is set to off, or %s", fencing.ScopeAnnotation, unmounted)
	case !rules.IsEdited(v.Hold, wanted):
		return fmt.Sprintf("StorageClass %s exists, or %s", pv.Spec.StorageClassName, unmounted)
	case !rules.CanBeEdited(v.Hold, wanted):
		return "only one pod writes"
	case j.facts.NoController:
		return fmt.Sprintf("the proxy on %s next reads it, which takes minutes with no controller", v.Hold.Node)
	default:
		return fmt.Sprintf("the proxy on %s has read it, in a few seconds", v.Hold.Node)
	}
}

// IgnoredOn says which annotation of a claim has no effect, or nothing.
func IgnoredOn(claim *corev1.PersistentVolumeClaim) string {
	if _, set := claim.Annotations[fencing.FailoverAnnotation]; !set {
		return ""
	}
	return fencing.FailoverAnnotation + " on a claim is ignored: set it on the PV or the StorageClass"
}
