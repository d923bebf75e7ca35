package volume

import (
	"slices"
	"time"

	"github.com/csi-fence/csi-fence/fencing"
	"github.com/csi-fence/csi-fence/fencing/internal/rules"
	"github.com/csi-fence/csi-fence/lease"
)

const (
	// writerDefers is how long a free volume is left for the node whose writer is next. That node may have no call open.
	writerDefers = 4 * time.Second
	// readerDefers is how long a reader that has waited leaves it for the last holder's replacement, which may not exist yet.
	readerDefers = 15 * time.Second
	// readerDefersToWriter is the same if a writer is known to wait. It is over kubelet's longest back-off.
	readerDefersToWriter = 150 * time.Second
	// expectFor is how long kubelet may take to call for all of a pod's volumes.
	expectFor = 3 * time.Second
	// mostSkips is how many calls may be refused in the hope that kubelet next calls for an older pod of the node.
	// It picks one at random, and pauses for 0.5, 1 and 2 s.
	mostSkips = 3
	// mostMisses is how many calls may be refused in the hope that kubelet next calls for the pod that has the other volumes.
	// That takes 15 s. After it, having the controller delete a pod is quicker, except a Job's, which would lose a retry.
	mostMisses = 5
	// explainAfter keeps the short waits of an ordinary start out of the Events.
	explainAfter = time.Second
	fastestPoll  = 10 * time.Millisecond
)

// turnState is what the volume remembers for choosing who goes next. Losing it costs fairness, and never safety.
type turnState struct {
	// earlier are the claims that kubelet is expected to call for. It never does for one that no container mounts.
	earlier      []lease.Ref
	earlierSince rules.Instant
	// deferredSince is when a call was first held back from the free record with this token.
	deferredSince rules.Instant
	token         lease.Token
	// skips is how many more refusals kubelet will follow up quickly. An unmount resets its back-off. misses counts them upwards.
	skips, misses int

	// replays is how many more times the stage may be replayed and fail. yielded lasts from such an unstage until it is staged again.
	replays int
	yielded bool
	// wasMounted is whether the path showed a mount before that.
	wasMounted bool
	// served means that a writer has come and gone since the volume was staged.
	served bool
}

func (m *step) queue() rules.Queue {
	return rules.Queue{Claim: m.entry().Claim, Pods: m.node.Pods, Volumes: m.node.Volumes, Next: m.node.Next, IsNext: m.node.Next[m.name] == m.node.Node}
}

// nextNode returns the node whose writer should get the volume before any of this one's, or "".
func (m *step) nextNode() string {
	if next := m.node.Next[m.name]; next != m.node.Node {
		return next
	}
	return ""
}

// takeTurn reports whether a mount that could have the volume should have it now. If not, the call waits or is refused.
func (m *step) takeTurn(c *call) bool {
	if c.inTurn {
		return true
	}
	if refusal, _ := m.outOfTurn(c); refusal != nil {
		c.hadPods = true
		m.enter(c, deferring)
		return false
	}
	c.inTurn = true
	return true
}

func (m *step) awaitTurn(c *call) {
	refusal, wait := m.outOfTurn(c)
	switch {
	case refusal == nil:
		m.enter(c, consulting)
	case !wait || m.givesUp(c):
		m.refuseMount(c, refusal)
	default:
		if m.after(c, explainAfter) && (c.refusal == nil || *c.refusal != *refusal) {
			c.refusal = refusal
			m.addWaiter(c, refusal)
		}
		m.clock.WakeIn(min(max(m.clock.Now.Sub(c.since)/4, fastestPoll), podPoll))
	}
}

// outOfTurn returns why another pod should go first, or nil. wait is whether the call may stay open meanwhile.
func (m *step) outOfTurn(c *call) (refusal *fencing.Refusal, wait bool) {
	e, q := m.entry(), m.queue()
	pods := slices.DeleteFunc(m.podsBehind(c), func(pod rules.Pod) bool { return !pod.Active() })
	if _, repeated := e.Mount(c.Want.Path); repeated || len(pods) == 0 || m.node.Observing || e.Claim.Name == "" {
		return nil, false
	}
	if m.clock.Now.Sub(m.turn.earlierSince) < expectFor {
		q.Expected = m.turn.earlier
	}
	ready := func(pod rules.Pod) bool { lacking, _ := q.Lacks(pod); return lacking.Name == "" }
	published := slices.ContainsFunc(e.Mounts, func(mount rules.Mount) bool { return !mount.IsStaging() })
	if e.Holds() && published && (c.Want.ReadOnly || e.Policy.Scope == lease.ScopeNode) {
		return nil, false // It joins other pods, and takes nothing from anybody.
	}
	patient := m.turn.misses < mostMisses || pods[0].OwnerKind == "Job" || pods[0].OwnerKind == ""
	if rival, claim := q.Rival(pods[0]); !c.Want.IsStaging() && rival.UID != "" && patient {
		return fencing.Refuse(fencing.Held, "volume %s has to wait, because this pod also needs volume %s, which pod %s has. "+
			"If each had one, neither could start.", e.Subject, claim, rival), false
	}
	if !slices.ContainsFunc(pods, ready) {
		lacking, _ := q.Lacks(pods[0])
		// kubelet makes no other call for the volume while this one is open.
		inTheWay := published || slices.ContainsFunc(m.node.Pods, func(pod rules.Pod) bool { return !pod.Terminal && pod.Uses(e.Claim) && ready(pod) })
		return fencing.Refuse(fencing.Held, "volume %s has to wait until this node has the pod's volume %s. "+
			"They are taken in that order, so that two pods cannot each hold one and wait for the other.", e.Subject, lacking), !inTheWay
	}
	if !e.Holds() && !slices.ContainsFunc(pods, func(pod rules.Pod) bool { return q.HasWon(pod, true) }) {
		if refusal := m.leaveForAnother(c); refusal != nil {
			return refusal, true
		}
	}
	if m.turn.skips > 0 && !c.Want.IsStaging() && !c.Want.ReadOnly && e.Policy.Scope == lease.ScopePod && !q.HasWon(pods[0], false) {
		if ahead := q.Ahead(pods[0]); len(ahead) > mostSkips-m.turn.skips {
			return fencing.Refuse(fencing.Held, "volume %s goes to pod %s first, which has waited longer.", e.Subject, ahead[0]), false
		}
	}
	return nil, false
}

// leaveForAnother holds a call back from a free volume, for a limited time.
func (m *step) leaveForAnother(c *call) *fencing.Refusal {
	t, e, next := &m.turn, m.entry(), m.nextNode()
	// kubelet can call for a writer of this node only once a reader's call has ended.
	reads := !slices.ContainsFunc(m.node.Pods, func(pod rules.Pod) bool { return pod.Active() && pod.Writes(e.Claim) })
	limit, forWhom := writerDefers, "a writer on node "+next+", which came first"
	switch waiter := m.waiterOn(c.Want.Path); {
	case reads && next != "":
		limit, forWhom = readerDefersToWriter, "a writer on node "+next+". Writers go before readers"
	case reads && waiter >= 0 && m.waiters[waiter].sawHolder:
		limit, forWhom = readerDefers, "the replacement of its last holder. Writers go before readers"
	case next == "":
		return nil
	}
	if t.deferredSince == 0 || t.token != m.store.record.Token {
		t.deferredSince, t.token = m.clock.Now, m.store.record.Token
	}
	if m.clock.Reached(t.deferredSince.Add(limit)) {
		return nil
	}
	return fencing.Refuse(fencing.Held, "volume %s is left for up to %s for %s.", e.Subject, limit, forWhom)
}

// noteAnswer follows kubelet's back-off, and the replays that fail.
func (m *step) noteAnswer(c *call) {
	t := &m.turn
	switch failed := c.refusal != nil || c.failure != ""; {
	case c.stageFirst:
	case c.Op == Unmount && !failed:
		t.skips, t.misses = mostSkips, 0
	case failed:
		t.skips, t.misses = max(0, t.skips-1), t.misses+1
	}
	switch {
	case !c.Want.Replayed || t.replays == 0:
	case c.failure != "" || c.refusal != nil && c.refusal.Reason == fencing.DriverLied:
		t.replays--
	case c.refusal == nil:
		t.replays = mostReplays
	}
}

func (s *State) turnStatus(node Node) rules.TurnStatus {
	record := s.store.record
	status := rules.TurnStatus{Yielding: s.turn.yielded, Elsewhere: record.Hold != nil && !record.HeldBy(node.Journal)}
	status.Asked = slices.ContainsFunc(s.waiters, func(w waiter) bool { return !s.expired(w, node.Instant) })
	for i := range s.calls {
		c := &s.calls[i]
		status.Asked, status.Yielding = status.Asked || c.Op == Mount && c.stage <= granting, status.Yielding || c.yields
		if c.inTurn && !c.Want.ReadOnly {
			status.Granting = c.Want.Pod.UID
		}
	}
	return status
}
