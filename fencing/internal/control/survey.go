package control

import (
	"context"
	"maps"
	"slices"
	"time"

	"github.com/csi-fence/csi-fence/fencing/internal/rules"
	"github.com/csi-fence/csi-fence/lease"
)

// memory is what one survey leaves for the next. Losing it only makes the controller wait again.
type memory struct {
	// lastBeatWhileDown has each proxy's heartbeat as of the last time that its Node was seen, if that was not Ready.
	lastBeatWhileDown map[lease.NodeKey]int64
	stuckWriters      stopwatches[heldToken]
	unused            stopwatches[heldToken]
	windows           stopwatches[string]
	cycles            stopwatches[lease.PodUID]
	silentWitnesses   stopwatches[lease.NodeKey]
	heldBack          stopwatches[heldBack]
	queues            stopwatches[lease.Name]
	editsAt           rules.Instant
	yields            []yield
	announced         map[topic]rules.Instant
}

type heldToken struct {
	volume lease.VolumeKey
	token  lease.Token
}

func tokenOf(v lease.Volume) heldToken { return heldToken{v.VolumeKey, v.Token} }

// stopwatches time conditions for as long as each round finds them again.
type stopwatches[K comparable] struct{ last, current map[K]rules.Instant }

func (s *stopwatches[K]) lasted(condition K, now rules.Instant) time.Duration {
	since, running := s.last[condition]
	if !running {
		since = now
	}
	if s.current == nil {
		s.current = map[K]rules.Instant{}
	}
	s.current[condition] = since
	return now.Sub(since)
}

func (s *stopwatches[K]) reset(condition K) { delete(s.current, condition) }

// sweep ends a round.
func (s *stopwatches[K]) sweep() { s.last, s.current = s.current, nil }

func (c *Controller) survey(ctx context.Context) time.Duration {
	r, damaged, haveRecords := c.records()
	view, haveView := c.Kubernetes.View()
	if !haveRecords || !haveView {
		return hurriedSurvey
	}
	c.down.Store(new(view.Down()))
	lastBeatWhileDown := map[lease.NodeKey]int64{}
	for _, n := range r.Nodes {
		if w := c.statusOf(n, view); w.Node.KubeletSilent || w.Node.NotReady || !w.Exists && w.DownBefore {
			lastBeatWhileDown[n.NodeKey] = n.Beat
		}
	}
	c.metrics.count(r, damaged, c.heartbeats.quiet)
	holders := c.planDetaches(r, view)
	if !c.Leading() {
		c.memory = memory{lastBeatWhileDown: lastBeatWhileDown}
		return surveyEvery
	}
	c.memory.lastBeatWhileDown = lastBeatWhileDown
	maps.DeleteFunc(c.memory.announced, func(_ topic, at rules.Instant) bool { return c.Now().Sub(at) >= announceEvery })

	c.releaseDeclaredDead(ctx, r, view)
	c.detach(ctx, holders, r, view)
	c.moveWorkloads(ctx, r, view)
	c.explainStays(ctx, holders, r, view)
	c.choosePeers(ctx, r, view)
	c.askForSeals(ctx, r, view)
	c.breakCycles(ctx, r, view)
	c.updateCluster(ctx, r, view)
	c.collect(ctx, r, view)
	if c.Now() < rules.Instant(c.hurryUntil.Load()) {
		return hurriedSurvey
	}
	return surveyEvery
}

// updateCluster tells the proxies whether to promise, gives them hints, and ends a maintenance window whose time is up.
func (c *Controller) updateCluster(ctx context.Context, r rules.Records, view rules.View) {
	defer c.memory.windows.sweep()
	next := r.Cluster
	next.Failover, next.Detach = rules.Findings(r, view, c.heartbeats.quiet), rules.DetachFindings(r, view, c.heartbeats.quiet)
	if window := next.Maintenance; window != nil && c.memory.windows.lasted(window.ID, c.heartbeats.now()) >= window.For {
		next.Maintenance = nil
	}
	sameFindings := next.Maintenance == r.Cluster.Maintenance && maps.Equal(next.Failover, r.Cluster.Failover) && maps.Equal(next.Detach, r.Cluster.Detach)
	if next.Next, next.Edited = c.hints(r, view); sameFindings && maps.Equal(next.Next, r.Cluster.Next) && slices.Equal(next.Edited, r.Cluster.Edited) {
		return
	}
	if c.attempt(ctx, "update the cluster's record", func(ctx context.Context) error {
		_, err := lease.Put(ctx, c.Store, next)
		return err
	}) && !sameFindings {
		c.Log.Info("updated the cluster's record", "failover", next.Failover, "maintenance", next.Maintenance != nil)
	}
}

// queueAfter keeps ordinary handovers out of the cluster's record.
const queueAfter = 2 * time.Second

// hints says whose writer is next, and whose policy was edited.
func (c *Controller) hints(r rules.Records, view rules.View) (next map[lease.Name]string, edited []lease.Name) {
	defer c.memory.queues.sweep()
	live := func(n lease.Node) bool { return rules.Heard(n, c.heartbeats.quiet(n)) }
	next, edited = rules.NextWriters(r, view, live), r.Cluster.Edited
	maps.DeleteFunc(next, func(name lease.Name, _ string) bool {
		return c.memory.queues.lasted(name, c.Now()) < queueAfter && r.Cluster.Next[name] == ""
	})
	// This looks at every held volume, so a hurried survey leaves it out.
	if c.Now().Sub(c.memory.editsAt) >= surveyEvery {
		edited, c.memory.editsAt = rules.EditedVolumes(r, view, live), c.Now()
	}
	return next, edited
}

// collect deletes records of no further use. A token outlives its record, since the clock is its floor.
func (c *Controller) collect(ctx context.Context, r rules.Records, view rules.View) {
	defer c.memory.unused.sweep()
	remove := func(name lease.Name, revision lease.Revision) {
		if c.attempt(ctx, "collect "+string(name), func(ctx context.Context) error { return c.Store.Delete(ctx, name, revision) }) {
			c.Log.Info("collected a record", "record", name)
		}
	}
	for _, v := range rules.UnusedVolumes(r, view) {
		if c.memory.unused.lasted(tokenOf(v), c.heartbeats.now()) >= rules.CollectAfter {
			remove(v.Name(), v.Revision)
		}
	}
	for _, n := range r.Nodes {
		if rules.Retired(n, r, view, c.heartbeats.quiet) {
			remove(n.Name(), n.Revision)
		}
	}
}
