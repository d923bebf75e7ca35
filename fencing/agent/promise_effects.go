package agent

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/csi-fence/csi-fence/fencing/internal/cluster"
	"github.com/csi-fence/csi-fence/fencing/internal/promise"
	"github.com/csi-fence/csi-fence/fencing/internal/rules"
	"github.com/csi-fence/csi-fence/fencing/internal/volume"
	"github.com/csi-fence/csi-fence/lease"
)

// runForPromise starts an effect, as runForVolume does.
func (a *Agent) runForPromise(effect promise.Effect) {
	switch e := effect.(type) {
	case promise.ReadRecord:
		a.heartbeatRequest(e.Timeout, func(ctx context.Context) (lease.Node, error) {
			return lease.Get[lease.Node](ctx, a.store, a.key.Name())
		})
	case promise.SendHeartbeat:
		a.heartbeatRequest(e.Timeout, func(ctx context.Context) (lease.Node, error) {
			if e.Redial {
				a.store.Redial()
			}
			return lease.Put(ctx, a.store, e.Next)
		})
	case promise.CancelRequest:
		a.cancelRequest()
	case promise.DoubtRecords:
		if e.All {
			a.stepVolumes(volume.RecordDoubted{})
		}
		for _, name := range e.Lost {
			a.stepVolume(name, volume.RecordDoubted{Lost: true})
		}
	case promise.WriteJournal:
		a.tasks.Go(func() {
			err := a.journal.WritePromise(e.Op, *e.Value)
			a.warn("cannot journal the promise or the mode", err)
			a.tellPromise(promise.JournalWritten{Write: e, Err: err})
		})
	case promise.WriteWitnessJournal:
		a.tasks.Go(func() {
			err := a.journal.WriteWitness(e.Op, *e.Value)
			a.warn("cannot journal this node's state as a witness", err)
			a.tellPromise(promise.WitnessJournalWritten{Write: e, Err: err})
		})
	case promise.TrustPeers:
		if a.peers != nil {
			a.peers.Trust(e.Keys)
		}
	case promise.SendToPeer:
		if a.peers != nil {
			go func() { a.warn("cannot reach a witness or a ward", a.peers.Send(e.To, e.Message)) }()
		}
	case promise.UseWatchdog:
		go func() {
			err := a.useWatchdog(e)
			a.warn("cannot "+string(e.Op)+" the watchdog", err)
			a.tellPromise(promise.WatchdogAnswered{Op: e.Op, Err: err})
		}()
	case promise.CheckShutdown:
		go func() { a.tellPromise(a.checkShutdown(e)) }()
	case promise.Exit:
		close(a.exited)
	case promise.Log:
		a.logLater(e.Level, e.Message, e.Attrs)
	}
}

func (a *Agent) heartbeatRequest(timeout time.Duration, send func(context.Context) (lease.Node, error)) {
	ctx, cancel := context.WithTimeout(a.life, timeout)
	a.cancelRequest = cancel
	go func() {
		defer cancel()
		record, err := send(ctx)
		if err != nil && errors.Is(ctx.Err(), context.DeadlineExceeded) {
			a.store.Redial() // A client can take most of a minute to notice a dead connection by itself.
		}
		if !errors.Is(err, lease.ErrConflict) && !errors.Is(ctx.Err(), context.Canceled) {
			a.warn("heartbeat failed", err)
		}
		a.tellPromise(promise.StoreAnswered{Record: record, Err: err, TokenRejected: cluster.TokenRejected(err)})
	}()
}

func (a *Agent) useWatchdog(e promise.UseWatchdog) (err error) {
	switch e.Op {
	case promise.Arm:
		a.watchdog, err = a.machine.OpenWatchdog(a.key.Journal, e.Timeout)
	case promise.Feed:
		err = a.watchdog.Feed()
	case promise.Disarm:
		err = a.watchdog.Disarm()
	}
	return err
}

func (a *Agent) checkShutdown(e promise.CheckShutdown) (checked promise.ShutdownChecked) {
	checked.WritersRunning = slices.ContainsFunc(e.Writers, func(pod lease.PodUID) bool {
		state, err := a.machine.Pod(pod)
		return err == nil && state == rules.PodRunning
	})
	if checked.KubeletStopped = a.machine.KubeletStopped(); !checked.KubeletStopped && e.AskFor > 0 {
		ctx, cancel := context.WithTimeout(a.life, e.AskFor)
		defer cancel()
		checked.Announced, _ = a.cluster.ShuttingDown(ctx) // With no answer there is still the other sign.
	}
	return checked
}
