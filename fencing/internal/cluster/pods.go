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
	own, ephemeral := Mounts(pod.Spec)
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
		if !mounts(own, volume.Name) {
			use.DebugOnly = mounts(ephemeral, volume.Name)
			use.Unmounted = !use.DebugOnly
		}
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

// Mounts returns two containers with nothing but mounts and devices: those of the pod's own containers, and those of its ephemeral ones.
func Mounts(pod corev1.PodSpec) (own, ephemeral corev1.Container) {
	add := func(all *corev1.Container, c corev1.Container) {
		all.VolumeMounts, all.VolumeDevices = append(all.VolumeMounts, c.VolumeMounts...), append(all.VolumeDevices, c.VolumeDevices...)
	}
	for _, c := range slices.Concat(pod.InitContainers, pod.Containers) {
		add(&own, c)
	}
	for _, c := range pod.EphemeralContainers {
		add(&ephemeral, corev1.Container(c.EphemeralContainerCommon))
	}
	return own, ephemeral
}

func mounts(c corev1.Container, volume string) bool {
	return slices.ContainsFunc(c.VolumeMounts, func(m corev1.VolumeMount) bool { return m.Name == volume }) ||
		slices.ContainsFunc(c.VolumeDevices, func(d corev1.VolumeDevice) bool { return d.Name == volume })
}
