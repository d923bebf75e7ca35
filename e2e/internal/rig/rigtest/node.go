package rigtest

import (
	"fmt"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/csi-fence/csi-fence/e2e/internal/rig"
	"github.com/csi-fence/csi-fence/lease"
)

const (
	// heartbeat is not shorter, or the proxies' idle writes would swamp a slow API server.
	heartbeat = 2 * time.Second
	reconcile = 500 * time.Millisecond
)

// Node is a machine of a cluster. The test fails if its proxy logs a secret or a race.
type Node struct {
	*rig.Node
	Tap *Tap
	// Flags are those of the next proxy.
	Flags []string

	c *Cluster
}

// Node adds a machine, and starts its driver and proxy.
func (c *Cluster) Node(name string, flags ...string) *Node {
	c.t.Helper()
	n := c.Machine(name, flags...)
	Must(c.t, n.Driver.Start())
	n.Start()
	return n
}

// Production adds a node as it runs for users: straight to the store, with the default intervals.
func (c *Cluster) Production(name string) *Node {
	c.t.Helper()
	n := c.Machine(name)
	n.Flags = c.StoreFlags
	Must(c.t, n.Driver.Start())
	n.Start()
	n.Record()
	return n
}

// Machine adds a machine on which nothing runs.
func (c *Cluster) Machine(name string, flags ...string) *Node {
	c.t.Helper()
	dir, err := os.MkdirTemp(c.dir, name)
	Must(c.t, err)
	node, err := rig.NewNode(dir, c.Name+"-"+name, c.Driver, c.Storage)
	Must(c.t, err)
	tap, storeFlags := c.tap(dir)
	c.t.Cleanup(func() {
		node.Stop()
		for _, forbidden := range []string{rig.Secret, "DATA RACE", "panic: "} {
			if strings.Contains(node.Log(), forbidden) {
				c.t.Errorf("the proxy of %s logged %q", name, forbidden)
			}
		}
		if c.t.Failed() {
			c.t.Logf("the proxy of %s:\n%s", name, node.Log())
		}
	})
	quick := []string{"--heartbeat-interval", heartbeat.String(), "--reconcile-interval", reconcile.String(), "--log-level", "debug"}
	return &Node{Node: node, Tap: tap, Flags: slices.Concat(storeFlags, quick, flags), c: c}
}

// Start starts the proxy.
func (n *Node) Start() {
	n.c.t.Helper()
	Must(n.c.t, n.StartProxy(Binary(n.c.t), n.Flags...))
}

// StartAlone starts the first proxy of a machine whose driver is not up, and returns once it waits for that.
func (n *Node) StartAlone() {
	n.c.t.Helper()
	Must(n.c.t, n.LaunchProxy(Binary(n.c.t), n.Flags...))
	n.c.Eventually("the proxy waits", func() bool { return n.Proxy.Exited() || strings.Contains(n.Log(), "waiting for the driver") })
	if n.Proxy.Exited() {
		n.c.t.Fatalf("the proxy exited:\n%s", n.Log())
	}
}

// Restart is kill -9, and a new proxy.
func (n *Node) Restart() {
	n.c.t.Helper()
	n.Proxy.Kill()
	n.Start()
}

// FailToStart runs a proxy that has to exit with an error, and returns what it printed.
func (n *Node) FailToStart(flags ...string) string {
	n.c.t.Helper()
	log := n.c.t.TempDir() + "/log"
	proxy, err := rig.Spawn(rig.Command(Binary(n.c.t), n.ProxyArgs(slices.Concat(n.Flags, flags)...)...), log)
	Must(n.c.t, err)
	defer proxy.Kill()
	n.c.Eventually("the proxy exits", proxy.Exited)
	output, err := os.ReadFile(log)
	if Must(n.c.t, err); proxy.Wait() == nil {
		n.c.t.Fatalf("the proxy exited with 0:\n%s", output)
	}
	return string(output)
}

// Await returns a record of a proxy with this node's name, once there is one as wanted.
func (n *Node) Await(what string, wanted func(lease.Node) bool) (record lease.Node) {
	n.c.t.Helper()
	n.c.Eventually(n.Name+" "+what, func() bool {
		records, _, err := lease.List[lease.Node](n.c.t.Context(), n.c.Store)
		Must(n.c.t, err)
		i := slices.IndexFunc(records, func(r lease.Node) bool { return r.Node == n.Name && wanted(r) })
		if i >= 0 {
			record = records[i]
		}
		return i >= 0
	})
	return record
}

// Record returns the node's record, once there is one.
func (n *Node) Record() lease.Node {
	n.c.t.Helper()
	return n.Await("has a record", func(lease.Node) bool { return true })
}

// AwaitNote waits until the node reports this about a volume.
func (n *Node) AwaitNote(v *Volume, kind lease.NoteKind, phrases ...string) {
	n.c.t.Helper()
	n.Await(fmt.Sprintf("notes %s with %q", kind, phrases), func(r lease.Node) bool {
		return slices.ContainsFunc(r.Notes, func(note lease.Note) bool {
			return note.Volume == v.Name() && note.Kind == kind && containsAll(note.Detail, phrases)
		})
	})
}

// Settle gives the proxy time for whatever it would do unasked: the slowest of that takes three looks at the node.
func (n *Node) Settle() {
	n.c.t.Helper()
	first, began := n.Record(), time.Now()
	n.Await("beats on", func(r lease.Node) bool {
		return r.NodeKey == first.NodeKey && r.Beat > first.Beat && time.Since(began) > 4*reconcile
	})
}
