package promise

import (
	"log/slog"
	"maps"
	"slices"

	"github.com/csi-fence/csi-fence/fencing/internal/peer"
	"github.com/csi-fence/csi-fence/fencing/internal/rules"
	"github.com/csi-fence/csi-fence/lease"
)

// asksPerPromise is how often a node asks its witnesses in the time that one vouch lasts.
const asksPerPromise = 10

// ward is the node's side of having witnesses.
type ward struct {
	// vouches has each witness's latest, by when it was asked for.
	vouches map[lease.PeerKey]rules.Instant
	askAt   rules.Instant
	// vouched is set while the deadline rests on vouches, and not on a heartbeat.
	vouched bool
	// mayNameNext is set once a restarted proxy would know of the change of witnesses.
	mayNameNext bool
}

// Witnessed returns how many witnesses the promise has, and whether the node goes on by their word.
func (s *State) Witnessed(now rules.Instant) (witnesses int, vouched bool) {
	if w := s.promise().Witnesses; w != nil {
		return len(w.Named), s.ward.vouched && !s.promise().Overdue(now)
	}
	return 0, false
}

// wantedWitnesses are the controller's choice. An older controller drops that from the record, which changes nothing.
func (s *State) wantedWitnesses() []lease.Peer {
	switch chosen, w := s.heartbeat.stored.Peers, s.promise().Witnesses; {
	case s.config.Endpoint.Key == "":
		return nil
	case chosen != nil:
		return chosen.Witnesses
	case w != nil:
		return w.Named
	default:
		return nil
	}
}

// withWitnesses names them in a heartbeat. While the deadline can be moved by one set, another is named only after the journal has it.
func (s *State) withWitnesses(heartbeat lease.Node) lease.Node {
	named := s.wantedWitnesses()
	if w := s.promise().Witnesses; w != nil && w.Changing && s.ward.mayNameNext {
		named = w.Next
	} else if w != nil {
		named = w.Named
	}
	if heartbeat.Promise == nil || len(named) == 0 {
		return heartbeat
	}
	return heartbeat.WithWitnesses(named)
}

func (m *step) changeWitnesses() {
	switch promise := *m.promise(); {
	case promise.Witnesses == nil:
	case !promise.Witnesses.Changing && !slices.Equal(m.wantedWitnesses(), promise.Witnesses.Named):
		changing := *promise.Witnesses
		changing.Changing, changing.Next = true, m.wantedWitnesses()
		promise.Witnesses, m.ward.mayNameNext = &changing, false
		m.journal.Set(promise)
	case promise.Witnesses.Changing && !m.ward.mayNameNext && m.journal.Stored():
		m.ward.mayNameNext, m.heartbeat.news, m.again = true, true, true
	}
}

// askWitnesses begins when a heartbeat is late, so there is no traffic while the store is healthy.
func (m *step) askWitnesses() {
	promise := m.promise()
	if promise.Witnesses == nil || promise.Overdue(m.clock.Now) {
		return
	}
	pause := promise.Terms.SelfFenceAfter / asksPerPromise
	if late := m.heartbeat.acknowledged.Add(promise.Terms.SelfFenceAfter/HeartbeatsPerPromise + pause); !m.clock.Reached(max(late, m.ward.askAt)) {
		return
	}
	m.ward.askAt, m.again = m.clock.Now.Add(pause), true
	for _, w := range promise.Witnesses.All() {
		m.emit(SendToPeer{w.Endpoint, peer.Message{Kind: peer.Ask, Beat: promise.Witnesses.Beat, Run: m.config.Run, Sent: m.clock.Now}})
	}
}

// takeVouch never revives a promise that is overdue. Its volumes are sealed, and only the store can tell whether they have moved.
func (m *step) takeVouch(from lease.PeerKey, vouch peer.Message) {
	promise, w := *m.promise(), &m.ward
	if promise.Witnesses == nil || promise.Overdue(m.clock.Now) || vouch.Run != m.config.Run || vouch.Sent > m.clock.Now {
		return
	}
	w.vouches = withEntry(w.vouches, from, max(w.vouches[from], vouch.Sent))
	until := promise.Witnesses.Vouched(w.vouches)
	if deadline := until.Add(promise.Terms.SelfFenceAfter); until != 0 && deadline > promise.Deadline {
		promise.Deadline = deadline
		if m.journal.Set(promise); !w.vouched {
			m.emit(Log{Level: slog.LevelWarn, Message: "this node's witnesses cannot reach the store either, so its auto volumes keep running"})
		}
		w.vouched = true
	}
}

// withEntry leaves the map of an earlier State unchanged.
func withEntry[K ~string, V ~int64](last map[K]V, key K, value V) map[K]V {
	next := map[K]V{}
	maps.Copy(next, last)
	next[key] = value
	return next
}
