//go:build e2e

package e2e

import (
	"errors"
	"math/rand/v2"
	"slices"
	"sync"
	"testing"
	"time"

	"golang.org/x/sys/unix"
	meta "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/csi-fence/csi-fence/e2e/internal/cluster"
	"github.com/csi-fence/csi-fence/e2e/internal/history"
	"github.com/csi-fence/csi-fence/e2e/internal/testdriver"
	"github.com/csi-fence/csi-fence/e2e/internal/writelog"
)

// chaos deals faults in rounds. Within a round they overlap; between rounds every subject has to come back by itself.
type chaos struct {
	*testing.T
	site     *site
	random   *rand.Rand
	subjects []*subject
	// fenced are the subjects without the control.
	fenced []*subject
	faults []history.Fault
	// down is the one node that is cut off or switched off, until its fault ends.
	down      *cluster.Node
	downUntil time.Time
	// detachFailsUntil is zero while detaching works.
	detachFailsUntil time.Time
}

func (c *chaos) round() {
	deck := []struct {
		what string
		do   func() (lasts time.Duration)
	}{
		{"pod deleted", func() time.Duration { return c.deleteWriters(nil) }},
		{"pod force-deleted", func() time.Duration { return c.deleteWriters(new(int64(0))) }},
		{"partition", func() time.Duration { return c.takeDown((*cluster.Node).Partition) }},
		{"power off", func() time.Duration { return c.takeDown((*cluster.Node).PowerOff) }},
		{"kubelet killed", func() time.Duration { c.target().RestartKubelet(c); return 0 }},
		{"proxy killed", func() time.Duration { c.target().Signal(c, unix.SIGKILL, proxyProcess...); return 0 }},
		{"proxy told to stop", func() time.Duration { c.target().Signal(c, unix.SIGTERM, proxyProcess...); return 0 }},
		{"driver killed", func() time.Duration { c.target().Signal(c, unix.SIGKILL, "/testpod", "driver"); return 0 }},
		{"detach fails", c.failDetach},
		{"controller killed", c.killController},
		{"API server away", func() time.Duration { c.site.outage(c, c.upTo(chaosPromise.SelfFenceAfter)); return 0 }},
	}
	for _, i := range c.random.Perm(len(deck)) {
		if deck[i].what == "partition" || deck[i].what == "power off" {
			c.mend(true)
		}
		fault := history.Fault{What: deck[i].what, From: time.Now()}
		c.Logf("%s: fault %d, %s", fault.From.Format("15:04:05.000"), len(c.faults)+1, fault.What)
		lasts := deck[i].do()
		fault.Until = time.Now().Add(lasts)
		c.faults = append(c.faults, fault)
		for next := time.Now().Add(c.upTo(3 * time.Second)); time.Now().Before(next); time.Sleep(100 * time.Millisecond) {
			c.mend(false)
		}
	}
}

func (c *chaos) upTo(longest time.Duration) time.Duration {
	return time.Duration(c.random.Int64N(int64(longest)))
}

// mend ends the node's fault if it is time, or once it is, and boots what a watchdog has reset.
func (c *chaos) mend(wait bool) {
	if wait {
		time.Sleep(time.Until(c.downUntil))
	}
	if c.down != nil && !time.Now().Before(c.downUntil) {
		c.down.Heal(c)
		c.down = nil
	}
	if !c.detachFailsUntil.IsZero() && time.Now().After(c.detachFailsUntil) {
		c.detachWith(testdriver.None)
	}
	for _, node := range c.site.Nodes {
		if node != c.down && !node.On() {
			node.Boot(c)
		}
	}
}

func (c *chaos) recover() {
	c.mend(true)
	// A proxy that was killed may not be back in time for its watchdog.
	for calm := time.Now().Add(chaosPromise.WatchdogTimeout + time.Second); time.Now().Before(calm); time.Sleep(100 * time.Millisecond) {
		c.mend(false)
	}
	c.detachWith(testdriver.None)
	// A reset can come later still, and a manual volume then waits for its node.
	for _, subject := range c.subjects {
		log := c.site.Shared("witness", subject.name)
		before := writelog.Count(log)
		eventually(c, "a write to "+subject.name, func() error {
			if c.mend(false); writelog.Count(log) == before {
				return errors.New("there is none")
			}
			return nil
		})
	}
	for _, subject := range c.subjects {
		subject.awaitWork()
	}
}

// target returns a node that is up: the last to write a fenced volume, if it can.
func (c *chaos) target() *cluster.Node {
	up := slices.DeleteFunc(slices.Clone(c.site.Nodes), func(node *cluster.Node) bool { return node == c.down || !node.On() })
	writes := c.fenced[c.random.IntN(len(c.fenced))].acknowledged(c)
	if i := slices.IndexFunc(up, func(node *cluster.Node) bool { return node.Name == writes[len(writes)-1].Node }); i >= 0 {
		return up[i]
	}
	return up[c.random.IntN(len(up))]
}

// takeDown lasts from too short for a seal to long enough for a failover.
func (c *chaos) takeDown(how func(*cluster.Node, testing.TB)) time.Duration {
	lasts := 3*time.Second + c.upTo(chaosPromise.RunsOutAfter()+3*time.Second)
	c.down, c.downUntil = c.target(), time.Now().Add(lasts)
	how(c.down, c)
	return lasts
}

func (c *chaos) failDetach() time.Duration {
	lasts := c.upTo(quickDetach)
	c.detachWith(testdriver.Fail)
	c.detachFailsUntil = time.Now().Add(lasts)
	return lasts
}

func (c *chaos) detachWith(fault testdriver.Fault) {
	c.detachFailsUntil = time.Time{}
	for _, subject := range c.fenced {
		subject.detachWith(c, fault)
	}
}

func (c *chaos) deleteWriters(grace *int64) time.Duration {
	must(c, c.site.CoreV1().Pods(namespace).DeleteCollection(c.Context(), meta.DeleteOptions{GracePeriodSeconds: grace}, meta.ListOptions{}))
	return 0
}

func (c *chaos) killController() time.Duration {
	force := meta.DeleteOptions{GracePeriodSeconds: new(int64(0))}
	must(c, c.site.CoreV1().Pods(fenceNamespace).DeleteCollection(c.Context(), force, meta.ListOptions{}))
	return 0
}

func TestAFaultEndsWhenItsNodeLosesPower(t *testing.T) {
	t.Parallel()
	node := newSiteWith(t, cluster.Options{Nodes: 1, ExpectResets: true}).Nodes[0]
	var reset sync.WaitGroup
	reset.Go(func() { node.PowerOff(t) })
	defer reset.Wait()

	// The node has no proxy, so only the loss of power can end this wait.
	node.Signal(t, unix.SIGKILL, proxyProcess...)
	if node.On() {
		t.Error("the fault ended with no process to kill, on a node that has power")
	}
	node.RestartKubelet(t)
}
