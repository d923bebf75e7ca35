package rules

import (
	"cmp"
	"slices"
	"time"

	"github.com/csi-fence/csi-fence/lease"
)

// Pod is what the API server says of a pod. None of it is evidence that the pod has stopped writing.
type Pod struct {
	lease.Pod
	Node                       string
	Created                    time.Time
	Pending, Terminal, Deleted bool
	Grace                      time.Duration
	OwnerKind, OwnerName       string
	Claims                     []ClaimUse
}

// ClaimUse is one of a pod's claims.
type ClaimUse struct {
	Name     string
	ReadOnly bool
	// Ephemeral claims are deleted with the pod.
	Ephemeral bool
}

// FindPod returns the pod with this UID.
func FindPod(pods []Pod, uid lease.PodUID) (Pod, bool) {
	if i := slices.IndexFunc(pods, func(p Pod) bool { return p.UID == uid }); i >= 0 {
		return pods[i], true
	}
	return Pod{}, false
}

// PodsBehind returns the pods that a mount is for: its own, or for a staging path all that use the claim.
func PodsBehind(m Mount, claim lease.Ref, pods []Pod) []Pod {
	var behind []Pod
	for _, pod := range pods {
		if !pod.Terminal && (pod.UID == m.Pod.UID || m.IsStaging() && pod.Uses(claim)) {
			behind = append(behind, pod)
		}
	}
	slices.SortFunc(behind, func(a, b Pod) int { return cmp.Compare(a.UID, b.UID) })
	return behind
}

// Uses reports whether the pod has the claim among its volumes.
func (p Pod) Uses(claim lease.Ref) bool {
	return p.Namespace == claim.Namespace && slices.ContainsFunc(p.Claims, func(use ClaimUse) bool { return use.Name == claim.Name })
}

// Writes reports whether the pod asks for the claim writable.
func (p Pod) Writes(claim lease.Ref) bool {
	return p.Namespace == claim.Namespace &&
		slices.ContainsFunc(p.Claims, func(use ClaimUse) bool { return use.Name == claim.Name && !use.ReadOnly })
}

// Active reports whether the pod is meant to run.
func (p Pod) Active() bool { return !p.Terminal && !p.Deleted }

func (p Pod) writesOnlyOthersThan(claim lease.Ref) bool {
	return !p.Writes(claim) && slices.ContainsFunc(p.Claims, func(use ClaimUse) bool { return !use.ReadOnly && !use.Ephemeral })
}
