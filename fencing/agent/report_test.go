package agent

import (
	"log/slog"
	"testing"
	"time"

	"github.com/csi-fence/csi-fence/fencing/internal/rules"
	"github.com/csi-fence/csi-fence/lease"
)

// stalledJournal is a disk whose syncs hang.
type stalledJournal struct {
	journalPort
	stalled, resume chan struct{}
}

func (j stalledJournal) Save(rules.Entry) error {
	close(j.stalled)
	<-j.resume
	return nil
}

func TestAStalledSyncDoesNotHoldUpTheHeartbeat(t *testing.T) {
	a, err := New(t.Context(), Config{
		Node: "n1", StateDir: t.TempDir(), SealDir: t.TempDir(), HostProc: "/proc", Log: slog.New(slog.DiscardHandler),
		Promise: lease.Promise{SelfFenceAfter: time.Second, WatchdogTimeout: time.Second}, HeartbeatInterval: time.Second, ReconcileInterval: time.Second,
	})
	if err != nil {
		t.Fatal(err)
	}
	defer a.Close()
	disk := stalledJournal{a.journal, make(chan struct{}), make(chan struct{})}
	defer close(disk.resume)
	a.journal = disk
	go a.update(a.use("volume-a"), func(e rules.Entry) rules.Entry { return e.With(rules.Mount{Path: "/k/staging"}) })
	<-disk.stalled

	reported := make(chan lease.Node, 1)
	go func() { reported <- a.report(false) }()
	select {
	case <-reported:
	case <-time.After(time.Minute):
		t.Fatal("the heartbeat's report is waiting for the disk")
	}
}
