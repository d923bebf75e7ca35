package agent

import (
	"slices"
	"syscall"
	"testing"
	"time"

	"github.com/csi-fence/csi-fence/fencing/internal/host"
	"github.com/csi-fence/csi-fence/fencing/internal/rules"
	"github.com/csi-fence/csi-fence/lease"
)

const hungReader lease.PodUID = "reader"

// busyMachine refuses a number of remounts, and has a reader that cannot die.
type busyMachine struct {
	machinePort
	now             rules.Instant
	refusals, kills int
	frozen          bool
}

func (m *busyMachine) Now() rules.Instant         { return m.now }
func (*busyMachine) Mounted(string) (bool, error) { return true, nil }

func (m *busyMachine) Stop(v host.Volume) error {
	if m.frozen = slices.Contains(v.Writers, hungReader); !m.frozen {
		return nil
	}
	m.kills++
	return host.ErrStillRunning
}

func (m *busyMachine) Quiesce(host.Volume) error {
	if m.refusals--; m.refusals >= 0 {
		return syscall.EBUSY
	}
	return nil
}

func TestABusyFilesystemCostsItsReadersOneKillAtMost(t *testing.T) {
	sealed := rules.Entry{
		Policy: lease.Policy{Scope: lease.ScopePod, Failover: lease.FailoverAuto}, Token: 1, Seal: rules.SealPromise,
		Mounts: []rules.Mount{{Path: "target", Pod: lease.Pod{UID: hungReader}, ReadOnly: true, State: rules.Mounted}},
	}
	for refusals, wantKills := range map[int]int{0: 0, 2: 0, 3: 1, 50: 1} {
		a, machine := idleAgent(t, lease.ModeEnforce), &busyMachine{now: rules.Instant(time.Hour), refusals: refusals}
		a.machine = machine
		var progress sealProgress
		for range refusals + 1 {
			progress = a.workOnSeal(sealed, progress)
			machine.now = machine.now.Add(killEvery)
		}
		if !progress.confirmed || machine.kills != wantKills || machine.frozen {
			t.Errorf("after %d refusals: confirmed %t, %d kills (want %d), frozen %t", refusals, progress.confirmed, machine.kills, wantKills, machine.frozen)
		}
	}
}
