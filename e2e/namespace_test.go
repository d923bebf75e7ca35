//go:build e2e

package e2e

import (
	"fmt"
	"strings"
	"testing"
	"time"

	meta "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/csi-fence/csi-fence/lease"
)

// patientPromise runs out soon enough for a test, and not because the machine is busy.
var patientPromise = lease.Promise{SelfFenceAfter: 15 * time.Second, WatchdogTimeout: 10 * time.Second}

func TestDeletingTheLeaseNamespace(t *testing.T) {
	t.Parallel()
	s := newSite(t, 2)
	n1, n2 := s.Nodes[0], s.Nodes[1]
	install := func(t *testing.T) {
		s.installController(t, n2)
		s.install(t, s.injected(t, staging, promising(patientPromise, 0)...))
	}
	install(t)
	promised, manual := s.newVolume(t, "promised", staging, ext4, auto), s.newVolume(t, "manual", staging, ext4)
	s.create(t, promised.writerPod("promised", on(n1)))
	s.create(t, manual.writerPod("manual", on(n1)))
	sealed, holder := promised.awaitWriter(t), manual.awaitWriter(t)
	s.create(t, manual.writerPod("waiter", on(n2)))
	s.awaitWaiter(t, "waiter", "manual")

	deleteNamespace := []string{"delete", "namespace", fenceNamespace, "--wait=false"}
	deleteAnyhow := func(t *testing.T) {
		promised.awaitPromise(t)
		s.kubectl(t, "delete", "validatingadmissionpolicybinding", "csi-fence-deletion")
		// Kubernetes empties a namespace in any order. A proxy that sees the cluster's record go while it
		// can still write takes its promise back, and seals nothing. So the worse order is forced here.
		s.kubectl(t, "delete", "-n", fenceNamespace, "rolebindings", "--all")
		eventually(t, "the guard to go", func() error {
			return s.CoreV1().Namespaces().Delete(t.Context(), fenceNamespace, meta.DeleteOptions{})
		})
		eventually(t, "the namespace to be emptied", func() error {
			if left := s.kubectl(t, "get", "-n", fenceNamespace, "rolebindings,secrets", "-o", "name"); left != "" {
				return fmt.Errorf("it has %s", left)
			}
			return nil
		})
		promised.awaitSilence(t)
	}

	step(t, "the chart refuses it", func(t *testing.T) {
		if result := s.Try(t, "", "kubectl", deleteNamespace...); result.Code == 0 || !strings.Contains(result.Stderr, "csi-fence cleanup") {
			t.Fatalf("kubectl delete: %s", result)
		}
	})
	step(t, "without the guard it stops the auto writer, and the commands say what to do", func(t *testing.T) {
		deleteAnyhow(t)
		s.awaitAnswer(t, []string{"mode", "observe"}, 1, "csi-fence restore-namespace")
		s.awaitAnswer(t, []string{"cleanup"}, 1, "csi-fence restore-namespace", "nothing was removed")
	})
	step(t, "restoring and installing resumes that writer, and lets no waiter in", func(t *testing.T) {
		s.fence(t, "restore-namespace")
		install(t)
		promised.awaitWriting(t, sealed)
		s.fence(t, "check", "--wait=1m")
		manual.wantUndisturbed(t, holder)
	})
	step(t, "a record that was kept is handed over", func(t *testing.T) {
		s.delete(t, "manual")
		next := manual.awaitWriter(t, holder)
		manual.awaitHolder(t, next)
		manual.judge(t, holder, next)
	})
	step(t, "after unwrapping instead, cleanup names the frozen pod, and its remedy works", func(t *testing.T) {
		deleteAnyhow(t)
		s.uninject(t, staging)
		result := s.Try(t, "", binary, "cleanup")
		if result.Code != 0 || !containsAll(result.Stderr, []string{"pod default/promised may be left frozen on node n1", "reboot"}) ||
			strings.Contains(result.Stderr, "default/waiter") {
			t.Fatalf("cleanup: %s", result)
		}
		s.wantNoReset(t)
		n1.PowerOff(t)
		n1.Boot(t)
		promised.awaitWriting(t, sealed)
		promised.judge(t, sealed)
		s.kubectl(t, "wait", "--for=delete", "namespace/"+fenceNamespace, "--timeout=2m")
	})
}

// awaitSilence returns once nobody has written for longer than a busy machine would explain.
func (v *volume) awaitSilence(t testing.TB) {
	t.Helper()
	count, since := -1, time.Now()
	eventually(t, "the writer of "+v.name+" to stop", func() error {
		if now := len(v.acknowledged(t)); now != count {
			count, since = now, time.Now()
		}
		if time.Since(since) < noticeablePause {
			return fmt.Errorf("it has made %d writes", count)
		}
		return nil
	})
}
