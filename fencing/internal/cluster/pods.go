package cluster

import (
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/csi-fence/csi-fence/fencing/internal/rules"
	"github.com/csi-fence/csi-fence/lease"
)

// PodOf returns what the rules need to know of a pod.
func PodOf(pod *corev1.Pod) rules.Pod {
	p := rules.Pod{
		Pod:      lease.Pod{Ref: lease.Ref{Namespace: pod.Namespace, Name: pod.Name}, UID: lease.PodUID(pod.UID)},
		Node:     pod.Spec.NodeName,
		Created:  pod.CreationTimestamp.Time,
		Pending:  pod.Status.Phase == corev1.PodPending,
		Terminal: pod.Status.Phase == corev1.PodSucceeded || pod.Status.Phase == corev1.PodFailed,
		Deleted:  pod.DeletionTimestamp != nil,
	}
	for _, seconds := range []*int64{pod.Spec.TerminationGracePeriodSeconds, pod.DeletionGracePeriodSeconds} {
		if seconds != nil {
			p.Grace = time.Duration(*seconds) * time.Second
		}
	}
	if owner := metav1.GetControllerOfNoCopy(pod); owner != nil {
		p.OwnerKind, p.OwnerName = owner.Kind, owner.Name
	}
	for _, volume := range pod.Spec.Volumes {
		var use rules.ClaimUse
		switch {
		case volume.PersistentVolumeClaim != nil:
			use = rules.ClaimUse{Name: volume.PersistentVolumeClaim.ClaimName, ReadOnly: volume.PersistentVolumeClaim.ReadOnly}
		case volume.Ephemeral != nil:
			use = rules.ClaimUse{Name: pod.Name + "-" + volume.Name, Ephemeral: true}
		default:
			continue
		}
		use.Unmounted = !mounts(pod.Spec.InitContainers, volume.Name) && !mounts(pod.Spec.Containers, volume.Name)
		p.Claims = append(p.Claims, use)
	}
	return p
}

func mounts(containers []corev1.Container, volume string) bool {
	return slices.ContainsFunc(containers, func(c corev1.Container) bool {
		return slices.ContainsFunc(c.VolumeMounts, func(m corev1.VolumeMount) bool { return m.Name == volume }) ||
			slices.ContainsFunc(c.VolumeDevices, func(d corev1.VolumeDevice) bool { return d.Name == volume })
	})
}
