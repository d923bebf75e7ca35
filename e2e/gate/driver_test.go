package gate

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/csi-fence/csi-fence/e2e/internal/rig"
	"github.com/csi-fence/csi-fence/e2e/internal/rig/rigtest"
	"github.com/csi-fence/csi-fence/lease"
)

func TestAMountThatCompletesAfterItsCallTimedOutKeepsOthersOut(t *testing.T) {
	onBothStores(t, func(_ *testing.T, c *rigtest.Cluster) {
		n1, n2, v, pause := c.Node("n1"), c.Node("n2"), c.Add(rigtest.Volume{Claim: "data", Volume: unstaged}), c.Pause()
		slow, other := n1.Pod("slow", v), n2.Pod("other", v)
		n1.Driver.Set(v.Call(rig.Publish), pause.Before)
		c.Eventually("the call times out in the driver", func() bool {
			return slow.Within(time.Second, rigtest.Publish) != nil && pause.Reached()
		})
		n1.Settle()
		other.Refused(rigtest.Mount, codes.Aborted, "slow")

		pause.Resume()
		c.Eventually("the mount appears", slow.Mounted)
		other.Refused(rigtest.Mount, codes.Aborted, "slow")
		slow.Stop()
		other.Start()
	})
}

func TestAFailedMountKeepsTheTokenUntilItIsUndone(t *testing.T) {
	c := on(t, rigtest.Etcd)
	n, v := c.Node("n1"), c.Add(rigtest.Volume{Claim: "data", Volume: unstaged})
	n.Driver.Set(v.Call(rig.Publish), rig.Fail(status.Error(codes.ResourceExhausted, "no more devices")))
	pod := n.Pod("db", v)
	pod.Refused(rigtest.Publish, codes.ResourceExhausted, "no more devices")
	held := pod.AwaitToken()
	n.Settle()
	v.MustBeUnchanged(held)
	pod.Stop()
	v.AwaitFree()
}

func TestAFailedMountThatKubeletForgetsIsUndoneByTheProxy(t *testing.T) {
	onBothStores(t, func(t *testing.T, c *rigtest.Cluster) {
		n, v := c.Node("n1"), c.Add(rigtest.Volume{Claim: "data", Volume: unstaged})
		n.Driver.Set(v.Call(rig.Publish), rig.Fail(status.Error(codes.Internal, "bad superblock")))
		pod := n.Pod("db", v)
		pod.Refused(rigtest.Publish, codes.Internal, "bad superblock")
		pod.AwaitToken()
		// After a final code, kubelet removes its directory and sends no cleanup.
		rigtest.Must(t, os.RemoveAll(filepath.Dir(n.Kubelet.TargetPath(pod.Mount))))
		v.AwaitFree()
		if n.Driver.Count(v.Call(rig.Unpublish)) == 0 {
			t.Fatal("the volume was freed without the driver's word")
		}
	})
}

func TestAnUnmountThatLiesKeepsTheToken(t *testing.T) {
	c := on(t, rigtest.Etcd)
	n1, n2, v := c.Node("n1"), c.Node("n2"), c.Volume("data")
	pod, other := n1.Pod("db", v).Start(), n2.Pod("other", v)
	pod.SetRunning(false)
	for _, lie := range []struct {
		method rig.Method
		step   rigtest.Step
	}{{rig.Unpublish, rigtest.Unpublish}, {rig.Unstage, rigtest.Unstage}} {
		n1.Driver.Set(v.Call(lie.method), rig.Lie)
		pod.Refused(lie.step, codes.Aborted, "still mounted")
		other.Refused(rigtest.Mount, codes.Aborted, n1.Name)
		n1.Driver.Set(v.Call(lie.method), nil)
		pod.Do(lie.step)
	}
	other.Start()
}

func TestAPublishThatLiesDoesNotStartThePod(t *testing.T) {
	c := on(t, rigtest.Kube)
	n, v := c.Node("n1"), c.Volume("data")
	n.Driver.Set(v.Call(rig.Publish), rig.Lie)
	pod := n.KnownPod("db", v)
	pod.Refused(rigtest.Mount, codes.Aborted, "nothing is mounted")
	c.AwaitEvent("db", "FenceRefused", "nothing is mounted")
	n.Driver.Set(v.Call(rig.Publish), nil)
	pod.Start().Stop()
	v.AwaitFree()
}

func TestAHungUnpublishHoldsUpNothingElse(t *testing.T) {
	onBothStores(t, func(t *testing.T, c *rigtest.Cluster) {
		n, v, pause := c.Node("n1"), c.Volume("hung"), c.Pause()
		pod := n.Pod("db", v).Start()
		held := pod.AwaitToken()
		pod.SetRunning(false)
		// A filesystem leaves the mount table before its last write.
		n.Driver.Set(v.Call(rig.Unpublish), pause.After)
		outcome := pod.Begin(rigtest.Unmount)
		c.Eventually("the driver hangs", pause.Reached)

		other := c.Volume("other")
		n.Pod("other", other).Start().Stop()
		other.AwaitFree()
		n.AwaitNote(v, lease.NoteReleasing)
		table, err := c.Run("status", "-n", c.Name)
		if c.Kube == nil {
			table, err = c.Run("status")
		}
		if rigtest.Must(t, err); !strings.Contains(table, "releasing since") {
			t.Fatalf("status does not show the release:\n%s", table)
		}
		v.MustBeUnchanged(held)

		pause.Resume()
		rigtest.Must(t, outcome())
		v.AwaitFree()
	})
}

func TestTheProxyUnstagesWhatKubeletForgot(t *testing.T) {
	c := on(t, rigtest.Kube)
	n1, n2, v, pause := c.Node("n1"), c.Node("n2"), c.Volume("data"), c.Pause()
	old, next := n1.Pod("old", v).Start(), n2.Pod("next", v)
	old.SetRunning(false)
	old.Do(rigtest.Unpublish)
	n1.Settle()
	mustNotReachDriver(t, n1, v, rig.Unstage) // While the pod exists, kubelet may publish again.

	n1.Driver.Set(v.Call(rig.Unstage), pause.Before)
	old.Delete()
	c.Eventually("the proxy unstages", pause.Reached)
	next.Refused(rigtest.Mount, codes.Aborted, n1.Name)
	pause.Resume()
	next.Start().Stop()

	// kubelet still thinks it staged, and a publish would hand the pod an empty directory.
	back := n1.Pod("back", v)
	back.Refused(rigtest.Publish, codes.Aborted, "Delete this pod")
	back.Do(rigtest.Unmount)
	back.Start()
}

func TestTheProxyFinishesAFailedUnstageThoughAPodHasComeSince(t *testing.T) {
	c := on(t, rigtest.Kube)
	n, v := c.Node("n1"), c.Volume("data")
	n.Driver.Set(v.Call(rig.Unstage), rig.Fail(status.Error(codes.Internal, "device is busy")))
	forgotten := n.Pod("forgotten", v)
	forgotten.Do(rigtest.Stage)
	forgotten.Delete()
	c.Eventually("the proxy tries to unstage", func() bool { return n.Driver.Count(v.Call(rig.Unstage)) > 0 })

	n.Pod("next", v).Refused(rigtest.Publish, codes.Aborted, "Delete this pod")
	n.Settle()
	n.Driver.Set(v.Call(rig.Unstage), nil)
	// The controller deletes the pod only once its node has let go of the volume.
	v.Await("is free", func(r lease.Volume) bool { return r.Hold == nil })
}

func TestARebootFreesWhatWasMounted(t *testing.T) {
	onBothStores(t, func(t *testing.T, c *rigtest.Cluster) {
		n1, n2, v := c.Node("n1"), c.Node("n2"), c.Volume("data")
		old := n1.Pod("old", v).Start()
		n1.Proxy.Kill()
		ctx, direct := t.Context(), n1.Unfenced()
		rigtest.Must(t, direct.RemoveCgroup(old.Pod), direct.Unmount(ctx, old.Mount))
		n1.Start()
		n2.Pod("next", v).Start()
	})
}

func TestTheProxyWaitsForADriverThatStartsLateOrRestarts(t *testing.T) {
	c := on(t, rigtest.Etcd)
	n, v := c.Machine("n1"), c.Volume("data")
	n.StartAlone()
	pod := n.Pod("db", v)
	if err := pod.Within(time.Second, rigtest.Mount); status.Code(err) != codes.DeadlineExceeded && status.Code(err) != codes.Unavailable {
		t.Fatalf("got %v, want a code after which kubelet retries", err)
	}
	rigtest.Must(t, n.Driver.Start())
	held := pod.Start().AwaitToken()

	n.Driver.Stop()
	n.Settle()
	outcome := pod.Begin(rigtest.Mount)
	rigtest.Must(t, n.Driver.Start(), outcome())
	v.MustBeUnchanged(held)
}
