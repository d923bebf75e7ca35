package agent

import (
	"flag"
	"fmt"
	"maps"
	"runtime"
	"runtime/debug"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/csi-fence/csi-fence/fencing/internal/sim"
	"github.com/csi-fence/csi-fence/fencing/internal/sim/invariants"
	"github.com/csi-fence/csi-fence/lease"
)

var (
	simSchedules = flag.Uint64("sim.schedules", 300, "how many random schedules to run")
	simFirst     = flag.Uint64("sim.first", 1, "the seed of the first schedule")
	simSeed      = flag.Uint64("sim.seed", 0, "run this one schedule, and print its whole trace with logs and journals")
	simFailures  = flag.Int64("sim.failures", 1, "stop after this many schedules have failed")
	simOnly      = flag.String("sim.only", "", "count only the violations that start with this")
)

const (
	shortTrace = 50
	// schedulesPerSituation is how rare a situation may be.
	schedulesPerSituation = 300
	scriptedSchedules     = 5
)

func simulatedAgent(p sim.Ports) (sim.Agent, error) {
	io := ports{store: p.Store, journal: p.Journal, machine: p.Machine, driver: p.Driver, cluster: p.Cluster, listen: p.Listen, wallClock: p.WallClock}
	promised, _, _ := p.Journal.Promise()
	witness, _, _ := p.Journal.Witness()
	io.volumeStepped, io.promiseStepped = invariants.Volumes(p.Violate), invariants.Promise(promised, witness, p.Violate)
	return newAgent(Config{
		Node: p.Node, Pod: p.Pod, Mode: lease.ModeEnforce, Promise: p.Promise, WitnessAddress: p.WitnessAddress,
		HeartbeatInterval: 3 * time.Second, ReconcileInterval: 3 * time.Second, Log: p.Log,
	}, io)
}

func simulate(t *testing.T, script sim.Script, seed uint64) (outcome sim.Outcome) {
	synctest.Test(t, func(*testing.T) { outcome = sim.Run(script, seed, simulatedAgent, *simSeed != 0, *simOnly) })
	return outcome
}

func traceText(events []sim.Event) string {
	var text strings.Builder
	for _, event := range events {
		fmt.Fprintln(&text, event)
	}
	return text.String()
}

// explore runs a script under many seeds, and returns in how many of them each situation came about.
func explore(t *testing.T, script sim.Script, schedules uint64) map[sim.Situation]uint64 {
	first, workers := *simFirst, runtime.GOMAXPROCS(0)
	if *simSeed != 0 {
		first, schedules = *simSeed, 1
	}
	var started atomic.Uint64
	var failures atomic.Int64
	var mu sync.Mutex
	reached := map[sim.Situation]uint64{}
	var running sync.WaitGroup
	for range workers {
		running.Go(func() {
			for i := started.Add(1); i <= schedules && failures.Load() < *simFailures; i = started.Add(1) {
				seed := first + i - 1
				outcome := simulate(t, script, seed)
				trace := outcome.Trace
				if *simSeed == 0 {
					trace = trace[max(0, len(trace)-shortTrace):]
				}
				if outcome.Violation != "" {
					failures.Add(1)
					t.Errorf("seed %d: %s\n%sFor all of it: go test ./fencing/agent -v -run '^%s$' -sim.seed %[1]d", seed, outcome.Violation, traceText(trace), t.Name())
				} else if *simSeed != 0 {
					t.Log("\n" + traceText(trace))
				}
				mu.Lock()
				for situation := range outcome.Reached {
					reached[situation]++
				}
				mu.Unlock()
			}
		})
	}
	running.Wait()
	return reached
}

// exploreAtRandom fails if too few schedules reach one of the situations.
func exploreAtRandom(t *testing.T, script sim.Script, schedules uint64, situations ...sim.Situation) {
	// Nothing outlives its schedule, so the heap stays small, and collecting it as often as by default only costs time.
	defer debug.SetGCPercent(debug.SetGCPercent(800))
	reached := explore(t, script, schedules)
	if t.Failed() || *simSeed != 0 {
		return
	}
	for _, situation := range situations {
		t.Logf("%7d of %d: %s", reached[situation], schedules, situation)
		if reached[situation] < schedules/schedulesPerSituation {
			t.Errorf("too few schedules got as far as this to show anything: %s", situation)
		}
	}
}

func TestSimulatedFaultsBreakNoGuarantee(t *testing.T) {
	exploreAtRandom(t, sim.Random, *simSchedules,
		sim.WriterSealed, sim.Resumed, sim.ShutDown, sim.WatchdogReset, sim.MountReclaimed, sim.CycleBroken, sim.PodEvicted,
		sim.LateWriteLanded, sim.LateWriteRefused, sim.KeptOpen, sim.LeftSealed, sim.SlowSync,
		sim.Released(lease.EvidenceUnmounted), sim.Released(lease.EvidenceSealed), sim.Released(lease.EvidencePromiseRanOut),
		sim.Released(lease.EvidenceDeclaredDead), sim.Released(lease.EvidenceOperator))
}

func wantOnly(t *testing.T, reached map[sim.Situation]uint64, always ...sim.Situation) {
	t.Helper()
	want := map[sim.Situation]uint64{}
	for _, situation := range always {
		want[situation] = scriptedSchedules
	}
	if *simSeed == 0 && !maps.Equal(reached, want) {
		t.Errorf("the schedules reached %v, want %v", reached, want)
	}
}

func wantAlways(t *testing.T, reached map[sim.Situation]uint64, always ...sim.Situation) {
	t.Helper()
	for _, situation := range always {
		if *simSeed == 0 && reached[situation] != scriptedSchedules {
			t.Errorf("only %d schedules got as far as this: %s", reached[situation], situation)
		}
	}
}

func TestSimulatedClockStepsSealNothingAndShrinkNoToken(t *testing.T) {
	wantOnly(t, explore(t, sim.ClockSteps, scriptedSchedules), sim.Released(lease.EvidenceUnmounted))
}

func TestSimulatedOutageOfTenMinutesDisturbsNoManualWriter(t *testing.T) {
	reached := explore(t, sim.LongOutage, scriptedSchedules)
	// Heartbeats that the outage held up arrive when it ends.
	delete(reached, sim.LateWriteLanded)
	delete(reached, sim.LateWriteRefused)
	wantOnly(t, reached, sim.Released(lease.EvidenceUnmounted))
}

func TestSimulatedReleaseThatArrivesAfterTheMoveDoesNothing(t *testing.T) {
	wantAlways(t, explore(t, sim.LateRelease, scriptedSchedules), sim.Released(lease.EvidencePromiseRanOut), sim.LateWriteRefused)
}

func TestSimulatedRestartLiftsNoSealThatAFullDiskMissed(t *testing.T) {
	wantAlways(t, explore(t, sim.RestartAfterAnUnsavedSeal, scriptedSchedules), sim.Released(lease.EvidenceOperator))
}

func TestSimulatedRestartsOnAFullDiskStopNoWriter(t *testing.T) {
	wantOnly(t, explore(t, sim.RestartsOnAFullDisk, scriptedSchedules), sim.Released(lease.EvidenceUnmounted))
}

func TestSimulatedDiskThatHangsAtTheDeadlineResetsNoNode(t *testing.T) {
	reached := explore(t, sim.DiskHangsAtTheDeadline, scriptedSchedules)
	wantAlways(t, reached, sim.SlowSync, sim.WriterSealed, sim.Resumed)
}

func TestSimulatedDiskThatHangsStopsNoWriter(t *testing.T) {
	wantOnly(t, explore(t, sim.DiskHangsUnderAPromise, scriptedSchedules), sim.SlowSync, sim.Released(lease.EvidenceUnmounted))
}

func TestSimulatedProxyDisarmsTheWatchdogThatItInherits(t *testing.T) {
	wantAlways(t, explore(t, sim.CrashWithAnOldDeadline, scriptedSchedules), sim.WriterSealed)
}

func TestSimulatedSealSparesAReaderWhileAnotherPathLeadsToItsVolume(t *testing.T) {
	wantAlways(t, explore(t, sim.ReaderUnmountedByHand, scriptedSchedules), sim.Resumed)
}

func TestSimulatedSealStopsAReaderThatStandsInItsWay(t *testing.T) {
	for name, script := range map[string]sim.Script{
		"it has a deleted file open":  sim.ReaderOfADeletedFile,
		"its unpublish was cut short": sim.ReaderUnpublishCutShort,
		"its repeated publish failed": sim.ReaderRepublishFails,
	} {
		t.Run(name, func(t *testing.T) { wantAlways(t, explore(t, script, scriptedSchedules), sim.WriterSealed) })
	}
}

func TestSimulatedSilenceOfAllProxiesMovesNothing(t *testing.T) {
	for name, script := range map[string]sim.Script{"rights revoked": sim.RightsRevoked, "writes refused": sim.WritesRefused} {
		t.Run(name, func(t *testing.T) {
			wantOnly(t, explore(t, script, scriptedSchedules), sim.WriterSealed, sim.Resumed, sim.Released(lease.EvidenceUnmounted))
		})
	}
}

func TestSimulatedShortOutagesStopNoWriter(t *testing.T) {
	if reached := explore(t, sim.ShortOutages, 20*scriptedSchedules); reached[sim.WriterSealed] > 0 {
		t.Errorf("%d schedules stopped a writer", reached[sim.WriterSealed])
	}
}

func TestSimulatedLossOfANodeFailsOverInTime(t *testing.T) {
	for name, script := range map[string]sim.Script{
		"partition": sim.Partition, "orderly power-off": sim.PowerOff, "power-off under containerd": sim.PowerOffUnderContainerd,
	} {
		t.Run(name, func(t *testing.T) {
			wantAlways(t, explore(t, script, scriptedSchedules), sim.Released(lease.EvidencePromiseRanOut))
		})
	}
}

func TestSimulatedUnmountDuringAFlushConfirmsNoSeal(t *testing.T) {
	wantAlways(t, explore(t, sim.UnmountDuringAFlush, scriptedSchedules), sim.WatchdogReset, sim.Released(lease.EvidencePromiseRanOut))
}

func TestSimulatedHeartbeatThatTheControllerHasNotSeenStopsItsFence(t *testing.T) {
	if reached := explore(t, sim.ReturnAtTheLastMoment, 20*scriptedSchedules); reached[sim.Resumed] == 0 {
		t.Error("the node never came back in time")
	}
}

func TestSimulatedControllerWaitsForTheLatestPossibleReset(t *testing.T) {
	const schedules = 20 * scriptedSchedules
	reached := explore(t, sim.LatestPossibleReset, schedules)
	if *simSeed == 0 && (reached[sim.WatchdogReset] != schedules || reached[sim.Released(lease.EvidencePromiseRanOut)] != schedules) {
		t.Errorf("not every schedule had a reset and a release: %v", reached)
	}
}

func TestSimulatedRolloutAndRestartStopNoWriter(t *testing.T) {
	wantOnly(t, explore(t, sim.ProxyRestarts, scriptedSchedules), sim.Released(lease.EvidenceUnmounted))
}

func TestSimulatedForcedDeletionOfTheProxyResetsNoNode(t *testing.T) {
	wantAlways(t, explore(t, sim.ProxyForceDeleted, scriptedSchedules), sim.LeftSealed, sim.ShutDown)
}

func TestSimulatedFilesystemThatOutlivesItsPathStaysHeld(t *testing.T) {
	wantAlways(t, explore(t, sim.FilesystemOutlivesItsPath, scriptedSchedules), sim.KeptOpen)
}

func TestSimulatedOutageResetsNoNodeForAVolumeThatIsKeptOpen(t *testing.T) {
	wantAlways(t, explore(t, sim.OutageWithAStranger, scriptedSchedules), sim.KeptOpen)
}

func TestSimulatedUnstageThatKeepsFailing(t *testing.T) {
	t.Run("the taint still goes", func(t *testing.T) {
		wantAlways(t, explore(t, sim.UnstageAlwaysFails, scriptedSchedules), sim.Released(lease.EvidenceDeclaredDead))
	})
	t.Run("retries slow down", func(t *testing.T) {
		wantAlways(t, explore(t, sim.UnstageFailsForAnHour, scriptedSchedules), sim.MountReclaimed)
	})
}

// Each of these seeds has broken a guarantee. They keep their meaning only as long as sim.RandomBasic draws as it does.
func TestSimulatedSchedulesThatOnceFailed(t *testing.T) {
	for seed, what := range map[uint64]string{
		24773: "a pod with two volumes, one of them unstaged by the proxy", 54923: "the same, with a rival on its node",
		26675: "a crash between a release and its note, on a full disk", 51033: "a seal that a full disk missed",
		129207: "a reclaim that waits for the API server past the deadline",
		221907: "an unstage in doubt, behind a target whose pod the seal has killed",
		553408: "an unstage in doubt, on a full disk",
		688503: "a deleted reader that keeps the filesystem open after its last unmount",
	} {
		if outcome := simulate(t, sim.RandomBasic, seed); outcome.Violation != "" {
			t.Errorf("seed %d, %s: %s", seed, what, outcome.Violation)
		}
	}
}

// These keep their meaning only as long as sim.RandomStops draws as it does.
func TestSimulatedStopsThatOnceFailed(t *testing.T) {
	for seed, what := range map[uint64]string{
		6792: "a release before the filesystem was shut down", 9105: "the same, with a stage", 15145: "a restart of kubelet, taken for a shutdown",
		4132: "systemd's unmount of a sealed filesystem", 37994: "a wait for the store that began just before the promise",
	} {
		if outcome := simulate(t, sim.RandomStops, seed); outcome.Violation != "" {
			t.Errorf("seed %d, %s: %s", seed, what, outcome.Violation)
		}
	}
}

// These keep their meaning only as long as sim.Random draws as it does.
func TestSimulatedLaterSchedulesThatOnceFailed(t *testing.T) {
	for seed, what := range map[uint64]string{
		229654: "a proxy that is fenced while a slow disk holds up its exit", 266175: "a raw device with unflushed data, whose path systemd has unmounted",
		394043: "a second unstage that fails while the filesystem is kept open, and a pod that waits", 474911: "the same, cut short by a crash",
		598359: "a stage that finishes after the seal has shut down what there was", 625365: "the same, after a reboot",
		688230: "a filesystem that is kept open, and a kubelet that dies in its second unstage",
		713232: "a repeated stage of a raw device that a crash leaves in doubt, behind a target",
	} {
		if outcome := simulate(t, sim.Random, seed); outcome.Violation != "" {
			t.Errorf("seed %d, %s: %s", seed, what, outcome.Violation)
		}
	}
}

// Go chooses among goroutines that are ready in one virtual instant, and a seed cannot fix that.
func TestSimulationMostlyRepeatsItselfFromASeed(t *testing.T) {
	const seeds = 50
	lines := func(seed uint64) []string {
		return slices.Sorted(strings.Lines(traceText(simulate(t, sim.Random, seed).Trace)))
	}
	same := 0
	for seed := range uint64(seeds) {
		if slices.Equal(lines(seed), lines(seed)) {
			same++
		}
	}
	t.Logf("%d of %d seeds gave the same trace twice", same, seeds)
	if same < seeds*6/10 {
		t.Error("that is too few for a seed to be of use")
	}
}
