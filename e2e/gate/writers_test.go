package gate

import (
	"fmt"
	"slices"
	"testing"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/csi-fence/csi-fence/e2e/internal/rig"
	"github.com/csi-fence/csi-fence/e2e/internal/rig/rigtest"
	"github.com/csi-fence/csi-fence/lease"
)

func TestWithoutTheProxyTheRigFindsTwoWriters(t *testing.T) {
	c := on(t, rigtest.Etcd)
	v := c.Add(rigtest.Volume{Claim: "data", Overlaps: true})
	for _, name := range []string{"n1", "n2"} {
		n := c.Machine(name)
		rigtest.Must(t, n.Driver.Start(), c.Storage.Overlap(v.ID))
		n.Kubelet = n.Unfenced()
		n.Pod("db-"+name, v).Start()
	}
	if c.Storage.Overlap(v.ID) == nil {
		t.Fatal("two pods mounted one volume, and the rig did not notice")
	}
}

func TestOfTwoNodesThatRaceExactlyOneWins(t *testing.T) {
	onBothStores(t, func(t *testing.T, c *rigtest.Cluster) {
		nodes := []*rigtest.Node{c.Node("n1"), c.Node("n2")}
		for shape, volume := range shapes {
			v := c.Add(rigtest.Volume{Claim: shape, Volume: volume})
			// Both have read that the volume is free before either write lands.
			var pods []*rigtest.Pod
			var outcomes []func() error
			var pauses []*rig.Pause
			for i, n := range nodes {
				pod, pause := n.Pod(fmt.Sprint(shape, i), v), c.Pause()
				n.Tap.Writes.Set(v.Name(), pause.Before)
				pods, outcomes, pauses = append(pods, pod), append(outcomes, pod.Begin(rigtest.Mount)), append(pauses, pause)
				c.Eventually("the node writes", pause.Reached)
			}
			pauses[0].Resume()
			pauses[1].Resume()

			c.Eventually("a pod mounts", func() bool { return slices.ContainsFunc(pods, (*rigtest.Pod).Mounted) })
			winner := slices.IndexFunc(pods, (*rigtest.Pod).Mounted)
			loser := 1 - winner
			rigtest.Must(t, outcomes[winner]())
			first := pods[winner].AwaitToken()
			nodes[loser].AwaitNote(v, lease.NoteWaiting, nodes[winner].Name)
			mustNotReachDriver(t, nodes[loser], v, rig.Stage, rig.Publish)

			// The loser's call is still open, and needs no retry.
			pods[winner].Stop()
			rigtest.Must(t, outcomes[loser]())
			if second := pods[loser].AwaitToken(); second.Token <= first.Token || second.LastRelease.Evidence != lease.EvidenceUnmounted {
				t.Fatalf("token %d followed %d, after %+v", second.Token, first.Token, second.LastRelease)
			}
		}
	})
}

func TestASecondPodOnTheNodeIsRefusedAtOnce(t *testing.T) {
	onBothStores(t, func(t *testing.T, c *rigtest.Cluster) {
		n := c.Node("n1")
		for shape, volume := range shapes {
			v := c.Add(rigtest.Volume{Claim: shape, Volume: volume})
			old, next := n.Pod("old-"+shape, v).Start(), n.Pod("next-"+shape, v)
			first := old.AwaitToken()

			// A call that waited would outlast Eventually.
			answered := make(chan error, 1)
			go func() { answered <- next.Begin(rigtest.Publish)() }()
			c.Eventually("the call is answered", func() bool { return len(answered) > 0 })
			next.Refused(rigtest.Publish, codes.Aborted, old.Name, n.Name, first.Token.String(), "readOnly")

			old.SetRunning(false)
			old.Do(rigtest.Unpublish)
			next.Do(rigtest.Publish)
			if second := next.AwaitToken(); second.Token <= first.Token {
				t.Fatalf("token %d followed %d", second.Token, first.Token)
			}
		}
	})
}

func TestASecondTargetOfReadWriteOncePodFailsAsTheSpecSays(t *testing.T) {
	c := on(t, rigtest.Etcd)
	n, v := c.Node("n1"), c.Add(rigtest.Volume{Claim: "data", Volume: rig.Volume{Mode: csi.VolumeCapability_AccessMode_SINGLE_NODE_SINGLE_WRITER}})
	n.Pod("first", v).Start()
	n.Pod("second", v).Refused(rigtest.Publish, codes.FailedPrecondition, "first")
}

func TestTheTokenStaysWhileAnUnmountedPodHasProcesses(t *testing.T) {
	c := on(t, rigtest.Kube)
	n1, n2, v := c.Node("n1"), c.Node("n2"), c.Volume("data")
	old, local, remote := n1.Pod("old", v).Start(), n1.Pod("local", v), n2.Pod("remote", v)
	old.Delete()
	old.Do(rigtest.Unpublish)
	local.Refused(rigtest.Publish, codes.Aborted, "old")
	old.Do(rigtest.Unstage)
	n1.AwaitNote(v, lease.NoteReleasing, "still has processes")
	remote.Refused(rigtest.Mount, codes.Aborted, "old")
	old.SetRunning(false)
	remote.Start()
}

func TestAWaitEndsWhenItsPodIsDeleted(t *testing.T) {
	c := on(t, rigtest.Kube)
	n1, n2, v := c.Node("n1"), c.Node("n2"), c.Add(rigtest.Volume{Claim: "data", Volume: unstaged})
	n1.Pod("holder", v).Start()
	waiter := n2.KnownPod("waiter", v)
	waiter.Refused(rigtest.Mount, codes.Aborted)
	c.AwaitEvent("waiter", "FenceRefused", c.Name+"/data", c.Name+"/holder", n1.Name)

	answered := make(chan error, 1)
	go func() { answered <- waiter.Begin(rigtest.Mount)() }()
	n2.Settle()
	waiter.Delete()
	c.Eventually("the call is answered", func() bool { return len(answered) > 0 })
	if err := <-answered; status.Code(err) != codes.Aborted {
		t.Fatalf("got %v, want Aborted", err)
	}
	// Some drivers tear down the whole volume for any unpublish.
	waiter.Do(rigtest.Unpublish)
	mustNotReachDriver(t, n2, v, rig.Publish, rig.Unpublish)
}

func TestASharedVolumeThatOptsInHasOneWriterAndAnyReaders(t *testing.T) {
	c := on(t, rigtest.Kube)
	n1, n2 := c.Node("n1"), c.Node("n2")
	// Both nodes stage it, which the rig counts as writing.
	v := c.Add(rigtest.Volume{Claim: "data", Volume: readWriteMany, OnClaim: scope("pod"), Overlaps: true})
	writer := n1.Pod("writer", v).Start()
	n1.Reader("near-reader", v).Start()
	n2.Reader("far-reader", v).Start()
	n1.Pod("near-writer", v).Refused(rigtest.Mount, codes.Aborted, "/writer")
	far := n2.Pod("far-writer", v)
	far.Refused(rigtest.Mount, codes.Aborted, "/writer", "readOnly")

	writer.SetRunning(false)
	writer.Do(rigtest.Unpublish)
	far.Start().AwaitToken()
}

func TestABackupPodReadsBesideTheWriter(t *testing.T) {
	onBothStores(t, func(t *testing.T, c *rigtest.Cluster) {
		n1, n2, v := c.Node("n1"), c.Node("n2"), c.Volume("data")
		writer := n1.Pod("writer", v).Start()
		token := writer.AwaitToken().Token
		backup := n1.Reader("backup", v).Start()
		if now := writer.AwaitToken().Token; now != token {
			t.Fatalf("the reader moved the writer's token from %d to %d", token, now)
		}
		// The filesystem is mounted for as long as the reader stays.
		writer.SetRunning(false)
		writer.Do(rigtest.Unpublish)
		far := n2.Reader("far", v)
		far.Refused(rigtest.Mount, codes.Aborted, n1.Name)
		backup.Stop()
		far.Start()
	})
}

func TestUnderScopeNodeHelperPodsOverlap(t *testing.T) {
	c := on(t, rigtest.Kube)
	n1, n2, v := c.Node("n1"), c.Node("n2"), c.Add(rigtest.Volume{Claim: "data", OnClaim: scope("node"), Overlaps: true})
	first, second, far := n1.Pod("first", v).Start(), n1.Pod("second", v).Start(), n2.Pod("far", v)
	first.SetRunning(false)
	first.Do(rigtest.Unpublish)
	far.Refused(rigtest.Mount, codes.Aborted, n1.Name)
	second.Stop()
	far.Start()
}

func TestAnotherMachineWithTheSameNameFreesNothing(t *testing.T) {
	onBothStores(t, func(_ *testing.T, c *rigtest.Cluster) {
		original, v := c.Node("n1"), c.Volume("data")
		held := original.Pod("old", v).Start().AwaitToken()
		original.Proxy.Kill()

		namesake := c.Node("n1")
		pod := namesake.Pod("new", v)
		pod.Refused(rigtest.Mount, codes.Aborted, "another machine of this name")
		pod.Do(rigtest.Unmount)
		namesake.Await("beats", func(r lease.Node) bool { return r.Journal != held.Hold.Journal && r.Beat > 2 })
		v.MustBeUnchanged(held)
	})
}
