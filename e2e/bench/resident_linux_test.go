package bench

import (
	"fmt"
	"testing"
	"time"

	"github.com/prometheus/procfs"

	"github.com/csi-fence/csi-fence/e2e/internal/rig/rigtest"
)

// resident is the proxy's highest resident memory over a full round of its upkeep, in MiB. It includes the binary's pages.
func resident(b *testing.B, n *rigtest.Node) (highest float64) {
	process, err := procfs.NewProc(n.Proxy.Pid)
	rigtest.Must(b, err)
	for range 12 {
		time.Sleep(time.Second)
		stat, err := process.Stat()
		rigtest.Must(b, err)
		highest = max(highest, float64(stat.ResidentMemory())/(1<<20))
	}
	return highest
}

func BenchmarkMemoryByVolumes(b *testing.B) {
	c := rigtest.New(b, rigtest.Kube)
	n := c.Production("n1")
	empty := resident(b, n)
	runPods(c, n, "first", 250)
	with250 := resident(b, n)
	judge(b, with250, 50, "MiB with 250 volumes", "%.1f MiB with none", empty)

	for batch := range 9 {
		runPods(c, n, fmt.Sprint("batch", batch, "-"), 250)
	}
	with2500 := resident(b, n)
	judge(b, (with2500-empty)/(with250-empty), 10, "times the growth with 2500", "%.1f MiB", with2500)
}

func BenchmarkMemoryOver10000Mounts(b *testing.B) {
	const (
		mounts = 10_000
		// client-go remembers the last 4,096 Events, so memory is level only after as many releases.
		warmUp = 5000
		// noise is how much two readings of one Go process differ.
		noise = 1.1
	)
	c := rigtest.New(b, rigtest.Kube)
	n := c.Production("n1")
	churn := func(prefix string, count int) float64 {
		inParallel(count, 8, func(i int) {
			pod := addPods(c, n, fmt.Sprint(prefix, i, "-"), 1)[0]
			run(pod)
			pod.Stop()
			rigtest.Must(b, pod.Kubelet.RemoveCgroup(pod.Pod))
		})
		return resident(b, n)
	}
	before, after := churn("warm", warmUp), churn("v", mounts)
	judge(b, after/before, noise, "times as much", "%.1f MiB before, %.1f MiB after, each mount with a new pod and volume", before, after)
}
