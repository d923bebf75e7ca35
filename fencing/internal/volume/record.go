package volume

import (
	"cmp"
	"errors"
	"fmt"
	"log/slog"
	"slices"

	"github.com/csi-fence/csi-fence/fencing/internal/cluster"
	"github.com/csi-fence/csi-fence/fencing/internal/rules"
	"github.com/csi-fence/csi-fence/lease"
)

// reconcilesPerPolicy is how seldom the policy of a mounted volume that is not held is read again.
const reconcilesPerPolicy = 6

// storeState is the volume's dealings with the store. They are for the call that has the turn, or else for settle.
type storeState struct {
	// record is as last read or written, if known. An old one can cost a conflict, and never safety.
	record       lease.Volume
	known, stale bool
	// replaced is the revision before this node's last write. The watch may still show it.
	replaced lease.Revision
	// watched is what the watch has shown since the last read began.
	watched *RecordChanged
	// listedAsLost is set when the node's own record says so, until the volume's has been read and acted on.
	listedAsLost bool

	// What is under way, and for which call.
	readingPolicy, reading bool
	writing                *rules.Write
	call                   CallID

	// The last failure of settle and of reading the policy, since when they fail, and when to try again.
	err, policyErr                   error
	failingSince, policyFailingSince rules.Instant
	retryAt, policyAt                rules.Instant
	// trouble is what is wrong with a mounted volume, for the node's record, and troubled the pods that it is about.
	trouble  lease.Note
	troubled []lease.Pod
}

func (s *storeState) busy() bool { return s.readingPolicy || s.reading || s.writing != nil }

func (s *storeState) idle() bool { return !s.busy() && (s.err == nil && !s.stale || isDamage(s.err)) }

func (s *State) callWithTurn() *call { return s.findCall(func(c *call) bool { return c.hasTurn }) }

// askedBy returns the call that the store's answer is for, unless that has given up.
func (s *State) askedBy() *call {
	return s.findCall(func(c *call) bool { return c.hasTurn && c.Call == s.store.call })
}

func (m *step) readPolicy(read ReadPolicy) {
	m.store.readingPolicy, m.store.call = true, read.Call
	m.emit(read)
}

func (event PolicyRead) apply(m *step) {
	s, e, now := &m.store, *m.entry(), m.clock.Now
	s.readingPolicy = false
	if event.Err == nil {
		s.policyErr, s.policyFailingSince, s.policyAt = nil, 0, now.Add(reconcilesPerPolicy*m.node.ReconcileInterval)
		m.update(e.Described(event.Subject, event.Policy).Named(m.node.Pods).Named(event.Pods))
		if !slices.Equal(m.turn.earlier, event.Earlier) {
			m.turn.earlier, m.turn.earlierSince = event.Earlier, now
		}
		return
	}
	if event.Subject.Claim.Name != "" {
		e.Subject = event.Subject // Only the claim leads from a stage to the pods to tell.
		m.update(e)
	}
	err := fmt.Errorf("its policy cannot be read: %w", event.Err)
	if c := m.askedBy(); c != nil {
		c.err = err
	} else if s.call == 0 {
		s.policyErr, s.policyFailingSince = err, cmp.Or(s.policyFailingSince, now)
		s.policyAt = m.retryAfter(err, s.policyFailingSince)
	}
}

func (m *step) readRecord(call CallID) {
	m.store.reading, m.store.call, m.store.stale, m.store.watched = true, call, false, nil
	m.emit(ReadRecord{call})
}

func (m *step) writeRecord(call CallID, write rules.Write) {
	m.store.writing, m.store.call = &write, call
	m.emit(WriteRecord{call, write.Next})
}

func (event StoreAnswered) apply(m *step) {
	s, c := &m.store, m.askedBy()
	write, last := s.writing, s.record
	if s.reading, s.writing = false, nil; event.Err != nil {
		m.storeFailed(c, event.Err, write != nil)
		return
	}
	if s.record, s.known, s.replaced = event.Record, true, ""; write == nil {
		return
	}
	s.replaced = last.Revision
	if release := s.record.LastRelease; release != last.LastRelease {
		m.emit(Count{Metric: Releases, Label: string(release.Evidence)})
		m.log(slog.LevelInfo, "released", slog.String("pod", release.Writer.String()), slog.Int64("token", int64(release.Token)), slog.String("evidence", string(release.Evidence)))
		m.emit(Announce(cluster.ReleasedEvent(s.record)))
	}
	if s.call == 0 {
		m.update(write.Written(*m.entry(), m.node.Self))
	} else if c != nil {
		c.revision = s.record.Revision
		m.enter(c, granting)
	}
}

func (m *step) storeFailed(c *call, err error, wrote bool) {
	if m.store.stale = true; errors.Is(err, lease.ErrConflict) {
		return
	} else if !isDamage(err) {
		err = storeError{err}
	}
	switch {
	case m.store.call == 0:
		m.settleFailed(err)
	case c == nil:
	case wrote && !c.retried:
		c.retried = true // A write with no answer may have landed. Reading back tells, and is worth one more round.
	case c.err == nil:
		c.err = err
	}
}

// checkWatch finds what others have done to this node's records, and writes of its own that landed late.
func (m *step) checkWatch() {
	s := &m.store
	if s.watched == nil || s.busy() {
		return
	}
	var expected lease.Revision
	if s.record.HeldBy(m.node.Journal) {
		expected = s.record.Revision
	}
	lagging := s.replaced != "" && s.watched.Revision == s.replaced && !s.watched.Snapshot
	s.stale, s.watched = s.stale || s.watched.Revision != expected && !lagging, nil
}

func (event RecordChanged) apply(m *step) { m.store.watched, m.store.retryAt = &event, 0 }

func (event RecordDoubted) apply(m *step) {
	m.store.stale, m.store.listedAsLost, m.store.retryAt = true, m.store.listedAsLost || event.Lost, 0
}

func (NodeChanged) apply(m *step) { m.store.retryAt = 0 }

// retryAfter does not hurry for what needs repair.
func (m *step) retryAfter(err error, failingSince rules.Instant) rules.Instant {
	if isDamage(err) {
		return m.clock.Now.Add(m.node.ReconcileInterval)
	}
	return m.backOff(failingSince, m.clock.Now)
}
