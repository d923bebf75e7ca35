//go:build e2e

package bench

import (
	"os"
	"path/filepath"
	"slices"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/csi-fence/csi-fence/e2e/internal/rig/rigtest"
	"github.com/csi-fence/csi-fence/e2e/internal/watchdog"
	"github.com/csi-fence/csi-fence/lease"
)

// A promise needs a watchdog, and mounting the stand-in for one needs root.
func BenchmarkIdleWritesWhilePromising(b *testing.B) {
	clusters, nodes := map[int]*rigtest.Cluster{}, []*rigtest.Node{}
	for _, volumes := range idleVolumes {
		devices := b.TempDir()
		board, err := watchdog.Mount(devices, func() { b.Error("the watchdog of a healthy node ran out") })
		rigtest.Must(b, err)
		b.Cleanup(func() {
			board.PowerOff()
			rigtest.Must(b, unix.Unmount(devices, unix.MNT_DETACH))
		})

		c := rigtest.New(b, rigtest.Kube)
		n := c.Machine("n1")
		n.Flags = slices.Concat(c.StoreFlags, []string{"--failover", "auto", "--watchdog", filepath.Join(devices, "watchdog0")})
		_, err = lease.Put(b.Context(), c.Store, lease.Cluster{Failover: map[string]lease.Obstacle{c.Driver: ""}})
		rigtest.Must(b, err, os.WriteFile(filepath.Join(n.Kubelet.Cgroups, "kubepods/cgroup.kill"), nil, 0o600), n.Driver.Start())
		n.Start()
		runPods(c, n, "v", volumes)
		n.Await("promises", func(r lease.Node) bool { return r.Promise != nil })
		clusters[volumes], nodes = c, append(nodes, n)
	}
	judgeIdleWrites(b, clusters, 0.35)
	for _, n := range nodes {
		if record := n.Record(); record.Promise == nil || len(record.Notes) > 0 {
			b.Errorf("%s did not keep promising: %+v", n.Name, record)
		}
	}
}
