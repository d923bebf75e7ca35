package rules

import (
	"slices"
	"time"

	"github.com/csi-fence/csi-fence/lease"
)

// Move is what it takes to bring the workloads of a node's lost volumes back elsewhere, in this order.
// Each step is safe to repeat, and none of them is evidence: the gate decides who writes.
type Move struct {
	Node string
	// Taint is set if the node has yet to be tainted.
	Taint bool
	// Remove are marked Failed and force-deleted. Their only writable volumes are no longer this node's.
	Remove []Pod
	// Delete have another volume, and a kubelet that can stop them properly.
	Delete []Pod
	// Stranded have another volume that nothing has fenced, so they stay.
	Stranded []Pod
	Detach   []Detachment
}

// Detachment takes a volume off a node that cannot say it has unmounted it.
type Detachment struct {
	Volume      lease.VolumeKey
	Attachments []Attachment
}

// LostByNode returns the volumes that have left each node and may still be mounted there.
func LostByNode(r Records, quiet func(lease.Node) time.Duration) map[string][]lease.Volume {
	lost := map[string][]lease.Volume{}
	for _, n := range r.Nodes {
		if len(n.Lost) == 0 || superseded(n, r, quiet) {
			continue
		}
		for _, name := range n.Lost {
			if v, exists := r.Volume(name); exists && (v.Hold == nil || v.Hold.Node != n.Node) {
				lost[n.Node] = append(lost[n.Node], v)
			}
		}
	}
	return lost
}

// proxyAwayAfter is well over the time that Kubernetes takes to notice a silent kubelet.
const proxyAwayAfter = 2 * time.Minute

// TaintKeepsProxyAway reports whether a node is up while a proxy that has to clean it stays away.
// A DaemonSet that the webhook wraps may not tolerate the taint, and would never make that pod again.
func TaintKeepsProxyAway(node string, r Records, view View, quiet func(lease.Node) time.Duration) bool {
	n, exists := view.Nodes[node]
	return exists && !n.KubeletSilent && slices.ContainsFunc(r.Nodes, func(proxy lease.Node) bool {
		return proxy.Node == node && len(proxy.Lost) > 0 && quiet(proxy) >= proxyAwayAfter
	})
}

// PlanMove decides what to do about the pods and attachments of volumes that a node has lost.
func PlanMove(node string, lost []lease.Volume, r Records, view View) Move {
	n, exists := view.Nodes[node]
	move := Move{Node: node, Taint: exists && !n.Tainted}
	kubeletAlive := func(v lease.Volume) bool {
		return exists && !n.KubeletSilent && slices.ContainsFunc(r.Nodes, func(proxy lease.Node) bool {
			return proxy.Node == node && ReportsSeal(proxy, v.Name())
		})
	}
	claims := view.ClaimsByVolume()
	var lostClaims []lease.Ref
	for _, v := range lost {
		lostClaims = append(lostClaims, claims.Of(v)...)
	}
	var staying []Pod
	for _, pod := range view.Pods {
		if pod.Node != node || pod.Terminal && (!pod.Deleted || pod.Grace == 0) {
			continue
		}
		i := slices.IndexFunc(lost, func(v lease.Volume) bool { return movesWith(pod, v, claims.Of(v), view) })
		switch {
		case i < 0:
			staying = append(staying, pod)
		case !writesAnother(pod, lostClaims, r, view):
			move.Remove = append(move.Remove, pod)
		case !kubeletAlive(lost[i]):
			move.Stranded, staying = append(move.Stranded, pod), append(staying, pod)
		case !pod.Deleted:
			move.Delete = append(move.Delete, pod)
		}
	}
	for _, v := range lost {
		if kubeletAlive(v) || slices.ContainsFunc(staying, func(pod Pod) bool { return pod.Uses(claims.Of(v)...) }) {
			continue
		}
		attachments := slices.DeleteFunc(view.allAttachmentsTo(v, node), func(a Attachment) bool { return a.Deleting })
		if len(attachments) > 0 || slices.Contains(n.InUse, v.VolumeKey) {
			move.Detach = append(move.Detach, Detachment{Volume: v.VolumeKey, Attachments: attachments})
		}
	}
	return move
}

// movesWith reports whether a pod has to leave its node, which has lost the volume of these claims.
func movesWith(pod Pod, v lease.Volume, claims []lease.Ref, view View) bool {
	switch {
	case pod.mountsWritable(claims):
		return true
	case !pod.Uses(claims...) || wasShared(v):
		return false
	}
	// A pod that only lists the claim has lost nothing. But it keeps an attachment from being removed.
	return pod.mounts(claims) || len(view.allAttachmentsTo(v, pod.Node)) > 0 || slices.Contains(view.Nodes[pod.Node].InUse, v.VolumeKey)
}

// ReportsSeal reports whether the proxy has told of sealing a volume, which one that is cut off cannot do.
func ReportsSeal(proxy lease.Node, volume lease.Name) bool {
	return hasNote(proxy, lease.NoteSealed, volume)
}

// wasShared reports whether the volume's readers need no hold, and so have lost nothing. A detach cuts them off too.
func wasShared(v lease.Volume) bool {
	return !v.Detaching() && (v.Hold != nil && v.Hold.Policy.Shared || v.LastRelease != nil && v.LastRelease.Shared)
}

// writesAnother reports whether the pod may be writing a persistent volume that its node has not lost.
func writesAnother(pod Pod, lost []lease.Ref, r Records, view View) bool {
	return slices.ContainsFunc(pod.Claims, func(use ClaimUse) bool {
		claim := pod.ClaimOf(use)
		if !use.writes() || use.Ephemeral || slices.Contains(lost, claim) {
			return false
		}
		v, _ := r.Volume(view.Claims[claim])
		return v.Hold == nil || v.Hold.Node == pod.Node
	})
}
