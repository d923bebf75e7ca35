package promise

import (
	"log/slog"
	"time"

	"github.com/csi-fence/csi-fence/fencing/internal/rules"
)

const (
	exitPoll = 250 * time.Millisecond
	// sealHeadStart is how long a seal may take before withdrawing the promise is worth another try.
	sealHeadStart = time.Second
	// restartTakes is the time that kubelet needs to start a container again. It first backs off, unless that has run for backOffEnds.
	restartTakes = 3 * time.Second
	backOffEnds  = 10 * time.Minute
)

// exitStage is how far a proxy has got after SIGTERM.
//
// A rollout or a restart withdraws the promise, and stops nobody. On a node that shuts down that would strand the volumes,
// so there the proxy seals them and lets the promise run out. It does the same if it cannot withdraw before it is killed.
// But a restart in an outage, while the witnesses vouch, hands the promise and the armed watchdog over to the next proxy.
type exitStage int

const (
	running         exitStage = iota
	watchingKubelet           // for a sign that the node shuts down
	awaitingWriters           // on a node that does: a seal is a crash to a database, so it gets time for a clean stop
	withdrawing               // the last heartbeat
	keepingPromise            // no more heartbeats, until the volumes are sealed and shut down
	handedOver
	disarming
	exited
)

type exit struct {
	stage exitStage
	// told is when SIGTERM came.
	told rules.Instant
	// checking is whether a CheckShutdown is under way, and lastCheck whether no other will follow in this stage.
	checking, lastCheck       bool
	checkAt                   rules.Instant
	announced, writersRunning bool
	// podWanted and podGone are of the proxy's own pod, when the pods were last known. A broken watch must not make it forget.
	podWanted, podGone bool
	// tried is whether the last heartbeat has had an answer of any kind.
	tried, tokenRejected bool
	// sealing brings the deadline forward to now, which is always safe. leaving has the volumes shut down.
	sealing, leaving bool
}

// Stopping reports whether the proxy has got SIGTERM, and whether it will exit with its auto volumes sealed.
func (s *State) Stopping() (stopping, leaving bool) { return s.exit.stage != running, s.exit.leaving }

func (Terminated) apply(m *step) {
	if m.exit.told = m.clock.Now; m.Promising() {
		m.exit.stage = watchingKubelet
	} else {
		m.stopHeartbeats(withdrawing)
	}
}

func (m *step) stopHeartbeats(next exitStage) {
	m.exit.stage, m.heartbeat.notBefore, m.again = next, 0, true
	m.cancelHeartbeat()
}

func (m *step) ownPod() rules.Stopping {
	return rules.StoppingPod(m.config.Pod, m.node.Pods, m.node.PodsKnown || m.exit.podGone, m.exit.tokenRejected)
}

func (m *step) advanceExit() {
	x, w := &m.exit, &m.watchdog
	if m.node.PodsKnown {
		pod, exists := rules.FindPod(m.node.Pods, m.config.Pod)
		x.podWanted, x.podGone = exists && !pod.Deleted, !exists
	}
	switch x.stage {
	case running, handedOver, exited:
	case watchingKubelet, awaitingWriters:
		m.checkShutdown()
	case withdrawing:
		late := m.clock.Reached(x.told.Add(m.ownPod().SealAfter))
		if m.mayHandOver() {
			m.stopHeartbeats(handedOver)
			m.emit(Exit{})
		} else if late && m.Promising() && !x.sealing {
			m.cancelHeartbeat()
			x.sealing, m.heartbeat.notBefore, m.again = true, m.clock.Now.Add(sealHeadStart), true
		} else if late || x.tried { // With no promise, one try is enough.
			m.leave()
		}
	case keepingPromise:
		m.leave()
	case disarming:
		if !w.armed && !w.busy && (!w.inherited || w.err != nil) && m.journal.Kept() {
			x.stage = exited
			m.emit(Exit{})
		}
	}
	if promise := *m.promise(); x.sealing && m.Promising() && !promise.Overdue(m.clock.Now) {
		m.emit(Log{Level: slog.LevelWarn, Message: "the proxy has to stop and cannot withdraw its promise, so it seals its auto volumes"})
		promise.Deadline, m.again = m.clock.Now, true
		m.journal.Set(promise)
	}
}

// mayHandOver needs every sign that kubelet starts the next proxy at once. If it does not, the watchdog resets the node.
func (m *step) mayHandOver() bool {
	x, promise := &m.exit, m.promise()
	// A write that hangs would keep this process, and its lock on the journal.
	if !m.ward.vouched || x.sealing || !m.journal.Stored() || m.journal.Busy() || m.witness.journal.Busy() {
		return false
	}
	backsOff := m.config.Restarted && m.clock.Now.Sub(m.witness.started) < backOffEnds
	// A kubelet that shuts the node down stops the writers first. In an outage nothing else shows it.
	return x.podWanted && x.writersRunning && !backsOff && !x.tokenRejected &&
		promise.Terms.WatchdogTimeout > restartTakes && promise.Deadline.Sub(m.clock.Now) > 2*restartTakes
}

// leave goes on as soon as there is no promise left, or it has been kept.
func (m *step) leave() {
	if x := &m.exit; m.Promising() {
		x.leaving = m.promise().Overdue(m.clock.Now) && m.sealsConfirmed()
		// The next proxy must not find a deadline that is still to come, and take the watchdog for armed until then.
		if !x.leaving || m.anyVolume(func(v *rules.VolumeStatus) bool { return v.NeedsShutDown }) || !m.journal.Kept() {
			return
		}
		x.sealing = true
	}
	m.stopHeartbeats(disarming)
}

func (m *step) checkShutdown() {
	x := &m.exit
	if x.checking || !m.clock.Reached(x.checkAt) {
		return
	}
	var check CheckShutdown
	if elapsed := m.clock.Now.Sub(x.told); x.stage == watchingKubelet {
		check.AskFor = max(0, m.ownPod().WatchFor-elapsed)
		x.lastCheck = check.AskFor == 0
	} else {
		x.lastCheck = elapsed >= m.ownPod().WritersHave
	}
	if x.stage == watchingKubelet || !x.lastCheck {
		for _, volume := range m.node.Volumes {
			for _, mount := range volume.Entry.Gated() {
				if volume.Promised && !mount.IsStaging() {
					check.Writers = append(check.Writers, mount.Pod.UID)
				}
			}
		}
	}
	x.checking = true
	m.emit(check)
}

func (e ShutdownChecked) apply(m *step) {
	x := &m.exit
	x.checking, x.checkAt, x.writersRunning = false, m.clock.Now.Add(exitPoll), e.WritersRunning
	switch watching := x.stage == watchingKubelet; {
	case watching && (e.KubeletStopped || e.Announced):
		m.emit(Log{Level: slog.LevelInfo, Message: "the node is shutting down: its auto volumes are sealed, and move to another node after the usual failover time"})
		x.stage, x.announced, x.checkAt = awaitingWriters, e.Announced, 0
	case watching && !x.lastCheck:
		x.checkAt = min(x.checkAt, x.told.Add(m.ownPod().WatchFor))
	case !watching && e.WritersRunning:
	case !watching && (x.announced || e.KubeletStopped): // A kubelet that is back was only restarted.
		x.sealing = true
		m.stopHeartbeats(keepingPromise)
	default:
		m.stopHeartbeats(withdrawing)
	}
}
