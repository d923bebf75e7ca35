// Package promise is the state machine of one node: its heartbeat, its promise and its watchdog.
// It is pure, as package volume is, and the scripts in testdata show whole runs.
//
// The promise is: "SelfFenceAfter after I sent my last acknowledged heartbeat, I seal my auto volumes.
// From then on I feed the watchdog only if every such seal is confirmed."
//
// # States
//
//	no promise ──deadline saved, watchdog armed──▶ promising ──deadline passes──▶ overdue ──seals confirmed──▶ kept
//	     ▲                                           │   ▲                           │                           │
//	     └────────withdrawal acknowledged────────────┘   └───heartbeat acknowledged──┴───────────────────────────┘
//
// The watchdog is fed while the node is promising, and when the promise is kept. While it is overdue, it is not.
// The volumes learn from State.Self that it is overdue, and seal themselves. exit.go has the ways of stopping.
//
// # Witnesses
//
// With a witness port, the promise names other proxies. While its heartbeats fail, the node asks them, and a majority of vouches
// moves its deadline (ward.go). It does the same for its own wards, and tells the controller when it has stopped (witness.go).
//
// # Invariants
//
// The tests check these after every step, in the scripts and in the simulation.
//
//  1. A heartbeat with a promise is sent only when the journal has a deadline and the watchdog is armed.
//  2. Only an acknowledgement or a vouch moves the deadline later, counted from the sending of the heartbeat or the request.
//     Only an acknowledgement withdraws a promise that was sent.
//  3. Past the deadline, the watchdog is opened or fed only if every volume that the promise covers is confirmed sealed.
//  4. The watchdog is disarmed only if there is no promise, or if those volumes are also shut down.
//  5. A consent is sent only when the disk has it, and the node never vouches for that heartbeat or an earlier one again.
//
// Only the first heartbeat of a promise waits for the disk. The watchdog and the deadline never do.
package promise

import (
	"cmp"
	"log/slog"
	"time"

	"github.com/csi-fence/csi-fence/fencing/internal/rules"
	"github.com/csi-fence/csi-fence/lease"
)

// Config is what does not change while the proxy runs.
type Config struct {
	Key     lease.NodeKey
	Pod     lease.PodUID
	Version string
	Virtual bool
	// Mode applies unless the cluster's record overrides it.
	Mode              lease.Mode
	Defaults          lease.Policy
	Terms             lease.Promise
	HeartbeatInterval time.Duration
	// Endpoint is zero without a witness port. Run tells this run's requests from an earlier one's.
	Endpoint lease.Endpoint
	Run      uint64
	// Restarted means that an earlier proxy ran in the same pod.
	Restarted bool
}

// Node is what the node knows at the moment of a step. Nothing in it is changed or kept.
type Node struct {
	Now       rules.Instant
	WallClock time.Time
	Pods      []rules.Pod
	PodsKnown bool
	Volumes   map[lease.Name]*rules.VolumeStatus
}

// State is one node. The zero value is not valid: use New.
type State struct {
	config  *Config
	journal rules.File[rules.PromiseState]
	// settings is the cluster's record, and modeRetryAt when to try again to journal its mode.
	settings     *lease.Cluster
	settingsRead bool
	modeRetryAt  rules.Instant
	machine      Scanned

	heartbeat heartbeat
	watchdog  watchdog
	ward      ward
	witness   witness
	exit      exit
	// WakeAt is when the node needs a Tick, or zero.
	WakeAt rules.Instant
}

// New takes over what an earlier run has promised. armed is whether that run has left the watchdog armed.
func New(config Config, journal rules.File[rules.PromiseState], armed bool) State {
	return State{config: &config, journal: journal, settings: &lease.Cluster{Mode: journal.Value.Mode}, watchdog: watchdog{inherited: armed}}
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
	m := step{State: s, node: node, clock: rules.Clock{Now: node.Now}}
	event.apply(&m)

	for m.again = true; m.again; {
		m.again, m.clock.WakeAt = false, 0
		m.advanceExit()
		m.changeWitnesses()
		m.consent()
		m.advanceHeartbeat()
		m.askWitnesses()
		m.rememberMode()
		m.advanceWatchdog()
	}
	if m.Promising() {
		m.clock.Reached(m.promise().Deadline)
	}
	// The watchdog is disarmed first: after a crash, a proxy whose journal shows no promise would not feed it.
	if m.Promising() || !m.watchdog.armed && !m.watchdog.busy {
		for _, write := range m.journal.Writes(&m.clock, m.exit.sealing) {
			m.emit(WriteJournal(write))
		}
	}
	m.finishAsWitness()
	m.WakeAt = m.clock.WakeAt
	return m.State, m.effects
}

// promise must not be changed through the pointer.
func (s *State) promise() *rules.PromiseState { return s.journal.Value }

// Promising reports whether the store may have a promise of this node's.
func (s *State) Promising() bool { return s.promise().Terms != nil }

// Self returns what the volumes decide by, less the pods and the wall clock.
func (s *State) Self(now rules.Instant) rules.Self {
	return rules.Self{
		NodeKey: s.config.Key, Epoch: s.promise().Epoch, Heard: s.heartbeat.heard, Overdue: s.promise().Overdue(now),
		Observing: s.mode() == lease.ModeObserve, CannotSeal: !s.machine.CanSeal,
	}
}

func (s *State) override() lease.Mode { return s.settings.ModeFor(s.config.Key.Driver) }

func (s *State) mode() lease.Mode { return cmp.Or(s.override(), s.config.Mode) }

// reportedMode is enforce only if the node would also enforce after a reboot with the store away.
func (s *State) reportedMode() lease.Mode {
	if cmp.Or(s.promise().Mode, s.config.Mode) == lease.ModeObserve {
		return lease.ModeObserve
	}
	return s.mode()
}

// rememberMode journals the cluster's override. A switch to observe is journaled once it has ended the promise.
func (m *step) rememberMode() {
	next := *m.promise()
	next.Mode = m.override()
	switch {
	case next.Mode == m.promise().Mode:
	case m.Promising():
		if m.reportedMode() == lease.ModeEnforce {
			m.journal.Set(next)
		}
	case m.clock.Reached(m.modeRetryAt):
		if done, err := m.journal.Commit(next); done {
			m.heartbeat.news, m.again = true, true
		} else if err != nil {
			m.modeRetryAt, m.again = m.clock.Now.Add(4*retryPause), true
		}
	}
}

func (e SettingsRead) apply(m *step) {
	before := m.mode()
	if e.Damaged {
		e.Settings.Mode = before
	}
	if m.settings, m.settingsRead, m.heartbeat.news = &e.Settings, true, true; m.mode() != before {
		m.emit(Log{slog.LevelInfo, "mode changed", []slog.Attr{slog.String("mode", string(m.mode()))}})
	}
	m.noteRequests()
}

func (e Scanned) apply(m *step) { m.machine, m.heartbeat.news = e, true }

func (VolumesChanged) apply(m *step) { m.heartbeat.news = true }

func (e JournalWritten) apply(m *step) {
	m.journal.Written(rules.FileWrite[rules.PromiseState](e.Write), e.Err, m.clock.Now)
}

func (Tick) apply(*step) {}

func (m *step) emit(effect Effect) { m.effects = append(m.effects, effect) }

func (m *step) anyVolume(matches func(*rules.VolumeStatus) bool) bool {
	for _, volume := range m.node.Volumes {
		if matches(volume) {
			return true
		}
	}
	return false
}
