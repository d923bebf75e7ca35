package agent

import (
	"context"
	"errors"
	"time"

	"github.com/csi-fence/csi-fence/fencing"
	"github.com/csi-fence/csi-fence/fencing/internal/host"
	"github.com/csi-fence/csi-fence/fencing/internal/rules"
	"github.com/csi-fence/csi-fence/fencing/internal/volume"
	"github.com/csi-fence/csi-fence/lease"
)

// maxVolumeIDBytes is far above CSI's own limit of 128, which real drivers exceed.
const maxVolumeIDBytes = 4095

// Stage implements fencing.Gate. Staging counts as writing, so it needs the node's hold.
func (a *Agent) Stage(ctx context.Context, request fencing.Request, forward fencing.Forward) error {
	order := gatedCall{op: volume.Mount, request: request, parse: host.ParseStaging, forward: a.metrics.timed("stage", forward)}
	if replay := fencing.ReplayOf(ctx); replay != nil {
		order.again = &gatedCall{op: volume.Mount, request: request, parse: host.ParseStaging, replayed: true, forward: func(ctx context.Context) error {
			if err := a.machine.MakeStaging(request.Path); err != nil {
				return err
			}
			return a.metrics.timed("stage", replay)(ctx)
		}}
	}
	return a.gated(ctx, order)
}

// Publish implements fencing.Gate. It needs the hold and, unless it is read-only, the writer token.
func (a *Agent) Publish(ctx context.Context, request fencing.Request, forward fencing.Forward) error {
	return a.gated(ctx, gatedCall{op: volume.Mount, request: request, parse: host.ParseTarget, forward: a.metrics.timed("publish", forward)})
}

// Unpublish implements fencing.Gate. It never waits for the store: the release follows from the journal.
func (a *Agent) Unpublish(ctx context.Context, request fencing.Request, forward fencing.Forward) error {
	return a.gated(ctx, gatedCall{op: volume.Unmount, request: request, parse: host.ParseTarget, forward: a.metrics.timed("unpublish", forward)})
}

// Unstage implements fencing.Gate, as Unpublish does.
func (a *Agent) Unstage(ctx context.Context, request fencing.Request, forward fencing.Forward) error {
	return a.gated(ctx, gatedCall{op: volume.Unmount, request: request, parse: host.ParseStaging, forward: a.metrics.timed("unstage", forward)})
}

// Expand implements fencing.Gate. Growing a filesystem writes to it from outside any pod.
func (a *Agent) Expand(ctx context.Context, request fencing.Request, forward fencing.Forward) error {
	if refusal := a.awaitReady(ctx); refusal != nil {
		return refusal
	}
	refusal := a.closedRefusal()
	a.ask(func() {
		refusal = nil
		if v := a.volumes[lease.VolumeKey{Driver: a.key.Driver, ID: request.VolumeID}.Name()]; v != nil {
			refusal = v.state.RefuseExpansion(a.volumeNode())
		}
	})
	if refusal != nil {
		return a.counted(refusal)
	}
	return a.metrics.timed("expand", forward)(ctx)
}

// gatedCall is one of kubelet's calls, or the replay of a stage.
type gatedCall struct {
	op      volume.Op
	request fencing.Request
	parse   func(string) (host.Path, error)
	forward fencing.Forward
	// again is the replay of a stage that has one.
	again *gatedCall
	// replayed marks that replay, and restaged a publish that has had one.
	replayed, restaged bool
}

// call is one of kubelet's, as the mailbox knows it.
type call struct {
	ctx context.Context
	// orders brings a Forward at most, and then the Reply.
	orders chan volume.Effect
	// stage is what to replay, if the Reply asks for that.
	stage *gatedCall
}

// gated hands a call to its volume, and does as that says.
func (a *Agent) gated(ctx context.Context, g gatedCall) (err error) {
	op, request, forward := g.op, g.request, g.forward
	if refusal := a.awaitReady(ctx); refusal != nil {
		return refusal
	}
	path, refusal := check(request, g.parse)
	if refusal != nil {
		var observing bool
		if a.ask(func() { observing = a.volumeNode().Observing }); observing {
			return forward(ctx)
		}
		return a.counted(refusal)
	}
	if op == volume.Mount && path.Pod != "" && !path.Block && a.machine.Inline(request.Path) {
		return forward(ctx)
	}

	arrived := volume.CallArrived{
		Call: volume.CallID(a.lastCall.Add(1)), Op: op, Key: lease.VolumeKey{Driver: a.key.Driver, ID: request.VolumeID}, PV: path.PV, Timeout: kubeletTimeout,
		Want: rules.Want{
			Mount: rules.Mount{Path: request.Path, Pod: lease.Pod{UID: path.Pod}, ReadOnly: request.ReadOnly}, StagingPath: request.StagingPath, Access: request.Access,
			Replayed: g.replayed,
		},
		Replayable: g.again != nil,
	}
	if deadline, ok := ctx.Deadline(); ok {
		arrived.Timeout = time.Until(deadline)
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	name, c := arrived.Key.Name(), &call{ctx: ctx, orders: make(chan volume.Effect, 2)}
	a.post(func() {
		a.calls[arrived.Call] = c
		a.stepVolume(name, arrived)
		if v := a.volumes[name]; v != nil && g.again != nil {
			v.stage = g.again
		}
	})
	defer context.AfterFunc(ctx, func() { a.tellVolume(name, volume.CallCancelled{Call: arrived.Call}) })()
	for {
		select {
		case <-a.life.Done():
			return a.closedRefusal()
		case order := <-c.orders:
			if reply, isReply := order.(volume.Reply); !isReply {
				err = a.callDriver(ctx, name, order.(volume.Forward), forward)
			} else if reply.StageFirst && c.stage != nil && !g.restaged {
				return a.stageAndPublish(ctx, *c.stage, g)
			} else if reply.Refusal != nil {
				return reply.Refusal
			} else {
				return err
			}
		}
	}
}

func (a *Agent) stageAndPublish(ctx context.Context, stage, publish gatedCall) error {
	err := a.gated(ctx, stage)
	if _, refused := errors.AsType[*fencing.Refusal](err); refused {
		return err
	} else if err != nil {
		// After most of the driver's codes kubelet would forget the publish, and never clean up.
		return fencing.Refuse(fencing.Unavailable, "the driver failed to stage the volume again, with %s: see its log.", codeOf(err))
	}
	publish.restaged = true
	return a.gated(ctx, publish)
}

func (a *Agent) callDriver(ctx context.Context, name lease.Name, order volume.Forward, forward fencing.Forward) error {
	if order.Unprotect != nil {
		a.warn("a sealed volume's device is still read-only", a.machine.Unprotect(*order.Unprotect)) // Lifting the seal tries again.
	}
	err := forward(ctx)
	a.tellVolume(name, volume.DriverAnswered{Call: order.Call, Failure: codeOf(err)})
	return err
}

func (a *Agent) awaitReady(ctx context.Context) *fencing.Refusal {
	select {
	case <-a.ready:
	case <-a.stopping:
	case <-ctx.Done():
	}
	if !closed(a.ready) {
		return fencing.Refuse(fencing.Unavailable, "csi-fence on node %s is waiting for its driver to start", a.config.Node)
	}
	return nil
}

func (a *Agent) closedRefusal() *fencing.Refusal {
	return fencing.Refuse(fencing.Unavailable, "csi-fence on node %s has stopped", a.config.Node)
}

func (a *Agent) counted(refusal *fencing.Refusal) error {
	a.metrics.count(volume.Count{Metric: volume.Refusals, Label: string(refusal.Reason)})
	return refusal
}

func check(request fencing.Request, parse func(string) (host.Path, error)) (host.Path, *fencing.Refusal) {
	path, err := parse(request.Path)
	switch {
	case request.VolumeID == "":
		return path, fencing.Refuse(fencing.Invalid, "the volume ID is missing")
	case len(request.VolumeID) > maxVolumeIDBytes:
		return path, fencing.Refuse(fencing.Invalid, "the volume ID has %d bytes, and csi-fence takes at most %d", len(request.VolumeID), maxVolumeIDBytes)
	case request.Path == "":
		return path, fencing.Refuse(fencing.Invalid, "the path is missing")
	case err != nil:
		return path, fencing.Refuse(fencing.Invalid, "%v", err)
	}
	return path, nil
}
