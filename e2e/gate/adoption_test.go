package gate

import (
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/csi-fence/csi-fence/e2e/internal/rig"
	"github.com/csi-fence/csi-fence/e2e/internal/rig/rigtest"
	"github.com/csi-fence/csi-fence/lease"
)

func unwrapped(t *testing.T, c *rigtest.Cluster, name string) *rigtest.Node {
	t.Helper()
	n := c.Machine(name)
	rigtest.Must(t, n.Driver.Start())
	return n
}

// startUnfenced starts a pod behind the proxy's back. Its later calls go through the proxy.
func startUnfenced(n *rigtest.Node, name string, v *rigtest.Volume) *rigtest.Pod {
	pod := n.Pod(name, v)
	pod.Kubelet = n.Unfenced()
	pod.Start().Kubelet = n.Kubelet
	return pod
}

func TestMountsFromBeforeTheProxyAreAdopted(t *testing.T) {
	onBothStores(t, func(t *testing.T, c *rigtest.Cluster) {
		n1, n2 := unwrapped(t, c, "n1"), c.Node("n2")
		writers := map[*rigtest.Volume]*rigtest.Pod{}
		for shape, volume := range shapes {
			v := c.Add(rigtest.Volume{Claim: shape, Volume: volume})
			writers[v] = startUnfenced(n1, "writer-"+shape, v)
		}
		n1.Start()
		for v, writer := range writers {
			writer.AwaitToken()
			rival := n2.Pod("rival-"+v.Claim, v)
			rival.Refused(rigtest.Mount, codes.Aborted, writer.Name)
			n1.Pod("local-"+v.Claim, v).Refused(rigtest.Publish, codes.Aborted, writer.Name)
			mustNotReachDriver(t, n1, v, rig.Unpublish, rig.Unstage)
			writer.Stop()
			rival.Start()
		}
	})
}

func TestTwoWritersFoundAtAdoptionAreReportedAndLeftRunning(t *testing.T) {
	c := on(t, rigtest.Kube)
	n1, n2 := unwrapped(t, c, "n1"), unwrapped(t, c, "n2")
	near, far := c.Add(rigtest.Volume{Claim: "near", Overlaps: true}), c.Add(rigtest.Volume{Claim: "far", Overlaps: true})
	pods := []*rigtest.Pod{startUnfenced(n1, "a", near), startUnfenced(n1, "b", near), startUnfenced(n1, "c", far), startUnfenced(n2, "d", far)}
	n1.Start()
	pods[2].AwaitToken()
	n2.Start()

	n1.AwaitNote(near, lease.NoteTwoWriters, "/a", "/b")
	n2.AwaitNote(far, lease.NoteTwoWriters, "/c", "/d")
	c.AwaitEvent("near", "FenceTwoWriters")
	c.AwaitEvent("d", "FenceTwoWriters", "stop one of them")
	for _, pod := range pods {
		pod.Do(rigtest.Mount) // As kubelet does when it restarts.
	}
	for _, n := range []*rigtest.Node{n1, n2} {
		markers, err := fs.Glob(os.DirFS(n.Dir), "seals/v1/*")
		rigtest.Must(t, err)
		// A slow disk spills the journal to the same directory.
		if markers = slices.DeleteFunc(markers, func(path string) bool { return path == "seals/v1/journals" }); len(markers) > 0 {
			t.Fatalf("%s has sealed something: %v", n.Name, markers)
		}
	}

	pods[0].SetRunning(false)
	pods[0].Do(rigtest.Unpublish)
	pods[2].Stop()
	pods[1].AwaitToken()
	pods[3].AwaitToken()
	for _, n := range []*rigtest.Node{n1, n2} {
		n.Await("has nothing to report", func(r lease.Node) bool { return len(r.Notes) == 0 })
	}
}

func TestANodeThatFindsItsVolumeTakenSealsForGood(t *testing.T) {
	c := on(t, rigtest.Kube)
	n1, n2, v := c.Node("n1"), c.Node("n2"), c.Add(rigtest.Volume{Claim: "data", Overlaps: true})
	old := n1.Pod("old", v).Start()
	kubepods := filepath.Join(n1.Kubelet.Cgroups, "kubepods")
	freeze, kill := filepath.Join(kubepods, "pod"+string(old.Pod), "cgroup.freeze"), filepath.Join(kubepods, "pod"+string(old.Pod), "cgroup.kill")
	for _, control := range []string{filepath.Join(kubepods, "cgroup.kill"), freeze, kill} {
		rigtest.Must(t, os.WriteFile(control, nil, 0o600))
	}

	// An operator says that the node is off, and is wrong.
	n1.Tap.Partition()
	held := old.AwaitToken()
	_, err := lease.Put(t.Context(), c.Store, held.Released(lease.Grounds{Evidence: lease.EvidenceOperator}, held.Hold.Since))
	rigtest.Must(t, err)
	moved := n2.Pod("next", v).Start().AwaitToken()
	n1.Tap.Heal()

	c.Eventually("the old pod is frozen and killed", func() bool { return readFile(t, freeze) == "1" && readFile(t, kill) == "1" })
	c.AwaitEvent("old", "FenceSealed", "never becomes writable again")
	old.Refused(rigtest.Publish, codes.Aborted, "was taken")
	err = n1.Kubelet.Call(func(node csi.NodeClient) error {
		_, err := node.NodeExpandVolume(t.Context(), &csi.NodeExpandVolumeRequest{VolumeId: v.ID, VolumePath: n1.Kubelet.TargetPath(old.Mount)})
		return err
	})
	if mustNotReachDriver(t, n1, v, rig.Expand); status.Code(err) != codes.Aborted {
		t.Fatalf("an expansion got %v, want Aborted", err)
	}

	old.Stop()
	n1.Await("has nothing to report", func(r lease.Node) bool { return len(r.Notes)+len(r.Lost) == 0 })
	v.MustBeUnchanged(moved)
}
