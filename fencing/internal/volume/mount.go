package volume

import (
	"cmp"
	"errors"
	"log/slog"
	"slices"
	"time"

	"github.com/csi-fence/csi-fence/fencing"
	"github.com/csi-fence/csi-fence/fencing/internal/cluster"
	"github.com/csi-fence/csi-fence/fencing/internal/rules"
	"github.com/csi-fence/csi-fence/lease"
)

const (
	// observeTimeout is the most that a slow store may cost a mount in observe mode.
	observeTimeout = 2 * time.Second
	// firstHeartbeatTimeout is how long an auto volume waits for a proxy that has just started to learn its epoch.
	firstHeartbeatTimeout = 2 * time.Second
)

// advanceMount takes a stage or a publish through screen, consult, grant, the driver, and verifyMount.
func (m *step) advanceMount(c *call) {
	switch {
	case c.stage == verifying:
		m.verifyMount(c)
	case m.isYielded(c):
		m.stageFirst(c)
	case m.isUnstaging(c):
		m.refuse(c, fencing.Refuse(fencing.Unavailable, "volume %s has to wait: the driver has not finished unstaging it. See the driver's log.", m.entry().Subject))
	case c.stage == screening:
		m.screen(c)
	case rules.BlocksMount(*m.entry(), c.Want, m.node.Self):
		m.refuseMount(c, m.sealedRefusal())
	case c.stage == waiting:
		m.wait(c)
	case c.stage == deferring:
		m.awaitTurn(c)
	case m.outOfTime(c):
		m.refuseMount(c, c.undecided(m.whatIsSlow()))
	case c.stage == consulting:
		m.consult(c)
	default:
		m.grant(c)
	}
}

// screen asks the journal and the node, and never the store. So an outage changes nothing for a repeat.
func (m *step) screen(c *call) {
	if m.seal.applied && m.entry().Seal == rules.Unsealed {
		// The filesystem is still read-only from a seal that is being lifted.
		if m.after(c, sealTimeout) {
			m.refuseMount(c, c.undecided(m.seal.whyNotDone()))
		}
		return
	}
	// A mount that waits for adoption may be in this one's way.
	if !m.inspected(&c.inspection) || len(m.mounts.found) > 0 {
		if m.outOfTime(c) {
			m.refuseMount(c, c.undecided(errNotInspected))
		}
		return
	}
	path := m.mounts.status(c.Want.Path)
	if m.damage != nil {
		m.refuseMount(c, c.undecided(damagedJournal{m.damage}))
	} else if path.Err != nil {
		m.refuseMount(c, c.undecided(path.Err))
	} else {
		m.decide(c, rules.Screen(*m.entry(), c.Want, path.Present, m.node.Self))
	}
}

// consult reads the policy and the record side by side, and has rules.Admit decide.
func (m *step) consult(c *call) {
	if m.store.busy() || !c.hasTurn && m.callWithTurn() != nil {
		return
	}
	if c.hasTurn = true; c.err != nil {
		m.refuseMount(c, c.undecided(c.err))
		return
	}
	e := m.entry()
	if !c.policyRead && (!e.Holds() || e.PV == "" && c.PV != "") {
		c.policyRead = true
		m.readPolicy(ReadPolicy{Call: c.Call, Key: c.Key, PV: c.PV, Shared: c.Want.Access == fencing.MultiNode})
	}
	// Only this node's own records are watched, so any other is read anew.
	if m.store.stale || !c.recordRead && !m.store.record.HeldBy(m.node.Journal) {
		c.recordRead = true
		m.readRecord(c.Call)
	}
	// The holder that this call waited for has found the scope off, so what was read before is out of date.
	if last := m.store.record.LastRelease; c.waited && !m.store.busy() && m.store.record.Hold == nil && last != nil && last.Evidence == lease.EvidenceScopeOff {
		c.waited, c.policyRead, m.again = false, false, true
		return
	}
	knowsEpoch := e.Policy.Failover != lease.FailoverAuto || m.node.Heard || m.after(c, firstHeartbeatTimeout)
	if m.namePod(c) && !m.store.busy() && knowsEpoch {
		m.decide(c, rules.Admit(*e, c.Want, m.store.record, m.node.Self))
	}
}

func (m *step) decide(c *call, decision rules.Decision) {
	switch d := decision.(type) {
	case rules.Consult:
		m.enter(c, consulting)
	case rules.Refuse:
		m.edit.suspected = m.edit.suspected || d.Holder.UID != "" // Its owner may have widened the scope since.
		m.refuseMount(c, m.explain(c, d))
	case rules.Wait:
		m.beginWait(c)
	case rules.Repeat:
		m.admit(c)
	case rules.Pass:
		if m.commitFor(c, m.entry().Admitting(c.Want)) {
			m.admit(c)
		}
	case rules.Take:
		if !m.takeTurn(c) {
			return
		}
		// A node whose journal does not work must not take the hold. The store's answer leads to grant.
		if m.commitFor(c, *m.entry()) {
			m.writeRecord(c.Call, rules.Write{Next: d.Next})
		}
	}
}

// grant journals the token that the store has confirmed. Only then may the driver hear of the mount.
func (m *step) grant(c *call) {
	if m.store.stale && c.err == nil && !m.store.busy() {
		m.readRecord(c.Call) // Somebody may have written the record while the disk was slow.
	}
	if m.store.busy() {
		return
	}
	if c.err != nil || m.store.record.Revision != c.revision {
		m.enter(c, consulting)
	} else if granted, ok := rules.Granted(*m.entry(), c.Want, m.store.record, m.node.Self); !ok {
		m.refuseMount(c, m.explain(c, rules.Refuse{Reason: fencing.Unavailable}))
	} else if m.commitFor(c, granted) {
		m.emit(Count{Metric: Grants})
		m.log(slog.LevelInfo, "granted", slog.String("pod", c.Want.Pod.String()), slog.Int64("token", int64(granted.Token)))
		m.admit(c)
	}
}

// commitFor reports whether the disk has next. If the disk fails, it refuses the call.
// While the disk works, settle may use the store, and the call is decided afresh. Only a grant must not be disturbed.
func (m *step) commitFor(c *call, next rules.Entry) bool {
	done, err := m.commit(next)
	if c.hasTurn = done || c.stage == granting; err != nil {
		m.refuseMount(c, c.undecided(err))
	}
	return done
}

func (m *step) admit(c *call) {
	m.removeWaiter(c)
	m.forward(c)
}

// verifyMount believes the mount table, not the driver.
func (m *step) verifyMount(c *call) {
	if !m.inspected(&c.inspection) {
		return
	}
	var refusal *fencing.Refusal
	switch path := m.mounts.status(c.Want.Path); {
	case c.failure != "":
	case path.Err != nil:
		refusal = c.undecided(path.Err)
	case !path.Present && (!c.Want.IsStaging() || c.Want.Replayed && m.turn.wasMounted):
		refusal = fencing.Refuse(fencing.DriverLied, "the driver answered OK for volume %s, and nothing is mounted at %q. "+
			"The pod would write to the node's own disk, so it does not start: see the driver's log.", m.entry().Subject, c.Want.Path)
	default:
		e := m.entry().Moved(c.Want.Path, path.state(), m.node.Now)
		if c.Want.Replayed {
			e.Reclaimed = ""
		}
		m.update(e)
		delete(m.reclaim.failures, c.Want.Path)
		if rules.BlocksMount(*m.entry(), c.Want, m.node.Self) {
			refusal = m.sealedRefusal()
		}
	}
	if refusal == nil || m.node.Observing {
		m.answer(c, nil)
	} else {
		m.refuse(c, refusal)
	}
}

// refuseMount refuses, unless the node only observes. Then the mount goes through, and is journaled like an adopted one.
// Even so it refuses a mount that would do harm only because of what the proxy has done.
func (m *step) refuseMount(c *call, refusal *fencing.Refusal) {
	e := *m.entry()
	if !m.node.Observing || rules.FromStaleStaging(e, c.Want) || c.waited && m.abandoned(c) {
		m.refuse(c, refusal)
		return
	}
	m.log(slog.LevelWarn, "would refuse", slog.String("reason", string(refusal.Reason)), slog.String("detail", refusal.Message))
	m.emit(Announce{Reason: cluster.EventWouldRefuse, Pods: m.podsToTell(c), Message: "Admitted in observe mode. Enforcing would say: " + refusal.Message})
	if e.Policy.Scope == "" {
		e.PV, e.Policy.Shared = cmp.Or(e.PV, c.PV), c.Want.Access == fencing.MultiNode
	}
	m.update(e.Admitting(c.Want))
	m.removeWaiter(c)
	m.enter(c, journaling)
}

// namePod reports whether the search for the pod's name is over. The name is for people, so that ends soon and fails nothing.
func (m *step) namePod(c *call) bool {
	if c.Want.IsStaging() || c.Want.Pod.Name != "" {
		return true
	}
	for _, pods := range [][]rules.Pod{m.node.Pods, c.list.Pods} {
		if pod, found := rules.FindPod(pods, c.Want.Pod.UID); found {
			c.Want.Pod = pod.Pod
			return true
		}
	}
	return m.listPods(c, time.Second)
}

// nameMounts is for those that were adopted, or admitted before their pod was known.
func (m *step) nameMounts() {
	e := m.entry()
	if e.Policy.Scope != "" && slices.ContainsFunc(e.Mounts, func(mount rules.Mount) bool { return !mount.IsStaging() && mount.Pod.Name == "" }) {
		m.update(e.Named(m.node.Pods))
	}
}

func (m *step) whatIsSlow() error {
	if m.journal.Busy() && !m.store.busy() {
		return errors.New("the disk of the proxy's state directory has not answered in time")
	}
	return storeError{errors.New("it has not answered in time")}
}
