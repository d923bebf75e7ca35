package volume

import (
	"cmp"
	"errors"
	"fmt"
	"log/slog"

	"github.com/csi-fence/csi-fence/fencing/internal/cluster"
	"github.com/csi-fence/csi-fence/fencing/internal/rules"
	"github.com/csi-fence/csi-fence/lease"
)

// settle brings the record and the entry into line. Every release, every resume, and every seal that the record calls for starts here.
func (m *step) settle() {
	s, e := &m.store, m.entry()
	// The entry must show what is mounted before anything is concluded from it.
	unsure := m.damage != nil || len(m.mounts.found) > 0 || m.hasFile && m.mounts.finished == 0
	switch {
	case unsure || s.busy() || m.callWithTurn() != nil || !m.clock.Reached(s.retryAt):
		return
	case m.needsPolicy() && m.clock.Reached(s.policyAt):
		// A proxy that has just started would record its adopted writers without their names, unless it lists the pods.
		m.readPolicy(ReadPolicy{Key: e.VolumeKey, PV: e.PV, Shared: e.Policy.Shared, ListPods: !m.node.PodsKnown && e.Policy.Scope == ""})
		return
	case s.stale || !s.known && !e.Empty():
		m.readRecord(0)
		return
	case m.mustExamine():
		return
	}

	// A proxy that is stopping may send no more heartbeats. It could not list the volume as lost, and nobody would move its pods.
	mayRelease := m.seal.complete(e.Seal) && (m.sealRequested() || !m.node.Stopping)
	next := rules.Settle(*e, s.record, mayRelease, m.node.Self)
	if _, agreed := next.(rules.Agreed); agreed && m.hasFreshWish() {
		next = rules.Edit(*e, m.edit.wanted, s.record, m.node.Self)
	}
	switch next := next.(type) {
	case rules.Adopt:
		m.adoptPolicy(next.Policy)
		return
	case rules.Write:
		m.settleByWriting(next)
		return
	case rules.Raise:
		m.update(e.Sealed(next.Seal))
	case rules.Agreed:
		m.update(e.Recorded(s.record, m.node.Journal))
	case rules.Contested:
		m.update(rules.Yielding(*e, s.record))
	}
	s.err, s.failingSince, s.listedAsLost = nil, 0, false
	m.noteTrouble()
	if m.entry().Empty() && m.hasFile && !m.removing && !m.seal.applied && len(m.calls) == 0 && m.kept() && !m.journal.Busy() {
		m.removing = true
		m.emit(WriteJournal{Op: rules.Remove, Value: m.entry()})
	}
}

// needsPolicy is how adopted mounts get a policy, and how those with scope off notice that they are fenced now.
func (s *State) needsPolicy() bool { return len(s.entry().Mounts) > 0 && !s.entry().Holds() }

func (m *step) sealRequested() bool {
	return m.store.record.HeldBy(m.node.Journal) && m.store.record.Hold.Seal != nil
}

// settleByWriting goes journal first, then store. Otherwise a restarted proxy could lift the seal of a volume that it has released.
func (m *step) settleByWriting(write rules.Write) {
	switch e := *m.entry(); {
	case !m.hasFile && len(e.Mounts) == 0 && !m.node.Scanned:
		m.store.listedAsLost = false
		m.settleFailed(errors.New("the journal does not know it, and not all of kubelet's directory can be read"))
	case write.Claims(e):
		e.Claiming = true
		if _, err := m.commit(e); err != nil {
			m.store.listedAsLost = false
			m.settleFailed(err)
		}
	case m.kept():
		if m.store.record.Token < e.Token && e.NeedsHold() {
			m.alarm(cluster.EventUnrecorded, fmt.Sprintf("the record of volume %s is missing or older than token %d, as after a restore. "+
				"Node %s keeps the volume and records it again.", e.Subject, e.Token, m.node.Node))
		}
		m.writeRecord(0, write)
	}
}

func (m *step) settleFailed(err error) {
	s := &m.store
	s.err, s.failingSince = err, cmp.Or(s.failingSince, m.clock.Now)
	s.retryAt, m.again = m.retryAfter(err, s.failingSince), true
	m.noteTrouble()
}

func (m *step) noteTrouble() {
	s, e, err := &m.store, m.entry(), m.store.err
	if m.needsPolicy() {
		err = errors.Join(s.policyErr, err)
	}
	var kind lease.NoteKind
	pods, detail := rules.SecondWriters(*e, s.record, m.absentInDoubt(), m.node.Self)
	if detail != "" {
		kind = lease.NoteTwoWriters
	}
	switch unrecorded := e.Policy.Scope == "" || e.NeedsHold() && e.Token == 0; {
	case err == nil:
	case isDamage(err):
		kind, detail = lease.NoteDamaged, fmt.Sprintf("volume %s: %v", e.Subject, err)
	case unrecorded && len(e.Mounts) > 0:
		kind, detail = lease.NoteUnrecorded, fmt.Sprintf("volume %s is mounted on node %s and not recorded yet: %v", e.Subject, m.node.Node, err)
	case !e.NeedsHold() && s.record.HeldBy(m.node.Journal):
		kind, detail = lease.NoteReleasing, fmt.Sprintf("volume %s no longer needs the hold, and its release is not recorded yet: %v", e.Subject, err)
	default:
		return
	}
	if s.troubled = nil; kind == lease.NoteTwoWriters {
		s.troubled, s.trouble.Detail = pods, detail
	}
	if kind == s.trouble.Kind {
		return
	}
	s.trouble = lease.Note{Kind: kind, Since: m.node.Now.UTC(), Detail: detail}
	if kind == lease.NoteTwoWriters {
		m.alarm(cluster.EventTwoWriters, detail)
	} else if kind != "" {
		m.log(slog.LevelWarn, "a volume needs attention", slog.String("kind", string(kind)), slog.String("detail", detail))
	}
}

// alarm tells the log, the claim and the volume's writers.
func (m *step) alarm(reason cluster.EventReason, message string) {
	m.log(slog.LevelWarn, "alarm", slog.String("reason", string(reason)), slog.String("detail", message))
	m.emit(Announce{Reason: reason, Message: message, Volume: m.entry().Subject, Pods: m.entry().Writers()})
}
