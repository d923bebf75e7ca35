package rules

import (
	"slices"

	"github.com/csi-fence/csi-fence/lease"
)

// The record tells other nodes and the controller what this node enforces, so it must never say more than the entry.
// A stricter policy goes to the entry first, and a laxer one to the record first.

// Edit decides the next step towards the policy that the annotations now give. Call it only when Settle has said Agreed.
func Edit(e Entry, wanted lease.Policy, r lease.Volume, self Self) Step {
	if !e.Holds() {
		return Agreed{}
	}
	held := e.Policy
	wanted = attainable(held, wanted, len(e.Writers()), e.Unsealable)
	if !self.mayTake(wanted, self.Epoch) {
		wanted.Failover, wanted.WhyManual = held.Failover, held.WhyManual // A promise that is overdue would stop the writer.
	}
	// Off is laxer, and comes first all the same: an entry that needs the hold would take its release for a loss, and seal.
	// Such an entry keeps no promise, so the record has to be manual before that.
	if wanted.Scope == lease.ScopeOff {
		if wanted.Failover, wanted.WhyManual = lease.FailoverManual, ""; held.Failover != lease.FailoverManual {
			wanted.Scope = held.Scope
		}
	}
	first := held
	if wanted.Scope != lease.ScopeNode {
		first.Scope = wanted.Scope
	}
	if wanted.Failover == lease.FailoverAuto {
		first.Failover, first.WhyManual = wanted.Failover, ""
	}
	switch e.Policy = wanted; {
	case first != held:
		return Adopt{Policy: first}
	case wanted != held:
		return Write{Next: recordOf(e, r, self)}
	default:
		return Agreed{}
	}
}

// attainable returns as much of the wanted policy as a held volume can have now.
func attainable(held, wanted lease.Policy, writers int, unsealable bool) lease.Policy {
	if wanted.Shared = held.Shared; wanted.Scope == lease.ScopePod && writers > 1 {
		wanted.Scope = held.Scope
	}
	if wanted.Failover == lease.FailoverAuto && (unsealable || held.WhyManual == lease.ObstacleUnsealable) {
		wanted.Failover, wanted.WhyManual = lease.FailoverManual, lease.ObstacleUnsealable
	}
	return wanted
}

// IsEdited reports whether a hold differs from the wanted policy, in a way that its volume could ever follow.
func IsEdited(hold *lease.Hold, wanted lease.Policy) bool {
	return differ(hold.Policy, attainable(hold.Policy, wanted, 0, false))
}

// CanBeEdited reports whether some of that difference can be applied now.
func CanBeEdited(hold *lease.Hold, wanted lease.Policy) bool {
	return hold.Seal == nil && differ(hold.Policy, attainable(hold.Policy, wanted, len(hold.Users().Writers), false))
}

func differ(a, b lease.Policy) bool { return a.Scope != b.Scope || a.Failover != b.Failover }

// mostHints bounds each list of volumes in the cluster's record, since every proxy watches it.
const mostHints = 200

// EditedVolumes returns those whose holder should read their annotations again. live reports whether a proxy would hear of it.
func EditedVolumes(r Records, view View, live func(lease.Node) bool) (edited []lease.Name) {
	for _, n := range r.Nodes {
		if view.Policy == nil || !n.AppliesEdits || !live(n) {
			continue
		}
		for _, v := range r.HeldBy(n.NodeKey) {
			if len(edited) < mostHints && CanBeEdited(v.Hold, view.Policy(v, n.Defaults)) {
				edited = append(edited, v.Name())
			}
		}
	}
	slices.Sort(edited)
	return edited
}
