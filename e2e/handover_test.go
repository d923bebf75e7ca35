//go:build e2e

package e2e

import (
	"testing"

	"github.com/csi-fence/csi-fence/e2e/internal/writelog"
	"github.com/csi-fence/csi-fence/lease"
)

// A ReplicaSet replaces a pod as soon as it is deleted, whatever the strategy, and PostgreSQL serves open sessions after SIGTERM.
func TestDeletingAPostgreSQLPod(t *testing.T) {
	t.Parallel()
	s := newSite(t, 1)
	s.createFenceNamespace(t)
	s.install(t, s.manifest(t, unfenced), s.injected(t, staging))

	deleteUnderLoad := func(t *testing.T, d driver) (*load, writelog.Writer) {
		v := s.newVolume(t, "pg-"+d.Name, d, ext4)
		s.deployOne(t, v.postgresPod(grace(300)))
		load := v.startLoad(t)
		old := load.awaitRows(t, 20)
		t.Logf("deleting %s, which has a session open", old.Pod)
		s.delete(t, old.Pod)
		return load, old
	}

	t.Run("unfenced, two servers run and rows are lost", func(t *testing.T) {
		load, old := deleteUnderLoad(t, unfenced)
		replacement := load.awaitRows(t, 40, old)
		load.awaitRows(t, 20, replacement)
		t.Logf("%s and %s both take rows", old.Pod, replacement.Pod)

		stored, acknowledged := load.finish(t, replacement)
		lost := len(writelog.Lost(stored, acknowledged))
		t.Logf("%d rows acknowledged, %d of them lost", len(acknowledged), lost)
		if lost == 0 {
			t.Error("the control lost nothing, so the fenced run shows nothing")
		}
	})

	t.Run("fenced, the replacement waits and has every row", func(t *testing.T) {
		load, old := deleteUnderLoad(t, staging)
		waiter := s.awaitWaiter(t, load.volume.name, old.Pod)
		t.Logf("%s waits\n%s", waiter.Name, s.fence(t, "status", load.volume.name))
		load.awaitRows(t, 60)
		load.hangUp(old)

		load.judge(t, old, load.awaitRows(t, 40, old))
		load.volume.wantEvidence(t, lease.EvidenceUnmounted)
	})
}
