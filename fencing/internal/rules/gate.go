package rules

import (
	"time"

	"github.com/csi-fence/csi-fence/fencing"
	"github.com/csi-fence/csi-fence/lease"
)

// Self is the deciding node at the moment of a decision.
type Self struct {
	lease.NodeKey
	Epoch lease.Epoch
	// Heard means that a heartbeat was acknowledged since the proxy started, so Epoch is the store's.
	Heard bool
	// Overdue means that the deadline of the node's promise has passed.
	Overdue    bool
	Observing  bool
	CannotSeal bool
	// Pods are the node's pods, where a decision needs them and they are known.
	Pods []Pod
	// Now is the wall clock. It dates records and is a floor for tokens; it decides nothing.
	Now time.Time
}

// mayTake reports whether the node may take, or go on with, a volume whose record carries this epoch.
func (s Self) mayTake(policy lease.Policy, epoch lease.Epoch) bool {
	return policy.Failover != lease.FailoverAuto || s.Heard && !s.Overdue && s.Epoch == epoch
}

// Want is a stage or a publish that kubelet asks for.
type Want struct {
	Mount
	StagingPath string
	Access      fencing.Access
	// Replayed marks a stage that the proxy repeats by itself. kubelet thinks that the volume has been staged all along.
	Replayed bool
}

// Decision is the answer to a Want.
type Decision interface{ decision() }

type (
	// Repeat forwards a call for what is mounted already, with no word to the store.
	Repeat struct{}
	// Consult means that the journal alone cannot tell.
	Consult struct{}
	// Pass forwards a mount that needs no hold.
	Pass struct{}
	// Take forwards once Next is in the store.
	Take struct{ Next lease.Volume }
	// Wait is for another node's hold, which can end while this call is open.
	Wait struct{}
	// Refuse answers at once. Holder is the pod in the way, if it is on this node.
	Refuse struct {
		Reason fencing.Reason
		Holder lease.Pod
		// KeptOpen means that the volume's last mount is in the way, and no pod.
		KeptOpen bool
	}
)

func (Repeat) decision()  {}
func (Consult) decision() {}
func (Pass) decision()    {}
func (Take) decision()    {}
func (Wait) decision()    {}
func (Refuse) decision()  {}

// Screen decides what the journal can decide alone. present is whether the wanted path is mounted now.
func Screen(e Entry, want Want, present bool, self Self) Decision {
	switch {
	case BlocksMount(e, want, self):
		return Refuse{Reason: fencing.Sealed}
	case repeats(e, want, present):
		return Repeat{}
	case e.Holds():
		if refusal, crowded := crowded(e, want); crowded {
			return refusal
		}
	}
	return Consult{}
}

// Admit decides a new mount, given the volume's record. Unless e holds, it carries the policy as just read.
//
// Every new mount writes the record, even on a node that holds it. That one rule cancels any release
// still in flight, whether this node sent it or the controller did.
func Admit(e Entry, want Want, r lease.Volume, self Self) Decision {
	elsewhere := r.Hold != nil && !r.HeldBy(self.Journal)
	switch {
	case BlocksMount(e, want, self):
		return Refuse{Reason: fencing.Sealed}
	case elsewhere && gates(r.Hold.Policy, want.Mount):
		// The holder's policy counts, whatever the annotations say by now.
		return Wait{}
	case !gates(e.Policy, want.Mount):
		return Pass{}
	case lost(e, r, self), askedToSeal(e, r, self), !elsewhere && r.Detaching():
		return Refuse{Reason: fencing.Sealed}
	case elsewhere:
		return Wait{}
	case !self.mayTake(e.Policy, self.Epoch):
		return Refuse{Reason: fencing.Unavailable}
	}
	if refusal, crowded := crowded(e, want); crowded {
		return refusal
	}
	return Take{Next: recordOf(e.Adopting(want.Mount), r, self)}
}

// Granted returns the entry with which to forward a mount, now that the store has r.
// The deadline may have passed or the epoch moved on while the write was under way; then the answer is no.
func Granted(e Entry, want Want, r lease.Volume, self Self) (Entry, bool) {
	if e.Seal != Unsealed || !self.mayTake(r.Hold.Policy, r.Hold.Epoch) {
		return e, false
	}
	e.Subject, e.Policy = r.Subject, r.Hold.Policy
	return e.Admitting(want).Recorded(r, self.Journal), true
}

// Admitting adds a wanted mount. If it is a replayed stage, publishes stay blocked until that is seen to have worked.
func (e Entry) Admitting(want Want) Entry {
	next := e.Adopting(want.Mount)
	if want.Replayed {
		next.Reclaimed = e.Reclaimed
	}
	return next
}

// IsSealed reports whether the volume's writers are sealed, or are about to be.
func IsSealed(e Entry, self Self) bool { return e.Seal != Unsealed || self.Overdue && e.Promised() }

// BlocksMount reports whether the wanted mount must not be used on this node.
func BlocksMount(e Entry, want Want, self Self) bool {
	return FromStaleStaging(e, want) || IsSealed(e, self) && gates(e.Policy, want.Mount)
}

// FromStaleStaging reports a publish from a path that the proxy has unstaged. It would hand the pod the node's own disk.
func FromStaleStaging(e Entry, want Want) bool {
	return e.Reclaimed != "" && want.StagingPath == e.Reclaimed
}

func repeats(e Entry, want Want, present bool) bool {
	m, known := e.Mount(want.Path)
	switch {
	case !known, m.ReadOnly && !want.ReadOnly, want.Path == e.Reclaimed:
		return false
	case m.State == Prepared:
		// Nothing shows whether it outlived a reboot, unless something is published from it.
		return e.MountedBesides(want.Path)
	default:
		return present
	}
}

// MountedBesides reports whether the volume is mounted at any other path.
func (e Entry) MountedBesides(path string) bool {
	for _, m := range e.Mounts {
		if m.Path != path && m.State == Mounted {
			return true
		}
	}
	return false
}

// crowded refuses at once for a pod of this node: kubelet will not unmount that pod while this call is open.
func crowded(e Entry, want Want) (Refuse, bool) {
	if !gates(e.Policy, want.Mount) {
		return Refuse{}, false
	}
	if _, open := e.KeptOpen(); open {
		// The driver may attach the disk under another name this time, and the kernel would then have it mounted twice.
		return Refuse{Reason: fencing.Held, KeptOpen: true}, true
	}
	if want.IsStaging() {
		return Refuse{}, false
	}
	for _, m := range e.Mounts {
		switch {
		case m.IsStaging() || m.Path == want.Path:
		case want.Access == fencing.SingleWriter && m.State != Unmounted:
			return Refuse{Reason: fencing.SecondTarget, Holder: m.Pod}, true
		case e.Policy.Scope == lease.ScopePod && want.writes() && m.writes() && m.Pod.UID != want.Pod.UID:
			return Refuse{Reason: fencing.Held, Holder: m.Pod}, true
		}
	}
	return Refuse{}, false
}

// UnmountShutsDown reports whether the filesystem must be shut down before path is unmounted.
// The last unmount writes even to a read-only filesystem, and a sealed volume may be another node's by now.
func UnmountShutsDown(e Entry, path string, self Self) bool {
	m, known := e.Mount(path)
	return known && gates(e.Policy, m) && IsSealed(e, self) && (e.Seal.ForGood() || !e.MountedBesides(path))
}
