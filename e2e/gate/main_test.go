// Package gate tests the real proxy, as a process, on real stores. kubelet's calls and the driver's faults are scripted.
package gate

import (
	"testing"

	"github.com/container-storage-interface/spec/lib/go/csi"

	"github.com/csi-fence/csi-fence/e2e/internal/rig"
	"github.com/csi-fence/csi-fence/e2e/internal/rig/rigtest"
	"github.com/csi-fence/csi-fence/fencing"
)

func TestMain(m *testing.M) { rigtest.Main(m) }

func on(t *testing.T, kind rigtest.StoreKind) *rigtest.Cluster {
	t.Helper()
	t.Parallel()
	return rigtest.New(t, kind)
}

func onBothStores(t *testing.T, test func(*testing.T, *rigtest.Cluster)) {
	t.Parallel()
	for _, kind := range []rigtest.StoreKind{rigtest.Kube, rigtest.Etcd} {
		t.Run(string(kind), func(t *testing.T) { test(t, on(t, kind)) })
	}
}

var (
	readWriteMany = rig.Volume{Mode: csi.VolumeCapability_AccessMode_MULTI_NODE_MULTI_WRITER}
	unstaged      = rig.Volume{Unstaged: true}

	// shapes are the ways in which drivers mount.
	shapes = map[string]rig.Volume{"staged": {}, "unstaged": unstaged, "block": {Block: true}}
)

func scope(value string) map[string]string { return map[string]string{fencing.ScopeAnnotation: value} }

func mustNotReachDriver(t *testing.T, n *rigtest.Node, v *rigtest.Volume, methods ...rig.Method) {
	t.Helper()
	for _, method := range methods {
		if count := n.Driver.Count(v.Call(method)); count > 0 {
			t.Fatalf("the driver on %s got %d calls of %s", n.Name, count, method)
		}
	}
}
