package agent

import (
	"testing"

	"github.com/csi-fence/csi-fence/fencing/internal/sim"
	"github.com/csi-fence/csi-fence/lease"
)

func TestSimulatedFaultsBreakNoGuaranteeWithEdits(t *testing.T) {
	exploreAtRandom(t, sim.RandomWithEdits, furtherSchedules(), sim.PolicyChanged, sim.Restaged, sim.Resumed, sim.Released(lease.EvidencePromiseRanOut))
}

func TestSimulatedEditsApplyToARunningWriter(t *testing.T) {
	for name, script := range map[string]sim.Script{"failover": sim.FailoverIsEdited, "scope": sim.ScopeIsEdited} {
		t.Run(name, func(t *testing.T) { wantAlways(t, explore(t, script, scriptedSchedules), sim.PolicyChanged) })
	}
}

func TestSimulatedWritersAreServedInAboutTheirOrder(t *testing.T) {
	if reached := explore(t, sim.TenReplicas, scriptedSchedules); reached[sim.Restaged] == 0 || reached[sim.PodEvicted] > 0 {
		t.Errorf("want staged volumes to change nodes with no pod deleted: %v", reached)
	}
}

func TestSimulatedTurnsOutlastAnErraticDriver(t *testing.T) {
	if reached := explore(t, sim.TurnsWithAnErraticDriver, 10*scriptedSchedules); reached[sim.Restaged] == 0 {
		t.Errorf("no stage was replayed: %v", reached)
	}
}

func TestSimulatedReplacementGoesBeforeAWaitingReader(t *testing.T) {
	wantOnly(t, explore(t, sim.ReaderWaitsElsewhere, scriptedSchedules), sim.Released(lease.EvidenceUnmounted))
}

func TestSimulatedReaderDoesNotWaitForAWriterThatWaitsForIt(t *testing.T) {
	wantOnly(t, explore(t, sim.ReaderHasWhatTheWriterLacks, scriptedSchedules), sim.Released(lease.EvidenceUnmounted))
}

func TestSimulatedWriterBehindAReaderDoesNotStarve(t *testing.T) {
	wantOnly(t, explore(t, sim.WriterWaitsBehindAReader, scriptedSchedules), sim.Released(lease.EvidenceUnmounted), sim.MountReclaimed, sim.Restaged)
}

func TestSimulatedWaiterThatHasGoneHoldsUpNobody(t *testing.T) {
	wantAlways(t, explore(t, sim.WaiterGoesAway, scriptedSchedules), sim.Released(lease.EvidenceUnmounted))
}

func TestSimulatedPodsWithSeveralVolumesFormNoCycle(t *testing.T) {
	if reached := explore(t, sim.SixPodsOnThreeVolumes, 10*scriptedSchedules); reached[sim.PodEvicted] > 0 {
		t.Errorf("a pod was deleted in %d schedules", reached[sim.PodEvicted])
	}
}
