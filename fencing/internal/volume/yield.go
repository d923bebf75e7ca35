package volume

import (
	"github.com/csi-fence/csi-fence/fencing"
	"github.com/csi-fence/csi-fence/fencing/internal/rules"
)

// kubelet keeps a volume staged for as long as any pod of its node wants it, so it would never leave a node that has a queue.
// To yield, the proxy unstages it by itself. kubelet's next publish is then preceded by a replay of its stage, which passes
// the gate like any other. If there is no stage to replay, as after a restart, the path is blocked like any that was reclaimed.

// mostReplays is how often the driver may fail a replay, in a row, for instance because its secret has changed.
// kubelet's back-off spreads that over a minute at least.
const mostReplays = 8

func (m *step) startYield() {
	t, e := &m.turn, m.entry()
	if t.replays == 0 || len(e.Mounts) != 1 || !e.Mounts[0].IsStaging() || !e.AtRest() || !e.Holds() || e.Reclaimed != "" ||
		m.node.Observing || m.node.Stopping || rules.IsSealed(*e, m.node.Self) || m.sealRequested() || m.clock.Now < m.reclaim.pausedUntil {
		return
	}
	underWay := m.findCall(func(c *call) bool {
		return c.Op != Mount || c.Want.IsStaging() || c.stage > screening && c.stage != deferring
	})
	if underWay == nil && m.queue().ShouldYield(t.served && m.nextNode() != "") {
		t.wasMounted = e.Mounts[0].State == rules.Mounted
		m.startReclaim(e.Mounts[0], true)
	}
}

// isYielded reports a publish that rests on a path which was unstaged for another node's turn, or is about to be.
func (m *step) isYielded(c *call) bool {
	if c.Op != Mount || c.Want.IsStaging() || c.stage > deferring {
		return false
	}
	return m.isYielding() || m.turn.canReplay() && rules.FromStaleStaging(*m.entry(), c.Want)
}

func (t turnState) canReplay() bool { return t.yielded && t.replays > 0 }

// isUnstaging reports a replay that comes while the unstage may yet take effect, and leave the path empty behind it.
func (m *step) isUnstaging(c *call) bool {
	mount, _ := m.entry().Mount(c.Want.Path)
	return c.Want.Replayed && mount.State == rules.Unmounting
}

func (m *step) isYielding() bool { return m.findCall(func(c *call) bool { return c.yields }) != nil }

func (m *step) stageFirst(c *call) {
	if c.hasTurn = false; m.isYielding() && !m.outOfTime(c) {
		return
	}
	// As a waiter, it gets an unpublish that the driver never hears of.
	refusal := fencing.Refuse(fencing.Held, "volume %s was unstaged, so that a pod on another node can have its turn. This pod waits for its own.", m.entry().Subject)
	m.addWaiter(c, refusal)
	c.stageFirst = !m.isYielding()
	m.answer(c, refusal)
}

// noteTurnTaken follows a change of the entry.
func (m *step) noteTurnTaken(last *rules.Entry) {
	t, e := &m.turn, m.entry()
	t.served = e.NeedsHold() && (t.served || len(last.Writers()) > 0) && e.Reclaimed == ""
	t.yielded = t.yielded && e.Reclaimed != ""
	if e.Seal.ForGood() {
		t.replays = 0
	}
}
