package explain

import (
	"cmp"
	"context"
	"slices"

	appsv1 "k8s.io/api/apps/v1"
	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/csi-fence/csi-fence/fencing/admin/internal/client"
	"github.com/csi-fence/csi-fence/fencing/admin/internal/objects"
	"github.com/csi-fence/csi-fence/fencing/internal/cluster"
	"github.com/csi-fence/csi-fence/lease"
)

// PodsOf implements admin.Client.PodsOf.
func PodsOf(ctx context.Context, c *client.Client, kind string, ref lease.Ref) ([]lease.Ref, error) {
	if c.Kube == nil {
		return nil, client.ErrNoKubernetes
	}
	belongs, err := belongsTo(ctx, c, kind, ref)
	if err != nil {
		return nil, err
	}
	pods, err := objects.List[corev1.Pod](ctx, c.Kube.CoreV1().Pods(ref.Namespace).List, metav1.ListOptions{})
	pods = slices.DeleteFunc(pods, func(pod *corev1.Pod) bool { return !belongs(pod) })
	if slices.ContainsFunc(pods, func(pod *corev1.Pod) bool { return !objects.IsFinished(pod) }) {
		pods = slices.DeleteFunc(pods, objects.IsFinished)
	}
	// Pending sorts before Running.
	slices.SortFunc(pods, func(a, b *corev1.Pod) int {
		return cmp.Or(cmp.Compare(a.Status.Phase, b.Status.Phase), cmp.Compare(a.Name, b.Name))
	})
	refs := make([]lease.Ref, len(pods))
	for i, pod := range pods {
		refs[i] = lease.Ref{Namespace: pod.Namespace, Name: pod.Name}
	}
	return refs, err
}

func belongsTo(ctx context.Context, c *client.Client, kind string, ref lease.Ref) (func(*corev1.Pod) bool, error) {
	switch kind {
	case "PersistentVolumeClaim":
		return func(pod *corev1.Pod) bool { return cluster.PodOf(pod).Uses(ref) }, nil
	case "Deployment":
		sets, err := objects.List[appsv1.ReplicaSet](ctx, c.Kube.AppsV1().ReplicaSets(ref.Namespace).List, metav1.ListOptions{})
		return ownedThrough(sets, "ReplicaSet", kind, ref.Name), err
	case "CronJob":
		jobs, err := objects.List[batchv1.Job](ctx, c.Kube.BatchV1().Jobs(ref.Namespace).List, metav1.ListOptions{})
		return ownedThrough(jobs, "Job", kind, ref.Name), err
	default:
		return func(pod *corev1.Pod) bool { return isOwnedBy(pod, kind, ref.Name) }, nil
	}
}

func ownedThrough[T metav1.Object](between []T, betweenKind, kind, name string) func(*corev1.Pod) bool {
	return func(pod *corev1.Pod) bool {
		return slices.ContainsFunc(between, func(object T) bool {
			return isOwnedBy(object, kind, name) && isOwnedBy(pod, betweenKind, object.GetName())
		})
	}
}

func isOwnedBy(object metav1.Object, kind, name string) bool {
	owner := metav1.GetControllerOfNoCopy(object)
	return owner != nil && owner.Kind == kind && owner.Name == name
}
