package gate

import (
	"os"
	"path/filepath"
	"testing"

	"google.golang.org/grpc/codes"

	"github.com/csi-fence/csi-fence/e2e/internal/rig"
	"github.com/csi-fence/csi-fence/e2e/internal/rig/rigtest"
	"github.com/csi-fence/csi-fence/lease"
)

// crashPoint is a place at which the proxy waits for the store or the driver, and so can be killed on cue.
type crashPoint struct {
	name  string
	store bool
	fault func(*rig.Pause) rig.Fault
}

func before(pause *rig.Pause) rig.Fault { return pause.Before }
func after(pause *rig.Pause) rig.Fault  { return pause.After }

func dropped(pause *rig.Pause) rig.Fault {
	return func(func() error) error { return pause.Before(func() error { return errLost }) }
}

var crashPoints = []crashPoint{
	{"write-lost", true, dropped},
	{"write-lands-late", true, before},
	{"write-landed", true, after},
	{"driver-fails", false, dropped},
	{"driver-finishes-late", false, before},
	{"driver-finished", false, after},
}

// lifecycle is all of kubelet's calls for one pod.
var lifecycle = []struct {
	method rig.Method
	step   rigtest.Step
}{{rig.Stage, rigtest.Stage}, {rig.Publish, rigtest.Publish}, {rig.Unpublish, rigtest.Unpublish}, {rig.Unstage, rigtest.Unstage}}

// crash is one volume whose call is cut short by the kill.
type crash struct {
	point      crashPoint
	volume     *rigtest.Volume
	pod, rival *rigtest.Pod
	pause      *rig.Pause
	// finished is closed when the store or the driver is done with the request that the dead proxy left.
	finished chan struct{}
}

// crashDuring brings one volume to each point of a call, kills the proxy, starts another, and lets the stragglers land.
func crashDuring(c *rigtest.Cluster, call int) (*rigtest.Node, []crash) {
	n1, n2 := c.Node("n1"), c.Node("n2")
	var crashes []crash
	for _, point := range crashPoints {
		v := c.Volume(point.name)
		x := crash{point, v, n1.Pod("pod-"+point.name, v), n2.Pod("rival-"+point.name, v), c.Pause(), make(chan struct{})}
		for _, earlier := range lifecycle[:call] {
			x.pod.Do(earlier.step)
		}
		if lifecycle[call].method == rig.Unstage {
			v.Await("has no writer", func(r lease.Volume) bool { return r.Hold.Writer.UID == "" })
		}
		crashes = append(crashes, x)
	}
	for _, x := range crashes {
		set := func(fault rig.Fault) { n1.Driver.Set(x.volume.Call(lifecycle[call].method), fault) }
		if x.point.store {
			set = func(fault rig.Fault) { n1.Tap.Writes.Set(x.volume.Name(), fault) }
		}
		set(func(carryOut func() error) error {
			set(nil)
			defer close(x.finished)
			return x.point.fault(x.pause)(carryOut)
		})
		x.pod.Begin(lifecycle[call].step)
	}
	for _, x := range crashes {
		c.Eventually("the proxy is at "+x.point.name, x.pause.Reached)
	}
	n1.Restart()
	n1.Settle()

	// Wherever the driver may have the volume, nobody else gets it.
	for _, x := range crashes {
		if !x.point.store {
			x.rival.Refused(rigtest.Mount, codes.Aborted, n1.Name)
		}
		x.pause.Resume()
		<-x.finished
	}
	return n1, crashes
}

func forEachCall(t *testing.T, kind rigtest.StoreKind, test func(t *testing.T, c *rigtest.Cluster, call int)) {
	t.Parallel()
	for call := range lifecycle {
		t.Run(string(lifecycle[call].method), func(t *testing.T) { test(t, on(t, kind), call) })
	}
}

func TestAfterAKillAtAnyStepKubeletCanGoOn(t *testing.T) {
	forEachCall(t, rigtest.Etcd, func(t *testing.T, c *rigtest.Cluster, call int) {
		n, crashes := crashDuring(c, call)
		for _, x := range crashes {
			for _, later := range lifecycle[call:] {
				x.pod.Retry(later.step)
				if x.pod.Mounted() {
					x.pod.AwaitToken()
				}
			}
			x.rival.Start()
		}
		awaitEmptyJournal(t, c, n)
	})
}

func TestAfterAKillAtAnyStepAVolumeThatKubeletForgetsIsFreed(t *testing.T) {
	forEachCall(t, rigtest.Kube, func(t *testing.T, c *rigtest.Cluster, call int) {
		_, crashes := crashDuring(c, call)
		for _, x := range crashes {
			x.pod.Delete()
			rigtest.Must(t, x.pod.Kubelet.RemoveCgroup(x.pod.Pod))
		}
		for _, x := range crashes {
			x.rival.Start().AwaitToken()
		}
	})
}

func awaitEmptyJournal(t *testing.T, c *rigtest.Cluster, n *rigtest.Node) {
	t.Helper()
	c.Eventually("the journal is empty", func() bool {
		entries, err := os.ReadDir(filepath.Join(n.StateDir, "volumes"))
		rigtest.Must(t, err)
		return len(entries) == 0
	})
}
