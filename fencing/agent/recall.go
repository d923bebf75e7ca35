package agent

import (
	"context"
	"errors"
	"time"

	"github.com/csi-fence/csi-fence/fencing/internal/promise"
	"github.com/csi-fence/csi-fence/fencing/internal/rules"
	"github.com/csi-fence/csi-fence/fencing/internal/volume"
	"github.com/csi-fence/csi-fence/lease"
)

// recalled is what New reads of the journal. It is what can keep the proxy from starting.
type recalled struct {
	promise rules.File[rules.PromiseState]
	volumes []lease.Name
	// witness is nil without a witness port.
	witness *recalledWitness
}

func (a *Agent) readJournal() (r recalled, err error) {
	if a.base.Boot, err = a.machine.Boot(); err != nil {
		return r, err
	}
	state, spilled, err := a.journal.Promise()
	if errors.Is(err, lease.ErrNewerFormat) {
		return r, err
	} else if err != nil {
		a.log.Error("the promise's file is damaged, so its deadline counts as passed", "error", err)
		state = rules.PromiseState{Terms: &a.config.Promise}
	}
	r.promise = rules.NewFile(state.OnBoot(a.base.Boot).InPod(a.config.Pod), spilled)
	if a.config.WitnessAddress.IsValid() {
		if r.witness, err = a.readWitnessJournal(); err != nil {
			return r, err
		}
	}
	r.volumes, err = a.journal.Volumes()
	return r, err
}

func (a *Agent) promiseConfig() promise.Config {
	c := a.config
	return promise.Config{Key: a.key, Pod: c.Pod, Version: c.Version, Virtual: a.virtual, Mode: c.Mode, Defaults: c.Defaults, Terms: c.Promise, HeartbeatInterval: c.HeartbeatInterval}
}

// startMachines gives the promise its first step only when every volume is known, or it could feed the watchdog too soon.
func (a *Agent) startMachines(config promise.Config) (waitersAreNewer bool) {
	state := promise.New(config, a.recalled.promise, a.machine.WatchdogArmedBy(a.key.Journal))
	if witness := a.recalled.witness; witness != nil {
		state = state.AsWitness(witness.file, a.machine.Now())
	}
	entries := make([]*volume.Loaded, len(a.recalled.volumes))
	for i, name := range a.recalled.volumes {
		entries[i] = a.load(name)
	}
	waiters, err := a.journal.Waiters()
	a.warn("waiting pods are not listed until kubelet asks for them again", err)
	machine := a.scanMachine()
	a.ask(func() {
		a.promise, a.promiseTimer = state, time.AfterFunc(time.Hour, func() { a.tellPromise(promise.Tick{}) })
		for i, name := range a.recalled.volumes {
			a.stepVolume(name, *entries[i])
		}
		for _, w := range waiters {
			a.stepVolume(w.Volume, volume.WaiterLoaded(w))
		}
		a.stepPromise(machine)
	})
	return errors.Is(err, lease.ErrNewerFormat)
}

func (a *Agent) load(name lease.Name) *volume.Loaded {
	entry, spilled, err := a.journal.Load(name)
	return &volume.Loaded{Entry: entry, Spilled: spilled, Err: err}
}

func (a *Agent) waitersChanged() {
	select {
	case a.saveWaiters <- struct{}{}:
	default:
	}
}

// keepSavingWaiters works in the background, so that a slow disk delays no refusal.
func (a *Agent) keepSavingWaiters(ctx context.Context) {
	for ctx.Err() == nil || len(a.saveWaiters) > 0 {
		select {
		case <-ctx.Done():
			continue
		case <-a.saveWaiters:
		}
		var waiters []rules.Waiter
		a.ask(func() {
			for _, name := range a.volumeNames() {
				waiters = append(waiters, a.volumes[name].state.Waiters()...)
			}
		})
		if a.life.Err() != nil {
			return
		}
		err := a.journal.SaveWaiters(waiters)
		if a.warn("cannot journal the waiting pods", err); err != nil && pauseUntil(ctx, a.config.ReconcileInterval, nil) {
			a.waitersChanged()
		}
	}
}
