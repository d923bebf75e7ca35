package gate

import (
	"testing"

	"golang.org/x/sys/unix"
	"google.golang.org/grpc/codes"

	"github.com/csi-fence/csi-fence/e2e/internal/rig"
	"github.com/csi-fence/csi-fence/e2e/internal/rig/rigtest"
)

// A limit of 0 bytes on the proxy's files fails its writes as a full disk does, and needs no root.
func TestAFullDiskStopsOnlyNewWriters(t *testing.T) {
	c := on(t, rigtest.Etcd)
	n1, n2 := c.Node("n1"), c.Node("n2")
	kept, leaving, fresh := c.Volume("kept"), c.Volume("leaving"), c.Volume("fresh")
	writer, leaver, newcomer := n1.Pod("writer", kept).Start(), n1.Pod("leaver", leaving).Start(), n1.Pod("newcomer", fresh)
	held := writer.AwaitToken()

	var roomy unix.Rlimit
	rigtest.Must(t, unix.Prlimit(n1.Proxy.Pid, unix.RLIMIT_FSIZE, nil, &roomy))
	rigtest.Must(t, unix.Prlimit(n1.Proxy.Pid, unix.RLIMIT_FSIZE, &unix.Rlimit{Max: roomy.Max}, nil))
	newcomer.Refused(rigtest.Mount, codes.Unavailable, "write the journal", n1.StateDir)
	mustNotReachDriver(t, n1, fresh, rig.Stage)
	if record := fresh.Record(); record.Revision != "" {
		t.Fatalf("the store heard of a mount that the journal does not have: %+v", record)
	}
	writer.Do(rigtest.Mount)
	leaver.Stop()
	successor := n2.Pod("successor", leaving).Start()

	// The journal still shows the volume that has left, and the next proxy must not act on that.
	n1.Restart()
	newcomer.Start()
	n1.Settle()
	successor.AwaitToken()
	kept.MustBeUnchanged(held)
}
