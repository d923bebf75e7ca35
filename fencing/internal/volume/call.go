package volume

import (
	"slices"
	"time"

	"github.com/csi-fence/csi-fence/fencing"
	"github.com/csi-fence/csi-fence/fencing/internal/rules"
	"github.com/csi-fence/csi-fence/lease"
)

const (
	retryPause = 500 * time.Millisecond
	// answerMargin leaves time for a refusal to reach kubelet, which shows its message, before the call's deadline.
	answerMargin = 2 * time.Second
)

// CallID is positive for a call of kubelet's, and negative for one that the volume makes itself. Zero is no call.
type CallID int64

// Op is what a call is for. Its path tells a stage from a publish.
type Op int

// The operations.
const (
	Mount Op = iota
	Unmount
	// reclaim is an unmount that kubelet has forgotten.
	reclaim
)

// stage is what a call is waiting for. A call passes through them in this order, and skips those that it does not need.
type stage int

const (
	queued     stage = iota // for an earlier call on its path
	screening               // for an inspection of the node
	consulting              // a mount: for the policy and the record
	waiting                 // a mount: for another node's release. Then it consults again
	deferring               // a mount: for its turn. Then it consults again
	granting                // a mount: for the disk, once the store has its hold
	journaling              // for the journal, and an unmount for the shutdown of a sealed volume
	atDriver                // for the driver
	verifying               // for an inspection of what the driver has done
	answering               // for the journal, before kubelet may hear of it
	ended
)

type call struct {
	CallArrived
	stage stage
	// since is when the stage began, and inspection the one that the stage waits for.
	since      rules.Instant
	inspection int
	answerBy   rules.Instant
	cancelled  bool
	// refusal is the answer, and while the call is waiting what the answer would be. failure is the driver's.
	refusal *fencing.Refusal
	failure string

	listing, listed bool
	list            PodsListed

	// hasTurn gives a mount the store to itself, from its first read until its grant is in the entry.
	hasTurn                         bool
	policyRead, recordRead, retried bool
	// revision is the record's as this call has written it, and err what ends its turn.
	revision lease.Revision
	err      error
	// waited is whether it was held open for another node, hadPods whether it had known pods then, and told those who know why.
	waited, hadPods bool
	told            []lease.Pod
	// inTurn is set once it is the one to get the volume.
	inTurn bool
	// yields marks a reclaim for another node's turn, and stageFirst a publish that came after one.
	yields, stageFirst bool

	// unprotect is set for the last unmount of a volume that is shut down.
	unprotect bool
}

func (e CallArrived) apply(m *step) {
	entry := *m.entry()
	entry.VolumeKey = e.Key
	m.update(entry)
	e.Want.State, e.Want.Since, e.Want.Boot = rules.InDoubt, m.node.Now.UTC(), m.node.Boot
	if e.Op == Mount && e.Want.IsStaging() && !e.Want.Replayed {
		m.turn.replays = 0
		if e.Replayable {
			m.turn.replays = mostReplays
		}
	}
	m.calls = append(m.calls, call{CallArrived: e, answerBy: m.clock.Now.Add(e.Timeout - min(answerMargin, e.Timeout/4))})
}

func (m *step) advanceCalls() {
	for i := range m.calls {
		switch c := &m.calls[i]; {
		case c.stage == queued && m.callOn(c.Want.Path) == c:
			m.enter(c, screening)
		case c.stage == queued && c.cancelled:
			m.answer(c, fencing.Refuse(fencing.Held, "an earlier call for %q has not returned from the driver yet", c.Want.Path))
		case c.stage == queued, c.stage == atDriver:
		case c.stage == answering:
			if m.kept() {
				m.end(c)
			}
		case c.stage == journaling && c.Op == Mount:
			if m.kept() {
				m.forward(c)
			}
		case c.Op == Mount:
			m.advanceMount(c)
		default:
			m.advanceUnmount(c)
		}
	}
	m.calls = slices.DeleteFunc(m.calls, func(c call) bool { return c.stage == ended })
}

func (m *step) enter(c *call, next stage) {
	c.stage, c.since, c.inspection = next, m.clock.Now, 0
	c.hasTurn, c.recordRead, c.inTurn = next == granting, false, next == granting
	m.again = true
}

func (m *step) forward(c *call) {
	forward := Forward{Call: c.Call, VolumeID: c.Key.ID, Yield: c.Op == reclaim && m.turn.yielded}
	if c.Op == reclaim {
		forward.Reclaim = new(c.Want.Mount)
	}
	if c.unprotect {
		forward.Unprotect = new(m.sealTarget(rules.SealBlockers{}))
	}
	m.emit(forward)
	m.enter(c, atDriver)
}

func (e DriverAnswered) apply(m *step) {
	c := m.call(e.Call)
	if c.failure = e.Failure; c.Op == Mount && c.failure != "" {
		m.update(m.entry().Failed(c.Want.Path, m.node.Now)) // The token stays: the mount may yet appear.
	}
	m.enter(c, verifying)
}

// answer ends a call with a refusal, or with nil for the driver's own answer.
func (m *step) answer(c *call, refusal *fencing.Refusal) {
	c.refusal = refusal
	m.enter(c, answering)
}

func (m *step) end(c *call) {
	if c.Op == reclaim {
		m.reclaimEnded(c)
	} else {
		m.emit(Reply{c.Call, c.refusal, c.stageFirst})
		m.noteAnswer(c)
	}
	m.mounts.wanted, m.mounts.lastCall = m.mounts.wanted || !m.entry().AtRest(), m.clock.Now
	m.enter(c, ended)
}

func (e CallCancelled) apply(m *step) {
	if c := m.call(e.Call); c != nil {
		c.cancelled = true
	}
}

func (m *step) outOfTime(c *call) bool {
	return c.cancelled || m.clock.Reached(c.answerBy) || c.Op == Mount && m.node.Observing && m.after(c, observeTimeout)
}

// after reports whether the call has been in its stage for this long, or is cancelled.
func (m *step) after(c *call, limit time.Duration) bool {
	return c.cancelled || m.clock.Reached(c.since.Add(limit))
}

// listPods asks the API server for the node's pods, once for each call, and reports whether c.list has the answer.
func (m *step) listPods(c *call, timeout time.Duration) bool {
	if !c.listing {
		c.listing = true
		m.emit(ListPods{c.Call, timeout})
	}
	return c.listed
}

func (e PodsListed) apply(m *step) {
	if c := m.call(e.Call); c != nil {
		c.listed, c.list = true, e
	}
}

func (s *State) findCall(matches func(*call) bool) *call {
	for i := range s.calls {
		if c := &s.calls[i]; c.stage != ended && matches(c) {
			return c
		}
	}
	return nil
}

func (s *State) call(id CallID) *call { return s.findCall(func(c *call) bool { return c.Call == id }) }

// callOn returns the call that has a path now, or nil.
func (s *State) callOn(path string) *call {
	return s.findCall(func(c *call) bool { return c.Want.Path == path })
}
