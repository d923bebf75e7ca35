package cluster

import (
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
		switch {
		case volume.PersistentVolumeClaim != nil:
			p.Claims = append(p.Claims, rules.ClaimUse{Name: volume.PersistentVolumeClaim.ClaimName, ReadOnly: volume.PersistentVolumeClaim.ReadOnly})
		case volume.Ephemeral != nil:
			p.Claims = append(p.Claims, rules.ClaimUse{Name: pod.Name + "-" + volume.Name, Ephemeral: true})
		}
	}
	return p
}
