package agent

import (
	"testing"

	"github.com/csi-fence/csi-fence/fencing/internal/sim"
	"github.com/csi-fence/csi-fence/lease"
)

// Each further kind of schedule gets a tenth as many schedules again.
func furtherSchedules() uint64 { return max(1, *simSchedules/10) }

func TestSimulatedFaultsBreakNoGuaranteeUnderDetach(t *testing.T) {
	exploreAtRandom(t, sim.RandomDetach, furtherSchedules(),
		sim.Released(lease.EvidenceDetached), sim.Released(lease.EvidencePromiseRanOut), sim.AttachBarred, sim.BackInTime)
}

func TestSimulatedOutagesStopNoDetachWriter(t *testing.T) {
	wantAlways(t, explore(t, sim.DetachOutlastsOutages, scriptedSchedules), sim.Released(lease.EvidenceDetached))
}

func TestSimulatedDetachThatHangsMovesNothing(t *testing.T) {
	wantAlways(t, explore(t, sim.DetachHangs, scriptedSchedules), sim.Released(lease.EvidenceDetached))
}

func TestSimulatedFaultsBreakNoGuaranteeWithWitnesses(t *testing.T) {
	exploreAtRandom(t, sim.RandomWitnessed, furtherSchedules(), sim.WitnessAsked, sim.Consented, sim.Resumed, sim.WatchdogReset)
}

func TestSimulatedOutagesStopNoWitnessedWriter(t *testing.T) {
	wantAlways(t, explore(t, sim.WitnessesOutlastOutages, scriptedSchedules), sim.Consented)
}

func TestSimulatedNodeThatIsCutOffWithAWitnessKeepsWriting(t *testing.T) {
	wantAlways(t, explore(t, sim.CutOffWithAWitness, scriptedSchedules), sim.Consented)
}

func TestSimulatedVouchCountsFromItsRequest(t *testing.T) {
	wantAlways(t, explore(t, sim.LateVouch, scriptedSchedules), sim.Consented)
}

func TestSimulatedConsentIsForOneHeartbeatAndForGood(t *testing.T) {
	const schedules = 2 * scriptedSchedules
	if moved := explore(t, sim.WitnessesTakeTurns, schedules)[sim.Consented]; *simSeed == 0 && (moved == 0 || moved == schedules) {
		t.Errorf("the volume moved in %d of %d schedules, so one half of the script never ran", moved, schedules)
	}
}

func TestSimulatedChangeOfWitnessesNeedsBothSets(t *testing.T) {
	wantAlways(t, explore(t, sim.CutOffWhileChangingWitnesses, scriptedSchedules), sim.Consented)
}

// These keep their meaning only as long as sim.RandomWitnessed draws as it does.
func TestSimulatedWitnessedSchedulesThatOnceFailed(t *testing.T) {
	for seed, what := range map[uint64]string{
		5885: "a force-deleted proxy whose watch on the pods breaks", 8377: "the same, in a group",
		45034: "a shutdown that unmounts a share while its flush hangs",
	} {
		if outcome := simulate(t, sim.RandomWitnessed, seed); outcome.Violation != "" {
			t.Errorf("seed %d, %s: %s", seed, what, outcome.Violation)
		}
	}
}
