package sim

import (
	"slices"
	"time"

	"github.com/csi-fence/csi-fence/lease"
)

// This file has every reason for which the judge lets harm pass. Each holds for a limited time. docs/simulation.md lists them.

const (
	// reaction is how long a seal may begin after its cause has ended: the proxy may have decided just before.
	reaction = 100 * time.Millisecond
	// staleView is how long a controller's decision can be on its way after its link has recovered.
	staleView = lateRequest + slowReply
)

// trouble remembers until when something was wrong.
type trouble struct {
	reasons int
	ended   time.Duration
	ever    bool
}

// suffer begins a trouble.
func (w *world) suffer(t *trouble) (end func()) {
	t.reasons++
	return func() {
		t.reasons--
		t.ended, t.ever = w.now(), true
	}
}

// since reports whether the trouble was there at any time from then on.
func (t trouble) since(then time.Duration) bool { return t.reasons > 0 || t.ever && t.ended >= then }

// history is what has befallen one node, and so what may be done to it.
type history struct {
	// outOfTouch is a fault of the node's own that can cost it heartbeats. The world has the faults that all nodes share.
	outOfTouch trouble
	// unableToSeal is a proxy that is dead or hung, or storage, a driver or a stranger that keeps a seal from being confirmed.
	unableToSeal trouble
	// leaving is a node that shuts down, or a proxy that is told to stop and cannot reach the store.
	leaving trouble
	// overdue is the last time that the node was rightly past its deadline.
	overdue trouble
	// slandered is a declaration of death on a node that lives.
	slandered trouble
	// kubeletAway is any time in which kubelet sends no heartbeats, and longQuiet the last time that the proxy had sent none for detachAfter.
	kubeletAway, longQuiet trouble

	// renewed and renewedBefore are when the last two acknowledged heartbeats were sent. landed is when the last one arrived.
	renewed, renewedBefore, landed time.Duration
	takenUnderPromise              bool
}

// disable is for a fault that takes the proxy away.
func (n *node) disable() (end func()) {
	// The last acknowledgement may not have reached the journal.
	n.renewed = n.renewedBefore
	return both(n.w.suffer(&n.outOfTouch), n.w.suffer(&n.unableToSeal))
}

// acknowledge notes that the node has heard the store's answer to a heartbeat.
func (n *node) acknowledge(sent time.Duration) {
	if n.missedDeadline() {
		n.w.suffer(&n.overdue)()
	}
	n.renewedBefore, n.renewed = n.renewed, sent
}

// missedDeadline needs a whole promise with no acknowledged heartbeat, and a fault that is recent enough to explain the last attempt.
func (n *node) missedDeadline() bool {
	w, promised := n.w, n.w.terms.SelfFenceAfter
	lastAttempt := w.now() - promised*2/3
	return w.now()-n.renewed >= promised*98/100 && (n.outOfTouch.since(lastAttempt) || w.storeAway.since(lastAttempt))
}

// excuse is why one node may stop the pods of one volume.
type excuse struct {
	// sealed lasts from a seal that began with good cause until it is lifted.
	sealed bool
	// forfeited lasts from such a seal's release, or a taking, until the node gets the volume again.
	forfeited bool
	// ordered lasts as long as an operator's request is in the record.
	ordered trouble
}

// mayBeSealed reports whether there is good cause for a seal to begin now.
func (a *attachment) mayBeSealed() bool {
	n, recently := a.node, a.node.w.now()-reaction
	if a.sealerWaitsSince != 0 {
		recently = a.sealerWaitsSince - reaction
	}
	promiseIsDue := n.missedDeadline() || n.overdue.since(recently) || n.leaving.since(recently)
	// A bad link can deliver a record that was read just before its request was cancelled.
	ordered := a.excuse.ordered.since(recently) || n.outOfTouch.since(recently-slowReply) && a.excuse.ordered.since(recently-slowReply)
	return a.excused || a.excuse.forfeited || ordered || a.everAuto && promiseIsDue
}

// mayBeStopped is true for a pod that nobody wants, or that has a volume which is sealed or taken with good cause.
func (c *container) mayBeStopped() bool {
	return !c.wanted() || slices.ContainsFunc(c.workload.uses, func(u use) bool {
		a := c.node.attachment(u.volume)
		return a.excuse.sealed || a.mayBeSealed()
	})
}

// readsWhatWasSealed is true for a pod that writes nothing, beside a deleted writer from which a seal took the volume.
func (c *container) readsWhatWasSealed() bool {
	return !slices.ContainsFunc(c.workload.uses, func(u use) bool { return !u.readOnly }) && slices.ContainsFunc(c.workload.uses, func(u use) bool {
		last, hold := u.record.LastRelease, u.record.Hold
		return last != nil && last.Evidence == lease.EvidenceSealed && last.Node == c.node.name && (hold == nil || hold.Node != c.node.name)
	})
}

// mayBeReset looks back over two timeouts, because a proxy that dies feeds the watchdog once more.
func (n *node) mayBeReset() bool {
	outOfReach := slices.ContainsFunc(n.attached, func(a *attachment) bool { return a.strangers > 0 && len(a.mounts) == 0 })
	return outOfReach || n.unableToSeal.since(n.w.now()-2*n.w.terms.WatchdogTimeout-reaction)
}

// mayBeFenced needs a fault of the node's own since its last heartbeat, and another node that has been heard from since.
func (n *node) mayBeFenced() bool {
	stopping := n.proxy != nil && n.proxy.told // It sends no more heartbeats, though an old one may still land.
	return (n.outOfTouch.since(n.landed) || n.leaving.since(n.landed) || stopping) &&
		slices.ContainsFunc(n.w.nodes, func(other *node) bool { return other.landed > n.landed })
}

func (n *node) quietForLong() bool {
	return n.w.now()-n.landed >= detachAfter*98/100 && (n.outOfTouch.since(n.landed) || n.leaving.since(n.landed))
}

func (n *node) heartbeatLanded() {
	if n.quietForLong() {
		n.w.suffer(&n.longQuiet)()
	}
	n.landed = n.w.now()
}

// mayBeDetached needs the proxy and kubelet both silent. kubelet's first heartbeat may be an interval away when it returns.
func (n *node) mayBeDetached() bool {
	recently := n.w.now() - reaction
	if n.w.controllerMayBeStale() {
		recently -= staleView
	}
	return (n.quietForLong() || n.longQuiet.since(recently)) && n.kubeletAway.since(recently-kubeletInterval)
}

// controllerMayBeStale lets pass what was decided on a view that a bad link had made stale: no precondition can prevent that.
func (w *world) controllerMayBeStale() bool { return w.leaderOutOfTouch.since(w.now() - staleView) }

// noteExcuses follows a change of a volume's record.
func (w *world) noteExcuses(v *volume, last, next lease.Volume) {
	ordered := func(r lease.Volume) bool {
		return r.Hold != nil && r.Hold.Seal != nil && r.Hold.Seal.Evidence == lease.EvidenceOperator
	}
	if next.Hold != nil {
		a := w.node(next.Hold.Node).attachment(v)
		if last.Hold == nil {
			a.excuse.forfeited = false
		}
		a.excuse.forfeited = a.excuse.forfeited || next.Detaching() // The mark is judged when it lands.
		if ordered(next) && !ordered(last) {
			a.endOrder = w.suffer(&a.excuse.ordered)
		}
	}
	if last.Hold == nil {
		return
	}
	n := w.node(last.Hold.Node)
	a := n.attachment(v)
	if ordered(last) && !ordered(next) {
		a.endOrder()
	}
	if next.Hold == nil {
		evidence := next.LastRelease.Evidence
		covered := n.takenUnderPromise && last.Hold.Policy.Failover == lease.FailoverAuto
		// Only a finalizer that was removed by hand lets a node stay attached with no attacher at work.
		covered = covered || v.attaches() && (!a.mapped || a.object.Managed)
		v.excused = v.excused || evidence == lease.EvidenceDeclaredDead && n.slandered.since(w.now()-staleView) && !covered
		// A taking on a promise is judged when the node is fenced.
		taken := evidence == lease.EvidencePromiseRanOut || evidence == lease.EvidenceDeclaredDead || last.Detaching()
		a.excuse.forfeited = taken || a.excuse.sealed && evidence != lease.EvidenceUnmounted
	}
}
