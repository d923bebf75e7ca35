//go:build e2e

package e2e

import (
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"
	core "k8s.io/api/core/v1"

	"github.com/csi-fence/csi-fence/e2e/internal/cluster"
	"github.com/csi-fence/csi-fence/e2e/internal/writelog"
	"github.com/csi-fence/csi-fence/lease"
)

// A loss is one way to lose a node.
type loss struct {
	name string
	// strike loses the node, and returns what undoes that, short of booting it.
	strike func(t testing.TB, s *site, node *cluster.Node, volumes []*volume) (repair func())
	// resets is whether only the watchdog can keep the promise. It is nil where either outcome is right.
	resets *bool
	// formats get a plain writer each, beside the two databases.
	formats []format
}

func partition(t testing.TB, _ *site, node *cluster.Node, _ []*volume) func() {
	node.Partition(t)
	return func() { node.Heal(t) }
}

func TestAutoFailoverWithHealthyProxies(t *testing.T) {
	t.Parallel()
	s := newSite(t, 4)
	// The leader is on the first node to be lost, and the standby on the survivor.
	s.installController(t, s.Nodes[0])
	s.kubectl(t, "label", "node", s.Nodes[3].Name, "controller=here")
	s.kubectl(t, "scale", "-n", fenceNamespace, "deployment/"+controllerName, "--replicas=2")
	s.awaitController(t)
	// Long enough that Kubernetes acts on the taint while the old writer still runs, and that a busy machine seals in time.
	promise := lease.Promise{SelfFenceAfter: 15 * time.Second, WatchdogTimeout: 7 * time.Second}

	s.failOver(t, promise,
		loss{name: "a partition of the leading controller's node", strike: partition, resets: new(false), formats: []format{xfs, raw, directory}},
		loss{name: "a loss of power", resets: new(false), strike: func(t testing.TB, _ *site, node *cluster.Node, _ []*volume) func() {
			node.PowerOff(t)
			return func() {}
		}},
		loss{name: "a partition and a wrong out-of-service taint", resets: new(false), strike: func(t testing.TB, s *site, node *cluster.Node, _ []*volume) func() {
			node.Partition(t)
			s.kubectl(t, "taint", "node", node.Name, outOfService)
			return func() {
				s.kubectl(t, "taint", "node", node.Name, outOfService+"-")
				node.Heal(t)
			}
		}})
}

func TestAutoFailoverWithFailingProxies(t *testing.T) {
	t.Parallel()
	s := newSite(t, 4)
	s.installController(t, s.Nodes[3])
	signalled := func(signal unix.Signal) func(testing.TB, *site, *cluster.Node, []*volume) func() {
		return func(t testing.TB, s *site, node *cluster.Node, _ []*volume) func() {
			defer node.Signal(t, signal, proxyProcess...)
			return partition(t, s, node, nil)
		}
	}

	s.failOver(t, lease.Promise{SelfFenceAfter: 6 * time.Second, WatchdogTimeout: 3 * time.Second},
		loss{name: "a partition with the proxy killed", strike: signalled(unix.SIGKILL)},
		loss{name: "a partition with the proxy stopped", strike: signalled(unix.SIGSTOP), resets: new(true)},
		loss{name: "a partition with the flush hanging", resets: new(true), strike: func(t testing.TB, _ *site, node *cluster.Node, volumes []*volume) func() {
			node.Partition(t)
			var resumes []func()
			for _, v := range volumes {
				resumes = append(resumes, v.disk.Stall(node.Name))
			}
			return func() {
				for _, resume := range resumes {
					resume()
				}
				node.Heal(t)
			}
		}})
}

// A tenant is a workload on one auto volume, with the pods that have written it so far.
type tenant struct {
	*volume
	load    *load // nil for a plain writer
	writers []writelog.Writer
}

// awaitNext returns once a new pod, on this node, is at work.
func (w *tenant) awaitNext(t testing.TB, node *cluster.Node) {
	t.Helper()
	next := w.awaitWriter(t, w.writers...)
	if next.Node != node.Name {
		t.Fatalf("%s is written by %s, want a pod on %s", w.name, next, node.Name)
	}
	if w.load != nil {
		w.load.awaitRows(t, 5, w.writers...)
	}
	w.writers = append(w.writers, next)
}

// failOver loses one node to each loss, all at once. Their workloads must move to the last node, and later back.
func (s *site) failOver(t *testing.T, promise lease.Promise, losses ...loss) {
	s.install(t, s.injected(t, staging, promising(promise, 0)...), s.injected(t, attaching, promising(promise, 1)...))
	survivor := s.Nodes[len(losses)]
	play := &script{t: t}
	running := play.at("every workload runs", func() {})
	for i, l := range losses {
		play.run(l.name, func(t *scenario) {
			node := s.Nodes[i]
			tenants, volumes := s.startTenants(t, node, survivor, l.formats)
			t.await(running)
			for _, w := range tenants {
				w.awaitPromise(t)
			}

			repair := l.strike(t, s, node, volumes)
			for _, w := range tenants {
				w.awaitNext(t, survivor)
				w.wantEvidence(t, lease.EvidencePromiseRanOut)
				s.awaitEvent(t, w.name, "FenceReleased", string(lease.EvidencePromiseRanOut))
			}
			node.Await(t, "to be tainted", taintedLost)
			if reset := node.Resets() > 0; l.resets != nil && reset != *l.resets {
				t.Errorf("the watchdog reset the node: %t, want %t", reset, *l.resets)
			}

			repair()
			if !node.On() {
				node.Boot(t)
			}
			awaitCleanNode(t, node, volumes...)
			for _, w := range tenants {
				w.judge(t, w.writers...) // the old node's return wrote nothing
				s.delete(t, w.writers[1].Pod)
			}
			for _, w := range tenants {
				w.awaitNext(t, node)
				w.judge(t, w.writers...)
				if w.load != nil {
					w.load.judge(t, w.writers...)
				}
			}
		})
	}
	play.play()
	if survivor.Resets() > 0 {
		t.Error("a watchdog reset the survivor")
	}
}

func (s *site) startTenants(t testing.TB, node, survivor *cluster.Node, formats []format) (tenants []*tenant, volumes []*volume) {
	t.Helper()
	add := func(kind string, d driver, f format, deploy func(testing.TB, *core.Pod)) {
		w := &tenant{volume: s.newVolume(t, strings.Join([]string{kind, node.Name, d.Name, string(f)}, "-"), d, f, auto)}
		if kind == "pg" {
			deploy(t, w.postgresPod(withWriter, preferring(node, survivor), grace(2)))
			w.load = w.startLoad(t)
		} else {
			deploy(t, w.writerPod(w.name, preferring(node, survivor)))
		}
		tenants, volumes = append(tenants, w), append(volumes, w.volume)
	}
	add("pg", staging, ext4, s.deployOne)
	add("pg", attaching, ext4, s.deployStateful)
	for _, f := range formats {
		add("log", staging, f, s.deployOne)
	}
	for _, w := range tenants {
		w.awaitNext(t, node)
	}
	return tenants, volumes
}
