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
		Pending:  Phase(pod.Status) == corev1.PodPending,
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
	all := AllMounts(pod.Spec)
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
		use.Unmounted = !slices.ContainsFunc(all.VolumeMounts, func(m corev1.VolumeMount) bool { return m.Name == volume.Name }) &&
			!slices.ContainsFunc(all.VolumeDevices, func(d corev1.VolumeDevice) bool { return d.Name == volume.Name })
		p.Claims = append(p.Claims, use)
	}
	return p
}

// Phase counts a pod as Running from its first container on. kubelet creates none before it has mounted every volume.
func Phase(status corev1.PodStatus) corev1.PodPhase {
	created := func(c corev1.ContainerStatus) bool { return c.ContainerID != "" }
	if status.Phase == corev1.PodPending && (slices.ContainsFunc(status.InitContainerStatuses, created) || slices.ContainsFunc(status.ContainerStatuses, created)) {
		return corev1.PodRunning
	}
	return status.Phase
}

// AllMounts returns a container that has nothing but the mounts and devices of all the pod's containers.
func AllMounts(pod corev1.PodSpec) (all corev1.Container) {
	containers := slices.Concat(pod.InitContainers, pod.Containers)
	for _, c := range pod.EphemeralContainers {
		containers = append(containers, corev1.Container(c.EphemeralContainerCommon))
	}
	for _, c := range containers {
		all.VolumeMounts, all.VolumeDevices = append(all.VolumeMounts, c.VolumeMounts...), append(all.VolumeDevices, c.VolumeDevices...)
	}
	return all
}
