package rules

import (
	"slices"
	"time"
)

// PodState is what the node's cgroups show of a pod.
type PodState int

// The states of a pod.
const (
	// PodRunning has processes.
	PodRunning PodState = iota
	// PodEmpty has a cgroup and no processes.
	PodEmpty
	// PodGone has no cgroup.
	PodGone
	// PodUnseen is on a machine where no pod's cgroup can be seen at all.
	PodUnseen
)

// MountStatus is what the node shows of one mount now.
type MountStatus struct {
	Present bool
	// Pod is PodGone for a staging path.
	Pod PodState
	// Pinned is whether kubelet keeps the volume open for the pod through mounts of its own.
	Pinned bool
	// Open is whether the kernel still has the Backing of a path that is not Present.
	Open bool
	// PoweringOff is whether the path is gone while kubelet is stopped and its pod is still wanted, as systemd leaves it.
	PoweringOff bool
	// Flushing is whether a seal's flush of the volume is under way.
	Flushing bool
}

// inUse reports whether the volume would stay open if the path were unmounted. A container has its own copy of a mount.
func (s MountStatus) inUse() bool { return s.Pod == PodRunning || s.Pinned }

// Inspected returns the entry after a look at a mount that no call is working on. It drops what is provably gone.
func (e Entry) Inspected(m Mount, seen MountStatus, now time.Time) Entry {
	switch {
	case m.State != Mounted && m.State != Unmounted:
		return e
	case seen.Present:
		return e.Moved(m.Path, Mounted, now)
	case seen.inUse() && gates(e.Policy, m):
		return e.unmounted(m.Path, false, now)
	case seen.Open && gates(e.Policy, m) && !e.sharesBacking(m):
		return e.keptOpen(m, now)
	case seen.Flushing && !e.Without(m.Path).NeedsHold():
		// A share has no Backing to follow. The flush has it open, and writes whenever the storage answers.
		return e.unmounted(m.Path, false, now)
	case seen.PoweringOff && e.Promised() && !e.Without(m.Path).NeedsHold():
		// The last mount stays. A release would withdraw the promise, and then nobody would move the pod.
		return e.unmounted(m.Path, false, now)
	default:
		return e.Without(m.Path)
	}
}

// keptOpen follows a raw device through its staging path while it has one: a driver's daemon may close it only at the unstage.
func (e Entry) keptOpen(m Mount, now time.Time) Entry {
	for _, staging := range e.Mounts {
		if m.Backing.Type == RawBlock && staging.IsStaging() && staging.State == Prepared && staging.Backing == (Backing{}) {
			staging.Backing = m.Backing
			return e.With(staging).Without(m.Path)
		}
	}
	return e.unmounted(m.Path, true, now)
}

func (e Entry) unmounted(path string, keptOpen bool, now time.Time) Entry {
	m, _ := e.Moved(path, Unmounted, now).Mount(path)
	m.KeptOpen = keptOpen
	return e.With(m)
}

// sharesBacking reports whether another mount accounts for the Backing being open, and will be followed in turn.
func (e Entry) sharesBacking(m Mount) bool {
	return slices.ContainsFunc(e.Mounts, func(other Mount) bool { return other.Path != m.Path && other.Backing == m.Backing })
}

// Doubtful reports whether the driver may still be at work on m, beyond the reach of a seal.
func Doubtful(m Mount, present bool) bool {
	return m.State == Unmounting || m.State == InDoubt && !present
}

// Reclaim is when the proxy may ask the driver, by itself, to undo a mount.
type Reclaim int

// The answers of MayReclaim.
const (
	// ReclaimNever leaves the mount to kubelet.
	ReclaimNever Reclaim = iota
	// ReclaimIfUnwanted needs word that no pod wants the mount, and a pause in which kubelet can come first.
	ReclaimIfUnwanted
	// ReclaimAfterPause needs the pause alone.
	ReclaimAfterPause
	// ReclaimNow ends a doubt that keeps a seal from being confirmed.
	ReclaimNow
)

// MayReclaim decides whether a mount that kubelet may have forgotten can be undone.
// Unmounting under a pod that kubelet might restart would send its writes to the node's own disk.
func MayReclaim(e Entry, m Mount, seen MountStatus) Reclaim {
	sealed := e.Seal != Unsealed
	switch {
	case !gates(e.Policy, m) && m.State != InDoubt, m.State == Unmounted, seen.inUse():
		return ReclaimNever
	case m.IsStaging() && len(e.Mounts) > 1:
		return ReclaimNever
	case sealed && Doubtful(m, seen.Present):
		return ReclaimNow
	case m.IsStaging() && e.Seal.ForGood():
		return ReclaimAfterPause
	case seen.Present && seen.Pod == PodUnseen:
		return ReclaimNever
	case sealed && seen.Pod == PodEmpty:
		return ReclaimNever // It is empty because of the seal, and kubelet is not done with it.
	default:
		return ReclaimIfUnwanted
	}
}

const (
	firstUndoPause = 500 * time.Millisecond
	// lastUndoPause is kubelet's longest too.
	lastUndoPause = 2 * time.Minute
	// abandonAfter is how often the driver is asked to undo a mount of which nothing is left.
	abandonAfter = 3
)

// UndoFailures is a run of failed attempts to unmount one path.
type UndoFailures struct {
	Count int
	// Code is the latest one's gRPC code. The driver's text can quote secrets and mount flags.
	Code string
	At   Instant
}

// RetryAt is when the proxy may try again. There is no backing off while a reset is at stake.
func (f UndoFailures) RetryAt(resetAtStake bool) Instant {
	switch {
	case f.Count == 0:
		return 0
	case resetAtStake:
		return f.At.Add(firstUndoPause)
	default:
		return f.At.Add(min(firstUndoPause<<min(f.Count-1, 10), lastUndoPause))
	}
}

// MayAbandon reports whether to forget a mount that the driver keeps failing to undo. Nothing of it may be left on the node.
// Its hold may go only if a reboot has ended whatever the driver had under way; a lost volume has no hold to keep.
func MayAbandon(e Entry, m Mount, seen MountStatus, failures UndoFailures, boot string) bool {
	rebooted := m.Boot != "" && m.Boot != boot
	return failures.Count >= abandonAfter && !seen.Present && !seen.inUse() && !seen.Open && !seen.Flushing && (rebooted || e.Seal == SealLost)
}
