// Package volume is the state machine of one volume on one node. It is pure: no clock, no I/O, no goroutine.
// Step takes an event and returns effects. The agent carries them out, and brings each outcome back as an event.
// The scripts in testdata show whole runs.
//
// # States
//
//	free ──grant──▶ held ──last mount gone──▶ releasing ──record written──▶ free
//	                 │ ▲
//	     deadline or │ │ record written again,
//	         request ▼ │ in the current epoch
//	               sealed ──taken, released or unmounted──▶ sealed for good ──last mount gone──▶ free
//
// A token is granted in grant (mount.go): after rules.Admit has said Take, the store has taken the record, and the disk has the mount.
// A mount that was made without the proxy gets its token from settle, if no other node has the volume.
//
// A token is released in settle (settle.go), when rules.Settle says so. A pod's ends when its mount is forgotten, and the node's hold
// when all are. A mount is forgotten only when it is gone from the mount table, its pod has no processes, and the kernel has
// closed the volume (rules.Entry.Inspected). The last one also waits for a seal's flush.
// A sealed volume is released once its seal is complete, unless it can still resume.
//
// The policy of a held volume changes in settle too, as rules.Edit says (edit.go). Where several pods could have the volume,
// turn.go holds back those that are not next. It admits nothing.
//
// A volume is sealed in Step when the node's promise is overdue, and in settle when the record shows a request or has moved on.
// seal.go then takes the seal's steps. A seal becomes final before the last unmount (unmount.go), before the proxy exits (Step),
// and when the filesystem is found writable again or shut down (seal.go).
//
// # Invariants
//
// The tests check these after every step, in the scripts and in the simulation.
//
//  1. Unless the node only observes, a mount that needs the hold reaches the driver only while the volume is not sealed,
//     and a new one only when the record names this node and the journal has the mount.
//  2. A release is written only when no mount needs the hold, or the seal is complete.
//  3. An unmount reaches the driver only when it is in the journal, and the last one of a sealed volume only when that is shut down.
//  4. When the promise is overdue, a volume that it covers is sealed in the same step. That waits for no disk, store or driver.
//  5. Only a sealed volume has pods killed, is flushed or is shut down, and a lost one is never flushed.
//     No seal is lifted while the promise is overdue.
//  6. A seal for good ends only with the last mount.
//  7. The record has one write under way at most, and a path has one call at the driver at most.
//  8. A record says auto or scope pod only if the journal does. The journal keeps auto until the record has given it up.
package volume

import (
	"errors"
	"io/fs"
	"log/slog"
	"maps"
	"slices"
	"time"

	"github.com/csi-fence/csi-fence/fencing/internal/rules"
	"github.com/csi-fence/csi-fence/lease"
)

// Node is what the volume's node knows at the moment of a step.
type Node struct {
	rules.Self
	Instant rules.Instant
	// PodsKnown is whether Self.Pods is being followed.
	PodsKnown bool
	Boot      string
	// Scanned is whether the last scan could read all of kubelet's directory.
	Scanned bool
	// Stopping is set from SIGTERM on. Leaving means that the proxy will exit with its auto volumes sealed.
	Stopping, Leaving bool
	ReconcileInterval time.Duration
	// Volumes are all of the node's. Next and Edited are from the cluster's record. None of the three is changed or kept.
	Volumes map[lease.Name]*rules.VolumeStatus
	Next    map[lease.Name]string
	Edited  []lease.Name
}

// State is one volume. The zero value is not valid: use New.
type State struct {
	name lease.Name
	// journal has the entry: the token, the mounts and the seal. All else is forgotten at a restart.
	journal rules.File[rules.Entry]
	// hasFile is whether the journal has a file for the volume, and removing whether that is being removed.
	hasFile, removing bool
	// damage is why that file cannot be read. Until it can, the volume is neither granted nor released.
	damage      error
	damageSince time.Time

	calls   []call
	waiters []waiter
	store   storeState
	seal    sealState
	mounts  inspections
	reclaim reclaimState
	examine examination
	edit    editState
	turn    turnState
	// WakeAt is when the volume needs a Tick, or zero.
	WakeAt rules.Instant
}

// New returns a volume that the journal does not know. Loaded tells it otherwise.
func New(name lease.Name) State {
	return State{name: name, journal: rules.NewFile(rules.Entry{}, false)}
}

// step is a State while an event is being applied to it.
type step struct {
	State
	node    Node
	clock   rules.Clock
	effects []Effect
	// again is set by a change that may let another part of the machine go on.
	again bool
}

// Step applies an event, and then does all that the new state allows. It leaves s unchanged.
func (s State) Step(event Event, node Node) (State, []Effect) {
	m := step{State: s, node: node, clock: rules.Clock{Now: node.Instant}}
	m.calls, m.waiters, m.reclaim.failures = slices.Clone(s.calls), slices.Clone(s.waiters), maps.Clone(s.reclaim.failures)
	event.apply(&m)

	for m.again = true; m.again; {
		m.again, m.clock.WakeAt = false, 0
		// After a restart the mounts are inspected first: a reboot has ended them, and the pods that come up are not the ones to kill.
		m.seal.owed = (m.seal.owed || node.Overdue) && m.entry().Promised()
		if m.seal.owed && m.mounts.finished > 0 {
			m.seal.owed = false
			m.update(m.entry().Sealed(rules.SealPromise))
		}
		// The node may be going down, and would unmount it with no proxy in the way.
		if e := m.entry(); node.Leaving && e.Policy.Failover == lease.FailoverAuto && e.Seal != rules.Unsealed {
			m.update(e.Sealed(rules.SealShut))
		}
		m.nameMounts()
		m.checkWatch()
		m.startYield()
		m.advanceCalls()
		m.settle()
		m.advanceSeal()
	}
	m.startInspection()
	m.startExamination()
	m.startRereading()
	m.startFindingOpeners()
	m.writeJournal()
	m.WakeAt = m.clock.WakeAt
	return m.State, m.effects
}

// Idle reports whether there is nothing to remember, so that the volume can be dropped from memory.
func (s *State) Idle() bool {
	return s.entry().Empty() && !s.hasFile && s.damage == nil && len(s.calls)+len(s.waiters)+len(s.mounts.found) == 0 &&
		s.store.idle() && !s.seal.applied && s.mounts.started == s.mounts.finished && s.examine.of == nil && !s.examine.findingOpeners
}

// entry must not be changed through the pointer.
func (s *State) entry() *rules.Entry { return s.journal.Value }

// update changes the entry at once. What must not come before the journal has the change waits for kept.
func (m *step) update(next rules.Entry) {
	if last := m.entry(); m.damage == nil {
		m.journal.Set(next)
		m.entryChanged(last)
	}
}

// commit changes the entry once the disk has it. It comes before whatever a power loss must not forget.
func (m *step) commit(next rules.Entry) (done bool, err error) {
	if m.removing {
		return false, nil
	}
	m.createFile()
	last := m.entry()
	done, err = m.journal.Commit(next)
	m.entryChanged(last)
	return done, err
}

func (m *step) createFile() {
	if !m.hasFile {
		m.hasFile = true
		m.journal.Forget()
	}
}

// kept reports whether a restarted proxy would know the entry.
func (s *State) kept() bool {
	if !s.hasFile || s.removing {
		return s.entry().Empty()
	}
	return s.journal.Kept()
}

func (m *step) entryChanged(last *rules.Entry) {
	e := m.entry()
	if e == last {
		return
	}
	m.again, m.store.retryAt = true, 0
	m.noteTurnTaken(last)
	maps.DeleteFunc(m.reclaim.failures, func(path string, _ rules.UndoFailures) bool {
		_, known := e.Mount(path)
		return !known
	})
	if last.Seal != rules.Unsealed || e.Seal != rules.Unsealed {
		m.sealChanged(last)
	}
}

// writeJournal makes no file for an empty entry, so a call that is refused leaves nothing on the disk.
func (m *step) writeJournal() {
	if !m.entry().Empty() && !m.removing {
		m.createFile()
	}
	if m.hasFile && !m.removing {
		for _, write := range m.journal.Writes(&m.clock, m.seal.applied) {
			m.emit(WriteJournal(write))
		}
	}
}

func (e JournalWritten) apply(m *step) {
	if e.Write.Op != rules.Remove {
		m.journal.Written(rules.FileWrite[rules.Entry](e.Write), e.Err, m.clock.Now)
	} else if m.removing, m.hasFile = false, e.Err != nil; m.hasFile {
		m.store.retryAt = m.clock.Now.Add(m.node.ReconcileInterval)
	}
}

func (e Loaded) apply(m *step) {
	switch {
	case errors.Is(e.Err, fs.ErrNotExist):
		m.damage = nil
	case e.Err == nil:
		m.journal, m.hasFile, m.damage = rules.NewFile(e.Entry, e.Spilled), true, nil
		// The seal is applied again, or the lifting of one is finished.
		m.store.stale, m.mounts.wanted = true, true
		m.startSeal()
	case m.damage == nil:
		m.damage, m.damageSince = e.Err, m.node.Now.UTC()
		m.log(slog.LevelError, "a journal entry is damaged, and blocks its volume", slog.Any("error", e.Err))
	}
}

func (m *step) emit(effect Effect) { m.effects = append(m.effects, effect) }

func (m *step) log(level slog.Level, message string, attrs ...slog.Attr) {
	m.emit(Log{level, message, append(attrs, slog.String("volume", m.entry().Subject.String()), slog.String("record", string(m.name)))})
}

// backOff returns the time of the next attempt. The pauses double, since each is as long as all before it.
func (m *step) backOff(first, latest rules.Instant) rules.Instant {
	return latest.Add(min(max(latest.Sub(first), retryPause), 4*retryPause, m.node.ReconcileInterval))
}
