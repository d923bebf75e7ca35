package control

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/csi-fence/csi-fence/fencing/internal/cluster"
	"github.com/csi-fence/csi-fence/fencing/internal/rules"
	"github.com/csi-fence/csi-fence/lease"
)

const (
	// cycleAfter lets pods that are only slow to start sort themselves out.
	cycleAfter = 5 * time.Second
	// yieldFor is the longest that a node is tainted for a pod that gave way.
	yieldFor      = 30 * time.Second
	announceEvery = 5 * time.Minute
)

// yield keeps a victim's replacement off its node. kubelet would never unstage a volume that the replacement wants too.
type yield struct {
	node    string
	volumes []lease.Volume
	until   rules.Instant
}

func (c *Controller) moveWorkloads(ctx context.Context, r rules.Records, view rules.View) {
	lost := rules.LostByNode(r, c.heartbeats.quiet)
	for _, v := range r.Volumes {
		if rules.Guarded(v, view) {
			lost[v.Hold.Node] = append(lost[v.Hold.Node], v)
		}
	}
	c.memory.yields = slices.DeleteFunc(c.memory.yields, func(y yield) bool {
		return c.Now() >= y.until || !slices.ContainsFunc(y.volumes, func(yielded lease.Volume) bool {
			v, _ := r.Volume(yielded.Name())
			return v.Token == yielded.Token
		})
	})
	untainted := func(node string) bool {
		return len(lost[node]) == 0 || rules.TaintKeepsProxyAway(node, r, view, c.heartbeats.quiet)
	}
	for _, node := range slices.Sorted(maps.Keys(view.Nodes)) {
		yielding := slices.ContainsFunc(c.memory.yields, func(y yield) bool { return y.node == node })
		if view.Nodes[node].Tainted && untainted(node) && !yielding {
			c.attempt(ctx, "lift the taint of "+node, func(ctx context.Context) error { return c.Kubernetes.SetTaint(ctx, node, false) })
		}
	}
	for _, node := range slices.Sorted(maps.Keys(lost)) {
		move := rules.PlanMove(node, lost[node], r, view)
		move.Taint = move.Taint && !untainted(node)
		c.attempt(ctx, "move the workloads of "+node, func(ctx context.Context) error {
			return Move(ctx, c.Store, c.Kubernetes, move, lost[node])
		})
		for _, pod := range move.Stranded {
			c.announceSeldom(topic{pod: pod.UID}, cluster.Event{Reason: cluster.EventCannotMove, Pods: []lease.Pod{pod.Pod}, Message: fmt.Sprintf(
				"node %s has lost one of this pod's volumes, and may still be writing another, so the pod stays. See csi-fence explain.", node)})
		}
	}
}

// Move carries out a plan for the volumes that a node has lost: taint, pods, attachments.
func Move(ctx context.Context, store lease.Store, kube Kubernetes, move rules.Move, lost []lease.Volume) error {
	if move.Taint {
		if err := kube.SetTaint(ctx, move.Node, true); err != nil {
			return err
		}
	}
	if len(move.Remove)+len(move.Delete)+len(move.Detach) == 0 {
		return nil
	}
	// The plan may rest on a cache. A volume that the node has taken again has a healthy writer there.
	if err := inParallel(lost, func(v lease.Volume) error {
		current, err := lease.Get[lease.Volume](ctx, store, v.Name())
		if err == nil && current.Hold != nil && current.Hold.Node == move.Node && (!v.Detaching() || current.Revision != v.Revision) {
			return lease.ErrConflict
		}
		return err
	}); err != nil {
		return err
	}
	evict := func(how func(context.Context, rules.Pod) error) func(rules.Pod) error {
		return func(pod rules.Pod) error {
			err := how(ctx, pod)
			if err == nil {
				kube.Announce(cluster.Event{Reason: cluster.EventMoved, Pods: []lease.Pod{pod.Pod}, Message: fmt.Sprintf(
					"deleted, because node %s has lost this pod's volume.", move.Node)})
			}
			return err
		}
	}
	if err := errors.Join(inParallel(move.Remove, evict(kube.Remove)), inParallel(move.Delete, evict(kube.Delete))); err != nil {
		return err
	}
	// One at a time, since each writes the Node.
	for _, detachment := range move.Detach {
		if err := kube.Detach(ctx, move.Node, detachment); err != nil {
			return err
		}
	}
	return nil
}

func inParallel[T lease.Volume | lease.Node | rules.Pod](items []T, do func(T) error) error {
	var group errgroup.Group
	group.SetLimit(callsAtOnce)
	for _, item := range items {
		group.Go(func() error { return do(item) })
	}
	return group.Wait()
}

func (c *Controller) breakCycles(ctx context.Context, r rules.Records, view rules.View) {
	defer c.memory.cycles.sweep()
	for _, cycle := range rules.Cycles(r, view, c.heartbeats.quiet) {
		youngest := cycle.Pods[0].UID
		if c.memory.cycles.lasted(youngest, c.heartbeats.now()) < cycleAfter {
			continue
		}
		event := cluster.Event{Reason: cluster.EventDeadlock}
		var names []string
		for _, pod := range cycle.Pods {
			event.Pods, names = append(event.Pods, pod.Pod), append(names, pod.String())
		}
		event.Message = fmt.Sprintf("pods %s each hold a volume that another waits for. ", strings.Join(names, ", "))
		victim := cycle.Victim
		if victim == nil {
			event.Message += "Nothing would replace any of them, so csi-fence evicts none: delete one."
			c.announceSeldom(topic{pod: youngest}, event)
			continue
		}
		c.memory.cycles.reset(youngest) // The next attempt, or its next cycle, gets its own time to end.
		var failure error
		if c.attempt(ctx, "evict "+victim.String(), func(ctx context.Context) error {
			if failure = c.Kubernetes.SetTaint(ctx, victim.Node, true); failure == nil {
				failure = c.Kubernetes.Delete(ctx, *victim)
			}
			return failure
		}) {
			c.memory.yields = append(c.memory.yields, yield{node: victim.Node, volumes: cycle.Yields, until: c.Now().Add(yieldFor)})
			event.Message += fmt.Sprintf("Pod %s, which has not started, gives way.", victim)
			c.announce(event)
		} else {
			event.Message += fmt.Sprintf("Pod %s should give way, but csi-fence could not delete it: %v", victim, failure)
			c.announceSeldom(topic{pod: youngest}, event)
		}
	}
}

// topic is the pod or the volume that an Event is about.
type topic struct {
	pod    lease.PodUID
	volume lease.Name
	why    lease.Obstacle
}

func (c *Controller) announceSeldom(about topic, event cluster.Event) {
	if _, recently := c.memory.announced[about]; recently {
		return
	}
	if c.memory.announced == nil {
		c.memory.announced = map[topic]rules.Instant{}
	}
	c.memory.announced[about] = c.Now()
	c.announce(event)
}

func (c *Controller) announce(event cluster.Event) {
	c.Log.Warn("announced", "reason", event.Reason, "detail", event.Message)
	c.Kubernetes.Announce(event)
}
