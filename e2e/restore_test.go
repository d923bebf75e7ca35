//go:build e2e

package e2e

import (
	"testing"

	"golang.org/x/sys/unix"

	"github.com/csi-fence/csi-fence/e2e/internal/writelog"
)

// The steps are those of "Restoring etcd" in docs/node-loss.md. The pods go back in time together with the records.
func TestRestoringTheAPIServersEtcd(t *testing.T) {
	t.Parallel()
	s := newSite(t, 2)
	n1, n2 := s.Nodes[0], s.Nodes[1]
	s.installController(t, n2)
	s.install(t, s.injected(t, staging, "--proxy-arg="+quickHeartbeat))
	steady, moved := s.newVolume(t, "steady", staging, ext4), s.newVolume(t, "moved", staging, ext4)
	s.create(t, steady.writerPod("steady", on(n1)))
	s.create(t, moved.writerPod("old", on(n1)))
	undisturbed, old := steady.awaitWriter(t), moved.awaitWriter(t)

	restore := s.SnapshotAPI(t)
	s.delete(t, old.Pod)
	s.create(t, moved.writerPod("new", on(n2), writerFlag("--stubborn"), grace(5)))
	current := moved.awaitWriter(t, old)
	token := moved.awaitHolder(t, current).Token

	s.StopAPI()
	for _, node := range s.Nodes {
		node.StopKubelet(t)
	}
	n2.Signal(t, unix.SIGKILL, "/csi-fence", "controller")
	restore(t)
	s.StartAPIServers(t)
	s.fence(t, "check", "--without-controller", "--wait", "2m")
	if hold := moved.record(t); hold.Hold == nil || string(hold.Hold.Writer.UID) != current.UID || hold.Token < token {
		t.Fatalf("check is safe while the record has %+v and token %d, and not %s and token %d", hold.Hold, hold.Token, current, token)
	}
	s.StartManagers(t)
	for _, node := range s.Nodes {
		node.StartKubelet(t)
	}

	// The restored cluster has the old pod again, and has never heard of the new one.
	moved.awaitWriting(t, old)
	acknowledged := moved.acknowledged(t)
	moved.wantTurns(t, acknowledged, []writelog.Writer{old, current, old})
	if lost := writelog.Lost(moved.stored(t), acknowledged); len(lost) > 0 {
		t.Errorf("%d acknowledged writes are lost", len(lost))
	}
	steady.wantUndisturbed(t, undisturbed)
}
