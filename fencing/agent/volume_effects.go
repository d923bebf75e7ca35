package agent

import (
	"cmp"
	"context"
	"errors"
	"sync"
	"time"

	"github.com/csi-fence/csi-fence/fencing/internal/cluster"
	"github.com/csi-fence/csi-fence/fencing/internal/host"
	"github.com/csi-fence/csi-fence/fencing/internal/rules"
	"github.com/csi-fence/csi-fence/fencing/internal/volume"
	"github.com/csi-fence/csi-fence/lease"
)

// runForVolume starts an effect. All that can wait runs outside the mailbox, and comes back as an event.
func (a *Agent) runForVolume(name lease.Name, effect volume.Effect) {
	outside := func(work func() volume.Event) { go func() { a.tellVolume(name, work()) }() }
	switch e := effect.(type) {
	case volume.Forward:
		if e.Reclaim == nil {
			a.calls[e.Call].orders <- e
		} else {
			go a.reclaim(name, e)
		}
	case volume.Reply:
		if v := a.volumes[name]; e.StageFirst && v != nil {
			a.calls[e.Call].stage = v.stage
		}
		a.calls[e.Call].orders <- e
		delete(a.calls, e.Call)
	case volume.Inspect:
		outside(func() volume.Event { return a.inspect(e.Paths) })
	case volume.ListPods:
		outside(func() volume.Event {
			pods, err := a.listPods(a.life, e.Timeout)
			return volume.PodsListed{Call: e.Call, Pods: pods, Err: err}
		})
	case volume.ReadPolicy:
		outside(a.request(e.Call, func(ctx context.Context) volume.Event { return a.readPolicy(ctx, e) }))
	case volume.RereadPolicy:
		outside(a.request(inBackground, func(ctx context.Context) volume.Event {
			wanted, err := a.cluster.Reread(ctx, e.Subject, e.Held)
			return volume.PolicyReread{Held: e.Held, Wanted: wanted, Err: err}
		}))
	case volume.ReadRecord:
		outside(a.request(e.Call, func(ctx context.Context) volume.Event {
			record, err := lease.Get[lease.Volume](ctx, a.store, name)
			return volume.StoreAnswered{Record: record, Err: err}
		}))
	case volume.WriteRecord:
		outside(a.request(e.Call, func(ctx context.Context) volume.Event {
			record, err := lease.Put(ctx, a.store, e.Next)
			return volume.StoreAnswered{Record: record, Err: err}
		}))
	case volume.WatchHolder:
		go a.watchHolder(a.contextOf(e.Call), name, e)
	case volume.WriteJournal:
		a.tasks.Go(func() {
			err := a.journal.WriteEntry(e.Op, *e.Value)
			a.warn("the journal lags; retrying", err)
			a.tellVolume(name, volume.JournalWritten{Write: e, Err: err})
		})
	case volume.DoSealStep:
		outside(func() volume.Event { return a.doSealStep(e.Step, e.Target) })
	case volume.Examine:
		outside(func() volume.Event { return volume.Examined{Why: a.machine.WhyUnsealable(host.Volume(e))} })
	case volume.FindOpeners:
		outside(func() volume.Event {
			_, err := a.machine.Open(rules.Backing(e))
			return volume.OpenersFound{Openers: a.machine.Openers(rules.Backing(e)), Err: err}
		})
	case volume.SaveWaiters:
		a.waitersChanged()
	case volume.Announce:
		a.cluster.Announce(cluster.Event(e))
	case volume.Log:
		a.logLater(e.Level, e.Message, e.Attrs)
	case volume.Count:
		a.metrics.count(e)
	}
}

func (a *Agent) contextOf(id volume.CallID) context.Context {
	if c := a.calls[id]; c != nil {
		return c.ctx
	}
	return a.life
}

// inBackground is for a request that belongs to no call, and still waits for its turn.
const inBackground volume.CallID = -1

// request gives a request to the store its context. One for a mount waits for its turn, and its time counts from then.
func (a *Agent) request(id volume.CallID, send func(context.Context) volume.Event) func() volume.Event {
	ctx := a.contextOf(id)
	return func() volume.Event {
		if id != 0 {
			select {
			case a.turns <- struct{}{}:
				defer func() { <-a.turns }()
			case <-ctx.Done():
			}
		}
		ctx, cancel := context.WithTimeout(ctx, storeTimeout)
		defer cancel()
		return send(ctx)
	}
}

func (a *Agent) listPods(ctx context.Context, timeout time.Duration) ([]rules.Pod, error) {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	return a.cluster.CurrentPods(ctx)
}

func (a *Agent) readPolicy(ctx context.Context, e volume.ReadPolicy) (read volume.PolicyRead) {
	if e.ListPods {
		read.Pods, _ = a.listPods(ctx, time.Second)
	}
	read.Subject, read.Policy, read.Err = a.cluster.Describe(ctx, e.Key, e.PV, e.Shared)
	if read.Err == nil && e.Call != 0 {
		read.Earlier = a.cluster.EarlierClaims(ctx, read.Subject)
	}
	return read
}

func (a *Agent) watchHolder(ctx context.Context, name lease.Name, e volume.WatchHolder) {
	ctx, cancel := context.WithCancel(ctx)
	changed := sync.OnceFunc(func() {
		a.tellVolume(name, volume.HolderChanged{Call: e.Call})
		cancel()
	})
	_ = a.store.Watch(ctx, lease.Filter{Name: name}, func(change lease.Change) {
		if len(change.Records) == 0 || change.Records[0].Revision != e.Revision {
			changed()
		}
	})
	// If the watch broke, reading the record again tells why.
	if pauseUntil(ctx, time.Second, nil) {
		changed()
	}
}

func (a *Agent) reclaim(name lease.Name, e volume.Forward) {
	ctx, cancel := context.WithTimeout(a.life, kubeletTimeout)
	defer cancel()
	_ = a.callDriver(ctx, name, e, func(ctx context.Context) error {
		err := a.driver.Undo(ctx, e.VolumeID, *e.Reclaim)
		if err == nil && e.Yield {
			a.warn("cannot remove a staging directory", a.machine.RemoveStaging(e.Reclaim.Path))
		}
		return err
	})
}

func (a *Agent) doSealStep(step volume.SealStep, target host.Volume) (done volume.SealStepDone) {
	switch step {
	case volume.KillReaders, volume.KillPods:
		done.Err = a.machine.KillPods(target)
	case volume.CheckReadOnly:
		done.Writable = a.machine.Unsealed(target)
	case volume.Flush:
		done.Err = a.machine.Quiesce(target)
	case volume.ShutDown:
		done.Err = a.machine.ShutDown(target)
	case volume.Lift:
		done.Err = a.machine.Unseal(target)
	}
	return done
}

func (a *Agent) inspect(queries []volume.PathQuery) volume.Inspected {
	paths := make([]volume.PathStatus, len(queries))
	for i, query := range queries {
		status, mount := &paths[i], query.Mount
		status.Path, status.Forgotten = mount.Path, query.Unattended && a.machine.Forgotten(mount.Path)
		status.Present, status.Err = a.machine.Mounted(mount.Path)
		if status.Identified = query.Identify && status.Present; status.Identified {
			backing, err := a.machine.Backing(mount.Path)
			if a.warn("cannot tell what is behind a mount", err); err == nil {
				status.Backing = &backing
			}
		}
		if status.Err == nil && mount.State != "" && (query.Users || !status.Present || status.Forgotten) {
			status.UsersErr = a.inspectUsers(query, status)
		}
		a.warn("cannot tell whether a mount is gone", cmp.Or(status.Err, status.UsersErr))
	}
	return volume.Inspected{Paths: paths}
}

func (a *Agent) inspectUsers(query volume.PathQuery, status *volume.PathStatus) error {
	mount := query.Mount
	if !mount.IsStaging() {
		var podErr, pinnedErr error
		status.Pod, podErr = a.machine.Pod(mount.Pod.UID)
		status.Pinned, pinnedErr = a.machine.Pinned(mount.Path)
		if err := errors.Join(podErr, pinnedErr); err != nil || status.Pod == rules.PodRunning {
			return err
		}
	}
	if !status.Present && mount.Backing != (rules.Backing{}) {
		open, err := a.machine.Open(mount.Backing)
		status.Open = open || err != nil
	}
	status.KubeletStopped = !status.Present && query.Kubelet && a.machine.KubeletStopped()
	return nil
}
