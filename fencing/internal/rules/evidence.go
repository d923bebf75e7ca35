package rules

import (
	"fmt"
	"slices"
	"time"

	"github.com/csi-fence/csi-fence/lease"
)

// assumedInterval is the heartbeat interval of a proxy that has no record to tell its own.
const assumedInterval = 12 * time.Second

// Silent reports whether a proxy counts as silent after quiet has passed with no heartbeat. Each caller measures quiet on its own clock.
func Silent(n lease.Node, quiet time.Duration) bool { return quiet >= n.SilentAfter() }

// Taking is a decision, by the controller or an operator, to take volumes from a proxy that cannot be asked.
// Node is written first. That compare-and-swap proves that no heartbeat has come since the decision.
type Taking struct {
	Node    lease.Node
	Volumes []lease.Volume
	Grounds lease.Grounds
}

// NewTaking lists the volumes as lost in a copy of the proxy's record.
func NewTaking(n lease.Node, volumes []lease.Volume, grounds lease.Grounds) Taking {
	n.Lost = slices.Clone(n.Lost)
	for _, v := range volumes {
		if !slices.Contains(n.Lost, v.Name()) {
			n.Lost = append(n.Lost, v.Name())
		}
	}
	return Taking{Node: n, Volumes: volumes, Grounds: grounds}
}

// PromiseRanOut fences a proxy whose heartbeat has stood still for quiet, and takes the auto volumes of that epoch.
// A volume with a higher epoch was resumed after this record was read. othersWrote is the Length of the node's Streak.
func PromiseRanOut(n lease.Node, r Records, quiet, othersWrote time.Duration) (Taking, bool) {
	if n.Promise == nil || !n.Fenced && (quiet < n.Terms().RunsOutAfter() || othersWrote < othersMustWriteFor(*n.Terms())) {
		return Taking{}, false
	}
	if len(MissingConsent(n, r.Proxy)) > 0 {
		return Taking{}, false
	}
	covered := slices.DeleteFunc(slices.Clone(r.HeldBy(n.NodeKey)), func(v lease.Volume) bool {
		return v.Hold.Policy.Failover != lease.FailoverAuto || v.Hold.Epoch > n.Epoch
	})
	news := !n.Fenced || len(covered) > 0
	n.Fenced = true
	reason := fmt.Sprintf("no heartbeat for %s", n.Terms().RunsOutAfter())
	return NewTaking(n, covered, lease.Grounds{Evidence: lease.EvidencePromiseRanOut, Reason: reason}), news
}

// Trust says whose word the controller takes that a node is dead.
type Trust struct{ OutOfService, NodeDeletion bool }

// NodeStatus is what the controller has seen of one proxy's node.
type NodeStatus struct {
	// Quiet is how long the proxy's heartbeat has stood still.
	Quiet  time.Duration
	Node   Node
	Exists bool
	// DownBefore is whether the Node was not Ready when it was last seen, and the proxy has sent no heartbeat since.
	DownBefore bool
}

// DeclaredDead takes the volumes of a node that somebody has declared dead. Those under a promise wait for it:
// the declaration may be wrong, and the promise is not.
func DeclaredDead(n lease.Node, held []lease.Volume, w NodeStatus, trust Trust) (Taking, bool) {
	var grounds lease.Grounds
	switch {
	case trust.OutOfService && w.Node.OutOfService && w.Exists && w.Node.KubeletSilent && Silent(n, w.Quiet):
		grounds = lease.Grounds{Evidence: lease.EvidenceDeclaredDead, Reason: "the node is tainted out-of-service, and kubelet and the proxy are silent"}
	case trust.NodeDeletion && !w.Exists && w.DownBefore && Silent(n, w.Quiet):
		grounds = lease.Grounds{Evidence: lease.EvidenceNodeDeleted, Reason: "the Node was deleted while it was not Ready, and its proxy is silent"}
	default:
		return Taking{}, false
	}
	volumes := slices.DeleteFunc(slices.Clone(held), func(v lease.Volume) bool {
		return n.Promise != nil && v.Hold.Policy.Failover == lease.FailoverAuto
	})
	return NewTaking(n, volumes, grounds), len(volumes) > 0
}

// DeclaredOff takes a volume from a node that an operator says is off. seen is the proxy's record as it was before the
// operator was asked, which may be minutes ago. A heartbeat since then shows that the node is on.
func DeclaredOff(n, seen lease.Node, v lease.Volume, grounds lease.Grounds) (Taking, bool) {
	return NewTaking(n, []lease.Volume{v}, grounds), seen.Revision != "" && n.Beat == seen.Beat
}

const (
	// assumedGrace is for a pod whose object is gone, and its grace period with it.
	assumedGrace = 30 * time.Second
	// kubeletMargin is for a kubelet that is alive and has only just killed the pod.
	kubeletMargin = 10 * time.Second
)

// StuckWriter is a writer that was deleted and has not been stopped.
type StuckWriter struct {
	// After is how long that may last before the controller asks for a seal, if the volume is Awaited by another pod.
	After   time.Duration
	Awaited bool
	Grounds lease.Grounds
}

// FindStuckWriter reports whether a volume's writers have all been deleted, on a node whose proxy could be asked to seal.
// users are the pods that have one of the volume's claims, on any node.
func FindStuckWriter(v lease.Volume, claims []lease.Ref, holder lease.Node, users []Pod, cluster lease.Cluster) (StuckWriter, bool) {
	hold := v.Hold
	if hold.Seal != nil || cluster.Maintenance != nil || holder.Mode != lease.ModeEnforce || holder.Stopped || holder.CannotSeal ||
		v.Claim.Name == "" || hasNote(holder, lease.NoteReleasing, v.Name()) || hold.Policy.Scope == lease.ScopePod && hold.Writer.UID == "" {
		return StuckWriter{}, false
	}
	grace, writers := assumedGrace, 0
	stuck := StuckWriter{Grounds: lease.Grounds{Evidence: lease.EvidenceSealed, Reason: "its pod was deleted, and kubelet did not stop it"}}
	for _, pod := range users {
		writer := pod.UID == hold.Writer.UID || hold.Writer.UID == "" && pod.Node == hold.Node
		switch {
		case !writer && !hold.Policy.Shared && pod.Node == hold.Node && pod.Active() && !pod.Pending && pod.writesOnlyOthersThan(claims):
			return StuckWriter{}, false // This pod could be evicted with the volume, and it is another volume's healthy writer.
		case !writer:
			stuck.Awaited = stuck.Awaited || pod.Active() && pod.Pending && pod.Writes(claims...)
		case !pod.Deleted && (!pod.Terminal || hold.Writer.UID != ""):
			return StuckWriter{}, false
		case pod.Deleted:
			if writers++; writers == 1 || pod.Grace > grace {
				grace = pod.Grace
			}
			// A StatefulSet makes the successor only once this pod is gone.
			stuck.Awaited = stuck.Awaited || pod.OwnerKind == "StatefulSet"
		}
	}
	stuck.After = grace + kubeletMargin
	return stuck, true
}
