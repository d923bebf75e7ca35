package volume

import (
	"log/slog"
	"slices"

	"github.com/csi-fence/csi-fence/fencing/internal/rules"
	"github.com/csi-fence/csi-fence/lease"
)

// reconcilesPerVolume spaces out a node's unprompted reads of policies, so that their rate does not grow with its volumes.
const reconcilesPerVolume = 3

// editState follows the annotations of a held volume. Reading them holds up no grant, release or seal.
type editState struct {
	// wanted has no scope until they have been read again.
	wanted  lease.Policy
	reading bool
	readAt  rules.Instant
	// suspected is set when a pod was refused that a wider scope would admit.
	suspected bool
	// fruitless counts the reads in a row that found no edit, as they do for a hint that no controller takes back.
	fruitless int
}

// startRereading reads soon if the controller or a refusal suggests an edit, and otherwise seldom.
func (m *step) startRereading() {
	x, e, now := &m.edit, m.entry(), m.clock.Now
	if !e.Holds() || e.PV == "" || x.readAt == 0 {
		*x = editState{readAt: now}
		return
	}
	prompted := x.suspected || slices.Contains(m.node.Edited, m.name)
	if !prompted && !x.reading {
		x.fruitless = 0
	}
	seldom := max(reconcilesPerPolicy, reconcilesPerVolume*len(m.node.Volumes))
	if !x.reading && (prompted && m.clock.Reached(x.readAt.Add(m.node.ReconcileInterval/5<<min(x.fruitless, 5))) || int(now.Sub(x.readAt)/m.node.ReconcileInterval) >= seldom) {
		x.reading, x.suspected = true, false
		m.emit(RereadPolicy{Subject: e.Subject, Held: e.Policy})
	}
}

// apply keeps the policy if it cannot be read, a mistyped annotation included. status reports that one.
func (event PolicyReread) apply(m *step) {
	x := &m.edit
	if !x.reading {
		return // It is from an earlier hold.
	}
	x.reading, x.readAt, x.wanted = false, m.clock.Now, lease.Policy{}
	if event.Err == nil && event.Held == m.entry().Policy {
		x.wanted = event.Wanted
	}
	if x.fruitless++; event.Err == nil && event.Wanted != event.Held {
		x.fruitless = 0
	}
}

// hasFreshWish reports whether the annotations were read just now. An older wish may have been taken back, with no hint of that.
func (m *step) hasFreshWish() bool {
	return m.edit.wanted.Scope != "" && m.clock.Now.Sub(m.edit.readAt) < m.node.ReconcileInterval
}

func (m *step) adoptPolicy(policy lease.Policy) {
	e := *m.entry()
	e.Policy = policy
	if _, err := m.commit(e); err != nil {
		m.log(slog.LevelWarn, "cannot journal an edit of the policy, so it waits", slog.Any("error", err))
		m.edit.wanted, m.again = lease.Policy{}, true
	}
}
