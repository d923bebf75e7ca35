package volume

import (
	"fmt"
	"slices"
	"time"

	"github.com/csi-fence/csi-fence/fencing"
	"github.com/csi-fence/csi-fence/fencing/internal/rules"
	"github.com/csi-fence/csi-fence/lease"
)

const (
	// slowRelease is how long an unmount takes before it is worth a note.
	slowRelease = 3 * time.Second
	// maxDetailRunes helps to keep a node's record inside the 256 KiB that Kubernetes allows for annotations.
	maxDetailRunes = 500
)

// Status returns what the node's promise and heartbeat need to know of the volume.
func (s *State) Status(node Node) rules.VolumeStatus {
	e := s.entry()
	staleStaging := s.waiterOnStaleStaging(node)
	// The controller may release it at any moment, and keeps it from being attached here again only while it is listed as lost.
	detaching := s.store.record.Detaching() && s.store.record.HeldBy(node.Journal)
	status := rules.VolumeStatus{Entry: e, Turn: s.turnStatus(node), VolumeFlags: rules.VolumeFlags{
		Promised: e.Promised(), SealConfirmed: s.seal.confirmed, Damaged: s.damage != nil,
		NeedsShutDown: e.Policy.Failover == lease.FailoverAuto && e.Seal != rules.Unsealed && (!s.seal.shutDown || !s.kept()),
		Lost:          s.store.listedAsLost || detaching || e.Seal.ForGood() || staleStaging != nil,
	}}
	note := func(kind lease.NoteKind, pod lease.Pod, since time.Time, detail string) {
		if len(detail) > maxDetailRunes {
			detail = fmt.Sprintf("%.*s", maxDetailRunes, detail)
		}
		status.Notes = append(status.Notes, lease.Note{Kind: kind, Volume: s.name, Pod: pod, Since: since, Detail: detail})
	}
	if s.damage != nil {
		note(lease.NoteDamaged, lease.Pod{}, s.damageSince, damagedJournal{s.damage}.Error())
	}
	if trouble := s.store.trouble; trouble.Kind != "" {
		for _, pod := range append(slices.Clip(s.store.troubled), lease.Pod{})[:max(1, len(s.store.troubled))] {
			note(trouble.Kind, pod, trouble.Since, trouble.Detail)
		}
	}
	if e.Seal != rules.Unsealed || s.seal.problem != nil {
		note(lease.NoteSealed, e.Writer, s.seal.since, s.sealDetail())
	} else if staleStaging != nil {
		// This tells the controller that the node is alive, so it deletes even a pod that has other volumes here.
		note(lease.NoteSealed, lease.Pod{}, staleStaging.Mount.Since, "unstaged by the proxy, and blocked on this node until its pods here are deleted")
	}
	for _, mount := range e.Mounts {
		detail := rules.Releasing(mount, s.reclaim.failures[mount.Path], s.examine.openers)
		if detail != "" && node.Now.Sub(mount.Since).Abs() > slowRelease && slices.Contains(e.Gated(), mount) {
			note(lease.NoteReleasing, mount.Pod, mount.Since, detail)
		}
	}
	for _, w := range s.waiters {
		for _, pod := range w.Pods {
			// A pod can wait both for its publish and for a replayed stage.
			listed := slices.ContainsFunc(status.Notes, func(n lease.Note) bool { return n.Kind == lease.NoteWaiting && n.Pod == pod })
			if !s.expired(w, node.Instant) && (node.mayHave(pod) || pod.Name == "") && !listed {
				note(lease.NoteWaiting, pod, w.Mount.Since, w.Message)
			}
		}
	}
	return status
}

func (n Node) mayHave(pod lease.Pod) bool {
	_, exists := rules.FindPod(n.Pods, pod.UID)
	return exists || !n.PodsKnown
}

// waiterOnStaleStaging returns a pod that can only be served if it is evicted, so that kubelet stages again.
func (s *State) waiterOnStaleStaging(node Node) *waiter {
	i := slices.IndexFunc(s.waiters, func(w waiter) bool {
		return s.entry().Reclaimed != "" && !s.turn.canReplay() && w.Reason == fencing.Sealed && !w.Mount.IsStaging() && !s.expired(w, node.Instant) && node.mayHave(w.Mount.Pod)
	})
	if i < 0 {
		return nil
	}
	return &s.waiters[i]
}

func (s *State) sealDetail() string {
	switch seal := s.entry().Seal; {
	case seal == rules.Unsealed:
		return fmt.Sprintf("the seal cannot be lifted: %v", s.seal.problem)
	case seal == rules.SealLost:
		return "taken from this node, which has not finished unmounting it"
	case s.seal.confirmed:
		return fmt.Sprintf("the seal (%s) is confirmed", seal)
	case s.seal.problem != nil:
		return fmt.Sprintf("the seal (%s) is not confirmed: %v", seal, s.seal.problem)
	default:
		return fmt.Sprintf("the seal (%s) is waiting for the volume to be flushed", seal)
	}
}

// Waiters returns the refused paths, for the journal.
func (s *State) Waiters() (waiters []rules.Waiter) {
	for _, w := range s.waiters {
		waiters = append(waiters, w.Waiter)
	}
	return waiters
}

// LongestWait returns how long the oldest refused mount has waited.
func (s *State) LongestWait(now rules.Instant) (longest time.Duration) {
	for _, w := range s.activeWaiters(now) {
		longest = max(longest, now.Sub(w.began))
	}
	return longest
}
