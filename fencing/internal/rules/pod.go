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
	Node    string
	Created time.Time
	// Pending means that no container has been created. Kubernetes' phase of that name lasts longer: an init container may be writing.
	Pending              bool
	Terminal, Deleted    bool
	Grace                time.Duration
	OwnerKind, OwnerName string
	Claims               []ClaimUse
}

// ClaimUse is one of a pod's claims.
type ClaimUse struct {
	Name     string
	ReadOnly bool
	// Ephemeral claims are deleted with the pod.
	Ephemeral bool
	// Unmounted claims are listed, but no container mounts them. Kubernetes attaches them, and kubelet makes no call for them.
	Unmounted bool
	// DebugOnly claims are mounted by ephemeral containers alone. While one waits, kubelet starts no container, but those that run go on.
	DebugOnly bool
}

func (use ClaimUse) writes() bool { return !use.ReadOnly && !use.Unmounted }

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

// ClaimOf returns the claim of one of the pod's volumes.
func (p Pod) ClaimOf(use ClaimUse) lease.Ref {
	return lease.Ref{Namespace: p.Namespace, Name: use.Name}
}

// Uses reports whether the pod has one of the claims among its volumes.
func (p Pod) Uses(claims ...lease.Ref) bool {
	return slices.ContainsFunc(p.Claims, func(use ClaimUse) bool { return slices.Contains(claims, p.ClaimOf(use)) })
}

// Writes reports whether the pod asks for one of the claims writable.
func (p Pod) Writes(claims ...lease.Ref) bool {
	return slices.ContainsFunc(p.Claims, func(use ClaimUse) bool { return !use.ReadOnly && slices.Contains(claims, p.ClaimOf(use)) })
}

// mounts is Uses without the claims that the pod only lists.
func (p Pod) mounts(claims []lease.Ref) bool {
	return slices.ContainsFunc(p.Claims, func(use ClaimUse) bool { return !use.Unmounted && slices.Contains(claims, p.ClaimOf(use)) })
}

// mountsWritable is Writes without the claims that the pod only lists. It is for choosing pods to move, and never judges a mount that exists.
func (p Pod) mountsWritable(claims []lease.Ref) bool {
	return slices.ContainsFunc(p.Claims, func(use ClaimUse) bool { return use.writes() && slices.Contains(claims, p.ClaimOf(use)) })
}

// Active reports whether the pod is meant to run.
func (p Pod) Active() bool { return !p.Terminal && !p.Deleted }

func (p Pod) writesOnlyOthersThan(claims []lease.Ref) bool {
	return !p.mountsWritable(claims) && slices.ContainsFunc(p.Claims, func(use ClaimUse) bool { return use.writes() && !use.Ephemeral })
}
