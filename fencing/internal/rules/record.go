package rules

import (
	"slices"

	"github.com/csi-fence/csi-fence/lease"
)

// Step is what a node does next to bring a volume's record and its own mounts into line.
type Step interface{ step() }

type (
	// Agreed means that the record says what the journal says.
	Agreed struct{}
	// Write puts Next in the store. With Resume, the seal is lifted afterwards.
	Write struct {
		Next   lease.Volume
		Resume bool
	}
	// Raise seals the volume.
	Raise struct{ Seal Seal }
	// Adopt gives the entry another policy, once the disk has it. The record follows.
	Adopt struct{ Policy lease.Policy }
	// Contested means that mounts here need a hold that another node has. They are reported, and left running.
	Contested struct{}
	// Stay means that nothing can be done until a seal is confirmed, a heartbeat acknowledged or a mount removed.
	Stay struct{}
)

func (Agreed) step()    {}
func (Write) step()     {}
func (Raise) step()     {}
func (Adopt) step()     {}
func (Contested) step() {}
func (Stay) step()      {}

var unmounted = lease.Grounds{Evidence: lease.EvidenceUnmounted}

// Settle decides the next step for a volume. confirmed is whether its seal, if it has one, is confirmed.
func Settle(e Entry, r lease.Volume, confirmed bool, self Self) Step {
	mine := r.HeldBy(self.Journal)
	cancelled := mine && r.Hold.Seal == nil
	switch {
	case len(e.Mounts) > 0 && e.Policy.Scope == "":
		return Stay{} // Nobody knows yet whether these mounts need the hold.
	case !e.NeedsHold() && mine && e.Policy.Scope == lease.ScopeOff && len(e.Mounts) > 0:
		return Write{Next: r.Released(lease.Grounds{Evidence: lease.EvidenceScopeOff}, self.Now)}
	case !e.NeedsHold() && mine:
		return Write{Next: releasedUnmounted(r, self)}
	case !e.NeedsHold():
		return Agreed{}
	case lost(e, r, self) && e.Seal == SealLost:
		return Stay{}
	case lost(e, r, self) && (!self.Observing || e.Seal != Unsealed):
		return Raise{Seal: SealLost}
	case e.Seal == SealAsked && !cancelled || e.Seal.ForGood():
		if !mine || !confirmed {
			return Stay{}
		}
		return Write{Next: r.Released(sealGrounds(r), self.Now)}
	case askedToSeal(e, r, self):
		return Raise{Seal: SealAsked}
	case r.Hold != nil && !mine:
		return Contested{}
	case r.Detaching():
		return Stay{} // This node cannot seal. Its pods may be deleted already, so the detach has to go on.
	case !self.mayTake(e.Policy, self.Epoch):
		return Stay{}
	}
	next := recordOf(e, r, self)
	if e.Seal == Unsealed && mine && e.Token == r.Token && e.Policy == r.Hold.Policy && sameHold(r, next) {
		return Agreed{}
	}
	return Write{Next: next, Resume: e.Seal != Unsealed}
}

// Claims reports whether the write would give the node a hold that its journal does not show yet.
func (w Write) Claims(e Entry) bool { return w.Next.Hold != nil && !e.Holds() }

// Written returns the entry once the store has acknowledged w. It lifts a seal only if epoch and deadline still hold.
func (w Write) Written(e Entry, self Self) Entry {
	if w.Next.Hold == nil && e.Seal != Unsealed {
		return e.Sealed(SealLost)
	}
	if w.Resume && !e.Seal.ForGood() && self.mayTake(w.Next.Hold.Policy, w.Next.Hold.Epoch) {
		e.Seal = Unsealed
	}
	if w.Next.Hold != nil {
		e.Policy = w.Next.Hold.Policy
	}
	return e.Recorded(w.Next, self.Journal)
}

// Yielding returns the entry of a contested volume. Only a holder whose record was restored away keeps its token.
func Yielding(e Entry, r lease.Volume) Entry {
	if e.Seal != Unsealed || r.Token < e.Token {
		return e
	}
	return e.Recorded(r, "")
}

// lost needs a record that has seen this node's token and moved on. One that is missing or older was restored.
func lost(e Entry, r lease.Volume, self Self) bool {
	if !e.Holds() || r.HeldBy(self.Journal) {
		return false
	}
	if e.Token == 0 {
		// The claim may have landed and been released since, but only once the promise's deadline had passed.
		return e.Seal != Unsealed
	}
	return r.Token >= e.Token
}

func askedToSeal(e Entry, r lease.Volume, self Self) bool {
	if !r.HeldBy(self.Journal) || r.Hold.Seal == nil || self.Observing || self.CannotSeal || !e.NeedsHold() || declines(e, r, self) != "" {
		return false
	}
	if r.Hold.Seal.Evidence != lease.EvidenceSealed {
		return true
	}
	// The controller asks because of deleted pods. The request has lapsed if kubelet has stopped the writer after all.
	// It was mistaken if it would stop a pod that is wanted: only this node knows all that have the volume mounted.
	writer := r.Hold.Writer
	return (writer.UID == "" || hasPod(e.Writers(), writer)) && !slices.ContainsFunc(self.Pods, func(pod Pod) bool {
		return pod.Active() && hasPod(e.Writers(), pod.Pod)
	})
}

// declines returns why an operator's request is turned down: it would kill the writers, and never end in a release.
func declines(e Entry, r lease.Volume, self Self) lease.Obstacle {
	switch {
	case !r.HeldBy(self.Journal) || r.Hold.Seal == nil || r.Hold.Seal.Evidence != lease.EvidenceOperator:
		return ""
	case self.CannotSeal:
		return lease.ObstacleNoCgroupKill
	case e.Unsealable:
		return lease.ObstacleUnsealable
	default:
		return ""
	}
}

func sealGrounds(r lease.Volume) lease.Grounds {
	switch {
	case r.Detaching():
		return lease.Grounds{Evidence: lease.EvidenceSealed, Reason: "its node came back while the volume was being detached"}
	case r.Hold.Seal != nil:
		return *r.Hold.Seal
	default:
		return lease.Grounds{Evidence: lease.EvidenceSealed, Reason: "its node sealed it for good"}
	}
}

func releasedUnmounted(r lease.Volume, self Self) lease.Volume {
	next := r.Released(unmounted, self.Now)
	if last := r.LastRelease; last != nil && last.Token == r.Token {
		next.LastRelease, next.History = last, r.History // The writer's release ended this token already, and it names the pod.
	}
	return next
}

// recordOf returns the record that says what e says, as the successor of r.
func recordOf(e Entry, r lease.Volume, self Self) lease.Volume {
	hold := lease.Hold{Node: self.Node, Journal: self.Journal, Epoch: self.Epoch, Since: self.Now.UTC(), Policy: e.Policy}
	hold.SealDeclined = declines(e, r, self)
	if e.Unsealable && e.Policy.Failover == lease.FailoverAuto {
		hold.Policy.Failover, hold.Policy.WhyManual = lease.FailoverManual, lease.ObstacleUnsealable
	}
	continues := true
	switch {
	case r.Token < e.Token: // The store was restored. The token that the writer knows stays good.
		r.Token, hold.Writer, hold.Since = e.Token, e.Writer, e.Since
	case r.HeldBy(self.Journal):
		hold.Writer, hold.Since = r.Hold.Writer, r.Hold.Since
	default:
		continues = false
	}
	sequence := r.Sequence + 1
	r.Subject, r.Hold = e.Subject, &hold

	writers := e.Writers()
	if hold.Writer.UID != "" && !hasPod(writers, hold.Writer) {
		r = r.Released(unmounted, self.Now)
		r.Hold, hold.Writer = &hold, lease.Pod{}
	}
	switch i := slices.IndexFunc(writers, func(pod lease.Pod) bool { return pod.UID == hold.Writer.UID }); {
	case e.Policy.Scope != lease.ScopePod:
		hold.Writer = lease.Pod{} // If the scope was widened, the writer now shares its token with its node.
	case i < 0 && len(writers) > 0:
		hold.Writer, continues = writers[0], false
	case i >= 0 && writers[i].Name != "":
		hold.Writer = writers[i]
	}
	hold.Others = e.usersBesides(hold.Writer)
	if !continues {
		r.Token, hold.Since = r.Token.Next(self.Now), self.Now.UTC()
	}
	r.Sequence = sequence
	return r
}

func sameHold(r, next lease.Volume) bool {
	// The epoch matters only where the controller reads it.
	sameEpoch := r.Hold.Epoch == next.Hold.Epoch || r.Hold.Policy.Failover != lease.FailoverAuto
	return sameEpoch && r.Token == next.Token && r.Hold.Writer == next.Hold.Writer && sameUsers(r.Hold.Others, next.Hold.Others) &&
		r.Hold.Policy == next.Hold.Policy && r.Hold.Seal == nil
}
