package agent

import (
	"context"
	"maps"
	"slices"
	"time"

	"github.com/csi-fence/csi-fence/fencing/internal/host"
	"github.com/csi-fence/csi-fence/fencing/internal/promise"
	"github.com/csi-fence/csi-fence/fencing/internal/rules"
	"github.com/csi-fence/csi-fence/fencing/internal/volume"
	"github.com/csi-fence/csi-fence/lease"
)

const mailboxSize = 64

// machines are the node's state machines. One goroutine steps them all, and does nothing that can wait.
// So no volume needs a lock, and the watchdog is never fed on an outdated view of a volume.
type machines struct {
	promise      promise.State
	promiseTimer *time.Timer
	volumes      map[lease.Name]*volumeMachine
	statuses     map[lease.Name]*rules.VolumeStatus
	// statusChanged is whether the promise has yet to hear of a change in statuses, and told what all volumes have heard of the node.
	statusChanged bool
	told          nodeFacts
	// base has what the volumes know of the node and the promise does not.
	base volume.Node

	calls         map[volume.CallID]*call
	cancelRequest context.CancelFunc
	// watchdog is used outside the mailbox, by one effect at a time.
	watchdog host.Watchdog
}

type volumeMachine struct {
	state  volume.State
	status rules.VolumeStatus
	timer  *time.Timer
	// stage is the replay of kubelet's latest, if it has one. It has that call's secrets, so it stays in memory.
	stage *gatedCall
}

type nodeFacts struct {
	epoch                                                    lease.Epoch
	heard, overdue, observing, cannotSeal, stopping, leaving bool
}

func newMachines(reconcileInterval time.Duration) machines {
	return machines{
		volumes: map[lease.Name]*volumeMachine{}, statuses: map[lease.Name]*rules.VolumeStatus{}, calls: map[volume.CallID]*call{},
		base: volume.Node{ReconcileInterval: reconcileInterval},
	}
}

func (a *Agent) serveMailbox() {
	for {
		select {
		case <-a.life.Done():
			return
		case message := <-a.mailbox:
			for message(); a.statusChanged; {
				a.stepPromise(promise.VolumesChanged{})
			}
		}
	}
}

// post has the mailbox's goroutine run a message. That goroutine itself must not call it.
func (a *Agent) post(message func()) {
	select {
	case a.mailbox <- message:
	case <-a.life.Done():
	}
}

// ask posts a message and waits for it, unless the agent is closed.
func (a *Agent) ask(message func()) {
	done := make(chan struct{})
	a.post(func() { message(); close(done) })
	select {
	case <-done:
	case <-a.life.Done():
		a.tasks.Wait()
	}
}

func (a *Agent) tellPromise(event promise.Event) { a.post(func() { a.stepPromise(event) }) }

func (a *Agent) tellVolume(name lease.Name, event volume.Event) {
	a.post(func() { a.stepVolume(name, event) })
}

func (a *Agent) stepPromise(event promise.Event) {
	// An acknowledgement that comes late does not undo the deadline that it missed, so the volumes hear of that first.
	a.tellVolumesOfChanges()
	node := promise.Node{Now: a.machine.Now(), WallClock: a.wallClock(), Volumes: a.statuses}
	node.Pods, node.PodsKnown = a.cluster.Pods()
	var effects []promise.Effect
	a.promise, effects = a.promise.Step(event, node)
	if a.statusChanged = false; a.promiseStepped != nil {
		a.promiseStepped(event, node, effects, a.promise.Self(node.Now))
	}
	setTimer(a.promiseTimer, a.promise.WakeAt, node.Now)
	for _, effect := range effects {
		a.runForPromise(effect)
	}
	a.tellVolumesOfChanges()
}

func (a *Agent) tellVolumesOfChanges() {
	self := a.promise.Self(a.machine.Now())
	facts := nodeFacts{epoch: self.Epoch, heard: self.Heard, overdue: self.Overdue, observing: self.Observing, cannotSeal: self.CannotSeal}
	if facts.stopping, facts.leaving = a.promise.Stopping(); facts != a.told {
		a.told = facts
		a.stepVolumes(volume.NodeChanged{})
	}
}

func (a *Agent) stepVolumes(event volume.Event) {
	for _, name := range a.volumeNames() {
		a.stepVolume(name, event)
	}
}

func (a *Agent) volumeNames() []lease.Name { return slices.Sorted(maps.Keys(a.volumes)) }

func (a *Agent) volumeNode() volume.Node {
	node := a.base
	node.Volumes = a.statuses
	node.Instant = a.machine.Now()
	node.Self = a.promise.Self(node.Instant)
	node.Now = a.wallClock()
	node.Pods, node.PodsKnown = a.cluster.Pods()
	node.Stopping, node.Leaving = a.promise.Stopping()
	return node
}

func (a *Agent) stepVolume(name lease.Name, event volume.Event) {
	v, node := a.volumes[name], a.volumeNode()
	if v == nil {
		v = &volumeMachine{state: volume.New(name), timer: time.AfterFunc(time.Hour, func() { a.tellVolume(name, volume.Tick{}) })}
		a.volumes[name], a.statuses[name] = v, &v.status
	}
	last := v.status
	var effects []volume.Effect
	v.state, effects = v.state.Step(event, node)
	if v.status = v.state.Status(node); a.volumeStepped != nil {
		a.volumeStepped(name, event, node, effects, v.status)
	}
	if v.state.Idle() {
		v.status, v.state.WakeAt = rules.VolumeStatus{}, 0
		delete(a.volumes, name)
		delete(a.statuses, name)
	}
	a.statusChanged = a.statusChanged || v.status.VolumeFlags != last.VolumeFlags || !slices.Equal(v.status.Notes, last.Notes)
	setTimer(v.timer, v.state.WakeAt, node.Instant)
	for _, effect := range effects {
		a.runForVolume(name, effect)
	}
}

func setTimer(timer *time.Timer, at, now rules.Instant) {
	if at == 0 {
		timer.Stop()
	} else {
		timer.Reset(at.Sub(now))
	}
}
