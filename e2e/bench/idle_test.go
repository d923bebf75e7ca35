package bench

import (
	"context"
	"fmt"
	"sync"
	"testing"
	"time"

	"github.com/csi-fence/csi-fence/e2e/internal/rig/rigtest"
	"github.com/csi-fence/csi-fence/lease"
)

// idleFor has room for three heartbeats, and for whatever the node does at each look around.
const idleFor = 38 * time.Second

var idleVolumes = []int{1, 250}

func BenchmarkIdleWrites(b *testing.B) {
	clusters := map[int]*rigtest.Cluster{}
	for _, volumes := range idleVolumes {
		c := rigtest.New(b, rigtest.Kube)
		runPods(c, c.Production("n1"), "v", volumes)
		clusters[volumes] = c
	}
	judgeIdleWrites(b, clusters, 0.1)
}

func runPods(c *rigtest.Cluster, n *rigtest.Node, prefix string, count int) {
	pods := addPods(c, n, prefix, count)
	inParallel(count, 8, func(i int) { run(pods[i]) })
}

// judgeIdleWrites watches clusters of one node each, keyed by how many volumes it holds.
func judgeIdleWrites(b *testing.B, clusters map[int]*rigtest.Cluster, target float64) {
	time.Sleep(time.Second)
	seen := make([][]time.Time, len(idleVolumes))
	inParallel(len(seen), len(seen), func(i int) { seen[i] = watchWrites(b, clusters[idleVolumes[i]].Store) })
	for i, writes := range seen {
		if len(writes) < 2 {
			b.Fatalf("%d writes in %s: the heartbeat has stopped", len(writes), idleFor)
		}
		rate := float64(len(writes)-1) / writes[len(writes)-1].Sub(writes[0]).Seconds()
		judge(b, rate, target, fmt.Sprintf("writes/s with %d volumes", idleVolumes[i]), "%d writes in %s", len(writes), idleFor)
	}
}

func watchWrites(b *testing.B, store lease.Store) (writes []time.Time) {
	ctx, cancel := context.WithTimeout(b.Context(), idleFor)
	defer cancel()
	var mu sync.Mutex
	kinds := []lease.Kind{lease.KindNode, lease.KindVolume}
	inParallel(len(kinds), len(kinds), func(i int) {
		lease.Follow(ctx, store, lease.Filter{Kind: kinds[i]}, func(change lease.Change) {
			mu.Lock()
			defer mu.Unlock()
			if !change.Snapshot {
				writes = append(writes, time.Now())
			}
		}, func(err error) { b.Error(err) })
	})
	return writes
}
