package rules

import (
	"strings"
	"testing"
	"time"

	"github.com/csi-fence/csi-fence/lease"
)

func onDisk(m Mount) Mount {
	return with(m, func(m *Mount) { m.Backing = Backing{Boot: "1", Device: "8:0"} })
}

func TestAFilesystemThatOutlivesItsLastPathKeepsTheHold(t *testing.T) {
	stage, target := onDisk(staging), onDisk(writer("a"))
	open := MountStatus{Pod: PodGone, Open: true}
	e := entry(manual, 5, stage, target).Inspected(target, open, time.Time{})
	if _, kept := e.Mount(target.Path); kept {
		t.Fatal("a target was kept for a filesystem that its staging path keeps open")
	}
	e = e.Inspected(stage, open, time.Time{})
	stage, kept := e.KeptOpen()
	if !kept || !e.Holds() {
		t.Fatalf("got %+v", e)
	}
	if refusal, _ := Screen(e, Want{Mount: staging}, false, me).(Refuse); !refusal.KeptOpen {
		t.Error("it could be mounted a second time on its own node")
	}
	opener := Opener{PID: 7, Command: "drain", Pod: podNamed("upgrade")}
	if detail := Releasing(stage, UndoFailures{}, []Opener{opener}); !strings.Contains(detail, `process 7 ("drain") of pod db/upgrade`) {
		t.Errorf("the note is %q", detail)
	}
	if e = e.Inspected(stage, MountStatus{Pod: PodGone}, time.Time{}); e.NeedsHold() {
		t.Errorf("once it is closed: got %+v", e)
	}
}

// A driver's daemon may have the device open until the unstage, which kubelet does not send while a pod wants the volume.
func TestARawDeviceThatIsStillStagedIsFollowedThroughItsStagingPath(t *testing.T) {
	device, open := Backing{Boot: "boot-1", Device: "43:0", Type: RawBlock}, MountStatus{Pod: PodGone, Open: true}
	stage := Mount{Path: "/staging", State: Prepared}
	target := Mount{Path: "/target", Pod: lease.Pod{UID: "old"}, State: Unmounted, Backing: device}
	e := entry(manual, 5, stage, target).Inspected(target, open, time.Time{})
	if refusal, refused := crowded(e, Want{Mount: Mount{Path: "/next", Pod: lease.Pod{UID: "next"}}}); refused {
		t.Errorf("the next pod gets %+v", refusal)
	}
	e = e.Moved(stage.Path, Unmounted, time.Time{})
	stage, _ = e.Mount(stage.Path)
	if m, keptOpen := e.Inspected(stage, open, time.Time{}).KeptOpen(); !keptOpen || m.Backing != device {
		t.Errorf("after the unstage the entry is %+v", e)
	}
}

func TestOnlyAnEntryWithNothingFromThisBootIsEndedByAReboot(t *testing.T) {
	old := Mount{Path: "/staging", State: Prepared, Boot: "boot-1"}
	for boot, want := range map[string]bool{"boot-1": true, "boot-2": false, "": false} {
		if got := entry(manual, 5, old, Mount{Path: "/other", State: Mounted, Boot: boot}).EndedByReboot("boot-2"); got != want {
			t.Errorf("with a mount of %q: got %t", boot, got)
		}
	}
}

func TestAMountIsAbandonedOnlyWhenNothingCanComeOfIt(t *testing.T) {
	m := with(in(Unmounting, staging), func(m *Mount) { m.Boot = "1" })
	held, gone, often := entry(manual, 5, m), MountStatus{Pod: PodGone}, UndoFailures{Count: 3}
	for name, c := range map[string]struct {
		entry    Entry
		seen     MountStatus
		failures UndoFailures
		boot     string
		is       bool
	}{
		"after a reboot":                {held, gone, often, "2", true},
		"of a lost volume":              {held.Sealed(SealLost), gone, often, "1", true},
		"the driver may still be at it": {held, gone, often, "1", false},
		"nor while a seal waits for it": {held.Sealed(SealShut), gone, often, "1", false},
		"the driver gets its chance":    {held, gone, UndoFailures{Count: 2}, "2", false},
		"it is mounted":                 {held.Sealed(SealLost), MountStatus{Pod: PodGone, Present: true}, often, "1", false},
		"it is open":                    {held.Sealed(SealLost), MountStatus{Pod: PodGone, Open: true}, often, "1", false},
		"a seal is flushing the volume": {held.Sealed(SealPromise), MountStatus{Pod: PodGone, Flushing: true}, often, "2", false},
	} {
		if got := MayAbandon(c.entry, m, c.seen, c.failures, c.boot); got != c.is {
			t.Errorf("%s: got %t", name, got)
		}
	}
}

func TestRequestsToSeal(t *testing.T) {
	running := entry(byNode, 5, writer("a"))
	asked := func(evidence lease.Evidence) lease.Volume {
		return heldOn("n1", byNode, 5, "").AskedToSeal(lease.Grounds{Evidence: evidence})
	}
	dropped := func(step Step) (hold lease.Hold, ok bool) {
		if write, isWrite := step.(Write); isWrite && write.Next.Hold != nil {
			return *write.Next.Hold, write.Next.Hold.Seal == nil
		}
		return hold, false
	}

	btrfs := with(running, func(e *Entry) { e.Unsealable = true })
	if hold, ok := dropped(Settle(btrfs, asked(lease.EvidenceOperator), false, me)); !ok || hold.SealDeclined != lease.ObstacleUnsealable {
		t.Errorf("an operator's, for a volume that cannot be sealed: got %+v", hold)
	}
	knowsBetter := with(me, func(s *Self) { s.Pods = []Pod{podOn("n1", "a")} })
	if _, ok := dropped(Settle(running, asked(lease.EvidenceSealed), false, knowsBetter)); !ok {
		t.Error("the controller's stopped a pod that is wanted")
	}
	if got := Settle(running, asked(lease.EvidenceOperator), false, knowsBetter); got != (Raise{Seal: SealAsked}) {
		t.Errorf("an operator's, for a pod that is wanted: got %+v", got)
	}

	cancelled, sealed := heldOn("n1", byNode, 5, ""), running.Sealed(SealAsked)
	write, _ := Settle(sealed, cancelled, true, me).(Write)
	if write.Next.Hold == nil || write.Written(sealed, me).Seal != Unsealed {
		t.Errorf("one that was cancelled: got %+v", write)
	}
	if write.Written(sealed.Sealed(SealShut), me).Seal != SealShut {
		t.Error("a cancellation lifted the seal of a volume that was shut down meanwhile")
	}
}
