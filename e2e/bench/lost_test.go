package bench

import (
	"context"
	"fmt"
	"os"
	"strings"
	"sync"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/csi-fence/csi-fence/e2e/internal/rig"
	"github.com/csi-fence/csi-fence/e2e/internal/rig/rigtest"
	"github.com/csi-fence/csi-fence/lease"
)

const (
	fleetNodes, fleetVolumes, lostVolumes = 500, 10_000, 100
	promisingBeat                         = 3 * time.Second
)

var defaultPromise = lease.Promise{SelfFenceAfter: 15 * time.Second, WatchdogTimeout: 10 * time.Second}

// The controller is real. The benchmark writes the records and heartbeats of the nodes, which all promise.
func BenchmarkLostNode(b *testing.B) {
	c := rigtest.New(b, rigtest.Kube)
	machine := c.Machine("lost")
	keys := addFleet(b, c, machine)
	lost := keys[0]

	ctx, stop := context.WithCancel(b.Context())
	var background sync.WaitGroup
	defer background.Wait()
	defer stop()
	for i, key := range keys[1:] {
		background.Go(func() {
			time.Sleep(promisingBeat * time.Duration(i) / fleetNodes)
			beat(ctx, b, c, key)
		})
	}
	alive, powerOff := context.WithCancel(ctx)
	defer powerOff()
	lastBeat := make(chan time.Time, 1)
	background.Go(func() { lastBeat <- beat(alive, b, c, lost) })

	log := b.TempDir() + "/log"
	controller, err := rig.Spawn(rig.Command(rigtest.Binary(b), append([]string{"controller"}, c.StoreFlags...)...), log)
	rigtest.Must(b, err)
	defer controller.Kill()
	c.Eventually("the controller has examined the driver", func() bool {
		if output, _ := os.ReadFile(log); controller.Exited() {
			b.Fatalf("the controller exited: %s", output)
		}
		time.Sleep(time.Second)
		settings, err := lease.Get[lease.Cluster](ctx, c.Store, lease.ClusterName)
		return err == nil && len(settings.Failover) > 0
	})
	time.Sleep(promisingBeat)
	powerOff()
	end := (<-lastBeat).Add(defaultPromise.RunsOutAfter())
	releases := awaitReleases(b, c, lost.Journal)
	if early := end.Sub(releases[0]); early > 0 {
		b.Errorf("a volume was released %s before the promise's end", early)
	}

	bare := make([]*bareLease, lostVolumes)
	inParallel(lostVolumes, 16, func(i int) { bare[i] = createBareLease(b, c) })
	var updates samples
	updates.time(func() { inParallel(lostVolumes, 16, func(i int) { bare[i].update() }) })
	judge(b, releases[lostVolumes-1].Sub(end).Seconds(), 2, "s after the promise's end",
		"the first after %s; as many bare updates, under the same load, %s", releases[0].Sub(end), updates.median())

	volumes, _, err := lease.List[lease.Volume](ctx, c.Store)
	rigtest.Must(b, err)
	for _, v := range volumes {
		if v.Hold == nil && !strings.HasPrefix(v.ID, "id-lost") {
			b.Fatalf("volume %s was taken from a healthy node: %+v", v.ID, v.LastRelease)
		}
	}
}

// addFleet returns the lost node first. Only its volumes have pods, claims and PVs.
func addFleet(b *testing.B, c *rigtest.Cluster, lost *rigtest.Node) []lease.NodeKey {
	ctx, keys := b.Context(), make([]lease.NodeKey, fleetNodes)
	inParallel(fleetNodes, 16, func(i int) {
		meta := metav1.ObjectMeta{Name: fmt.Sprint(c.Name, "-n", i)}
		if i == 0 {
			meta.Name = lost.Name
		}
		keys[i] = lease.NodeKey{Driver: c.Driver, Node: meta.Name, Journal: lease.JournalID(meta.Name)}
		ready := corev1.NodeStatus{Conditions: []corev1.NodeCondition{{Type: corev1.NodeReady, Status: corev1.ConditionTrue}}}
		drivers := storagev1.CSINodeSpec{Drivers: []storagev1.CSINodeDriver{{Name: c.Driver, NodeID: meta.Name}}}
		_, nodeErr := c.Kube.CoreV1().Nodes().Create(ctx, &corev1.Node{ObjectMeta: meta, Status: ready}, metav1.CreateOptions{})
		_, err := c.Kube.StorageV1().CSINodes().Create(ctx, &storagev1.CSINode{ObjectMeta: meta, Spec: drivers}, metav1.CreateOptions{})
		rigtest.Must(b, nodeErr, err)
	})
	inParallel(fleetVolumes, 16, func(i int) {
		record := heldBy(keys[1+i%(fleetNodes-1)], fmt.Sprint("id-", i), lease.FailoverAuto)
		if i < lostVolumes {
			v := c.Volume(fmt.Sprint("lost", i))
			pod, name := lost.Pod(v.Claim, v), lease.Ref{Namespace: c.Name, Name: v.Claim}
			record = heldBy(keys[0], v.ID, lease.FailoverAuto)
			record.PV, record.Claim, record.Hold.Writer = v.PV, name, lease.Pod{Ref: name, UID: pod.Pod}
		}
		_, err := lease.Put(ctx, c.Store, record)
		rigtest.Must(b, err)
	})
	return keys
}

// beat sends a promising node's heartbeats until ctx ends, and returns when the last was sent.
func beat(ctx context.Context, b *testing.B, c *rigtest.Cluster, key lease.NodeKey) (sent time.Time) {
	record := lease.Node{NodeKey: key, Epoch: 1, Interval: 12 * time.Second, Mode: lease.ModeEnforce, Watchdog: true, Promise: &defaultPromise}
	for ctx.Err() == nil {
		var err error
		sent = time.Now()
		record.Beat, record.RenewedAt = record.Beat+1, sent
		if record, err = lease.Put(b.Context(), c.Store, record); err != nil {
			b.Errorf("the heartbeat of %s: %v", key.Node, err)
			break
		}
		select {
		case <-ctx.Done():
		case <-time.After(promisingBeat):
		}
	}
	return sent
}

func awaitReleases(b *testing.B, c *rigtest.Cluster, journal lease.JournalID) (releases []time.Time) {
	ctx, cancel := context.WithTimeout(b.Context(), 2*defaultPromise.RunsOutAfter())
	defer cancel()
	err := c.Store.Watch(ctx, lease.Filter{Journal: journal}, func(change lease.Change) {
		if !change.Snapshot && !change.Records[0].Exists() {
			if releases = append(releases, time.Now()); len(releases) == lostVolumes {
				cancel()
			}
		}
	})
	if len(releases) < lostVolumes {
		b.Fatalf("%d of %d volumes were released: %v", len(releases), lostVolumes, err)
	}
	return releases
}
