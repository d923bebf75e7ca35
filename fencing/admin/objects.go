package admin

import (
	"slices"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

func byName[T metav1.Object](objects []T) map[string]T {
	named := make(map[string]T, len(objects))
	for _, object := range objects {
		named[object.GetName()] = object
	}
	return named
}

// find returns the first match, or nil.
func find[T any](objects []*T, match func(*T) bool) *T {
	if i := slices.IndexFunc(objects, match); i >= 0 {
		return objects[i]
	}
	return nil
}

func controllerOf[T metav1.Object](object metav1.Object, candidates []T) (none T) {
	if owner := metav1.GetControllerOf(object); owner != nil {
		if i := slices.IndexFunc(candidates, func(candidate T) bool { return candidate.GetName() == owner.Name }); i >= 0 {
			return candidates[i]
		}
	}
	return none
}

func isFinished(pod *corev1.Pod) bool {
	return pod.Status.Phase == corev1.PodSucceeded || pod.Status.Phase == corev1.PodFailed
}

func isReady(node *corev1.Node) bool {
	return slices.ContainsFunc(node.Status.Conditions, func(c corev1.NodeCondition) bool {
		return c.Type == corev1.NodeReady && c.Status == corev1.ConditionTrue
	})
}

const localDriver = "local.csi-fence.io"

// directoryOf returns the path on the node that a PV stands for, or "".
func directoryOf(pv *corev1.PersistentVolume) string {
	switch {
	case pv == nil:
		return ""
	case pv.Spec.HostPath != nil:
		return pv.Spec.HostPath.Path
	case pv.Spec.Local != nil:
		return pv.Spec.Local.Path
	case pv.Spec.CSI != nil && pv.Spec.CSI.Driver == localDriver:
		return pv.Spec.CSI.VolumeAttributes["path"]
	default:
		return ""
	}
}
