package gate

import (
	"bytes"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"google.golang.org/grpc/codes"

	"github.com/csi-fence/csi-fence/e2e/internal/rig"
	"github.com/csi-fence/csi-fence/e2e/internal/rig/rigtest"
	"github.com/csi-fence/csi-fence/lease"
)

func waitersFile(n *rigtest.Node) string { return filepath.Join(n.StateDir, "waiters.json") }

func isWaiting(note lease.Note) bool { return note.Kind == lease.NoteWaiting }

func TestAWaitOutlivesARestartOfTheProxy(t *testing.T) {
	c := on(t, rigtest.Kube)
	n, v := c.Node("n1"), c.Add(rigtest.Volume{Claim: "data", Volume: unstaged})
	holder, waiter := n.Pod("holder", v).Start(), n.KnownPod("waiter", v)
	waiter.Refused(rigtest.Publish, codes.Aborted)
	before := n.Await("lists the waiter", func(r lease.Node) bool { return slices.ContainsFunc(r.Notes, isWaiting) })
	c.Eventually("the wait is journalled", func() bool {
		saved, _ := os.ReadFile(waitersFile(n)) // It may not be there yet.
		return bytes.Contains(saved, []byte(waiter.Name))
	})

	n.Restart()
	n.Settle()
	wantSameWait := func() {
		t.Helper()
		first, notes := before.Notes[slices.IndexFunc(before.Notes, isWaiting)], n.Record().Notes
		if i := slices.IndexFunc(notes, isWaiting); i < 0 || notes[i].Pod != first.Pod || !notes[i].Since.Equal(first.Since) {
			t.Fatalf("got %+v, want %+v", notes, first)
		}
	}
	wantSameWait()
	waiter.Refused(rigtest.Publish, codes.Aborted)
	n.Settle()
	wantSameWait()

	// Some drivers tear down the whole volume for any unpublish.
	n.Restart()
	waiter.Do(rigtest.Unpublish)
	if mustNotReachDriver(t, n, v, rig.Unpublish); !holder.Mounted() {
		t.Fatal("the holder lost its mount")
	}
	n.Await("lists no waiter", func(r lease.Node) bool { return !slices.ContainsFunc(r.Notes, isWaiting) })
}

func TestAnUnreadableListOfWaitersStopsNoMount(t *testing.T) {
	for name, file := range map[string]struct {
		content string
		kept    bool
	}{"torn": {`{"format":1,"crc`, false}, "newer": {`{"format":2}`, true}} {
		t.Run(name, func(t *testing.T) {
			c := on(t, rigtest.Etcd)
			n, v := c.Node("n1"), c.Volume("data")
			n.Proxy.Kill()
			rigtest.Must(t, os.WriteFile(waitersFile(n), []byte(file.content), 0o600))
			n.Start()
			n.Pod("holder", v).Start()
			n.Pod("waiter", v).Refused(rigtest.Publish, codes.Aborted)
			n.AwaitNote(v, lease.NoteWaiting)
			n.Settle()
			c.Eventually("only a torn file is replaced", func() bool {
				saved, err := os.ReadFile(waitersFile(n))
				return err == nil && (string(saved) == file.content) == file.kept
			})
		})
	}
}
