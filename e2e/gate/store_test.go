package gate

import (
	"errors"
	"testing"
	"time"

	"google.golang.org/grpc/codes"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/csi-fence/csi-fence/e2e/internal/rig"
	"github.com/csi-fence/csi-fence/e2e/internal/rig/rigtest"
	"github.com/csi-fence/csi-fence/lease"
)

var errLost = errors.New("lost on the way")

func TestAMountWritesTwiceAtMostAndARepeatNever(t *testing.T) {
	onBothStores(t, func(t *testing.T, c *rigtest.Cluster) {
		n := c.Node("n1")
		pods := map[*rigtest.Volume]*rigtest.Pod{}
		for shape, volume := range shapes {
			v := c.Add(rigtest.Volume{Claim: shape, Volume: volume})
			pods[v] = n.Pod(shape, v)
			pods[v].Do(rigtest.Mount)
			pods[v].SetRunning(true)
		}
		for range 2 {
			for _, pod := range pods {
				pod.Do(rigtest.Mount)
			}
			n.Settle()
			n.Restart()
		}
		for v := range pods {
			want := 2
			if v.Unstaged {
				want = 1
			}
			if writes := n.Tap.DistinctWrites(v.Name()); writes != want {
				t.Errorf("the %s volume's record was written %d times, want %d", v.Claim, writes, want)
			}
		}
	})
}

func TestAnOutageStopsOnlyNewWriters(t *testing.T) {
	onBothStores(t, func(t *testing.T, c *rigtest.Cluster) {
		n1, n2 := c.Node("n1"), c.Node("n2")
		kept, leaving, fresh := c.Volume("kept"), c.Volume("leaving"), c.Volume("fresh")
		writer, rival, leaver, newcomer := n1.Pod("writer", kept).Start(), n2.Pod("rival", kept), n1.Pod("leaver", leaving).Start(), n1.Pod("newcomer", fresh)
		held, leaverHeld := writer.AwaitToken(), leaver.AwaitToken()

		n1.Tap.Partition()
		writer.Do(rigtest.Mount)
		leaver.Stop()
		newcomer.Refused(rigtest.Mount, codes.Unavailable, "Running writers keep running")
		mustNotReachDriver(t, n1, fresh, rig.Stage)

		// The journal alone is enough for a proxy that starts during the outage.
		n1.Restart()
		published := n1.Driver.Count(kept.Call(rig.Publish))
		writer.Do(rigtest.Mount)
		if n1.Driver.Count(kept.Call(rig.Publish)) != published+1 {
			t.Fatal("the repeat did not reach the driver")
		}
		// By now the node has been silent for many heartbeats, which is no evidence.
		rival.Refused(rigtest.Mount, codes.Aborted, "writer")
		leaving.MustBeUnchanged(leaverHeld)

		n1.Tap.Heal()
		leaving.AwaitFree()
		newcomer.Start()
		rival.Refused(rigtest.Mount, codes.Aborted, "writer")
		kept.MustBeUnchanged(held)
		mustNotReachDriver(t, n1, kept, rig.Unpublish, rig.Unstage)
	})
}

func TestAWriteThatTimesOutAndLandsIsRecognised(t *testing.T) {
	onBothStores(t, func(t *testing.T, c *rigtest.Cluster) {
		n, v, pause := c.Node("n1"), c.Add(rigtest.Volume{Claim: "data", Volume: unstaged}), c.Pause()
		pod := n.Pod("db", v)
		n.Tap.Writes.Set(v.Name(), pause.After)
		outcome := pod.Begin(rigtest.Mount)
		c.Eventually("the write lands", pause.Reached)
		n.Tap.Writes.Set(v.Name(), nil)
		landed := pod.AwaitToken()

		rigtest.Must(t, outcome())
		if now := pod.AwaitToken(); now.Token != landed.Token || now.LastRelease != nil {
			t.Fatalf("the token went from %d to %d, with the release %+v", landed.Token, now.Token, now.LastRelease)
		}
	})
}

func TestAReleaseThatArrivesLateDoesNothing(t *testing.T) {
	onBothStores(t, func(_ *testing.T, c *rigtest.Cluster) {
		n1, n2 := c.Node("n1"), c.Node("n2")
		for name, successor := range map[string]*rigtest.Node{"same-node": n1, "other-node": n2} {
			v, pause, arrived := c.Add(rigtest.Volume{Claim: name, Volume: unstaged}), c.Pause(), make(chan struct{}, 1)
			old := n1.Pod("old-"+name, v).Start()
			n1.Tap.Writes.Set(v.Name(), func(carryOut func() error) error {
				n1.Tap.Writes.Set(v.Name(), nil)
				defer func() { arrived <- struct{}{} }()
				return pause.Before(carryOut)
			})
			old.Stop()
			c.Eventually("the release is on its way", pause.Reached)
			n1.Restart()

			held := successor.Pod("next-"+name, v).Start().AwaitToken()
			pause.Resume()
			<-arrived
			v.MustBeUnchanged(held)
		}
	})
}

func TestAClockThatWasAnHourOffMovesNoTokenBack(t *testing.T) {
	c := on(t, rigtest.Etcd)
	n1, n2 := c.Node("n1"), c.Node("n2")
	for name, skew := range map[string]time.Duration{"ahead": time.Hour, "behind": -time.Hour} {
		v := c.Volume(name)
		old := n1.Pod("old-"+name, v).Start()
		held, err := lease.Update(t.Context(), c.Store, v.Name(), func(r *lease.Volume) error {
			r.Hold.Since = r.Hold.Since.Add(skew)
			r.Token = max(r.Token, lease.Token(r.Hold.Since.UnixMilli()))
			return nil
		})
		rigtest.Must(t, err)

		next := n2.Pod("next-"+name, v)
		next.Refused(rigtest.Mount, codes.Aborted, old.Name)
		old.Do(rigtest.Mount)
		old.Stop()
		if token := next.Start().AwaitToken().Token; token <= held.Token {
			t.Fatalf("token %d followed %d", token, held.Token)
		}
	}
}

func TestAWriterOutlivesARestoreOfTheStore(t *testing.T) {
	onBothStores(t, func(t *testing.T, c *rigtest.Cluster) {
		n1, n2, v := c.Node("n1"), c.Node("n2"), c.Volume("data")
		n2.Pod("earlier", v).Start().Stop()
		backup := v.AwaitFree()
		writer := n1.Pod("writer", v).Start()
		held := writer.AwaitToken()

		backup.Revision = held.Revision
		_, err := lease.Put(t.Context(), c.Store, backup)
		rigtest.Must(t, err)
		if again := writer.AwaitToken(); again.Token != held.Token {
			t.Fatalf("the writer's token went from %d to %d", held.Token, again.Token)
		}
		rigtest.MustSay(t, n1.Log(), "FenceUnrecorded")
		writer.Do(rigtest.Mount)
		n2.Pod("rival", v).Refused(rigtest.Mount, codes.Aborted, "writer")
	})
}

func TestAHeldLeaseSurvivesKubectlDelete(t *testing.T) {
	c := on(t, rigtest.Kube)
	n1, n2, v := c.Node("n1"), c.Node("n2"), c.Volume("data")
	writer, rival := n1.Pod("writer", v).Start(), n2.Pod("rival", v)
	held := writer.AwaitToken()
	rigtest.Must(t, c.Kube.CoordinationV1().Leases(c.Name).Delete(t.Context(), string(v.Name()), metav1.DeleteOptions{}))
	rival.Refused(rigtest.Mount, codes.Aborted, "writer")
	writer.Stop()
	if token := rival.Start().AwaitToken().Token; token <= held.Token {
		t.Fatalf("token %d followed %d", token, held.Token)
	}
}

func TestALeaseThatIsDeletedByForceIsWrittenAgain(t *testing.T) {
	c := on(t, rigtest.Kube)
	n, v := c.Node("n1"), c.Volume("data")
	writer := n.Pod("writer", v).Start()
	held, leases := writer.AwaitToken(), c.Kube.CoordinationV1().Leases(c.Name)
	rigtest.Must(t, leases.Delete(t.Context(), string(v.Name()), metav1.DeleteOptions{}))
	_, err := leases.Patch(t.Context(), string(v.Name()), types.MergePatchType, []byte(`{"metadata":{"finalizers":null}}`), metav1.PatchOptions{})
	rigtest.Must(t, err)

	if again := writer.AwaitToken(); again.Token != held.Token {
		t.Fatalf("the writer's token went from %d to %d", held.Token, again.Token)
	}
	c.AwaitEvent("data", "FenceUnrecorded", "missing or older")
}
