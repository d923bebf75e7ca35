package drill

import (
	"slices"
	"time"

	"github.com/csi-fence/csi-fence/lease"
)

// Outcome is how a step, or the whole drill, ended.
type Outcome string

// The outcomes.
const (
	Passed Outcome = "passed"
	Failed Outcome = "failed"
	// Unknown means that something other than the fence got in the way.
	Unknown Outcome = "unknown"
	// Skipped is a step that does not apply to this storage, or that the user did not allow.
	Skipped Outcome = "skipped"
)

// StepName names a step.
type StepName string

const (
	firstWriter    StepName = "first-writer"
	raceOnOneNode  StepName = "race-on-one-node"
	handover       StepName = "handover"
	forceDelete    StepName = "force-delete"
	raceOnTwoNodes StepName = "race-on-two-nodes"
	moveToNode     StepName = "handover-to-another-node"
	seal           StepName = "seal"
	detach         StepName = "detach"
	readLog        StepName = "read-the-volume"
)

// Step is one test of the drill.
type Step struct {
	Name    StepName `json:"name"`
	Outcome Outcome  `json:"outcome"`
	Detail  string   `json:"detail"`
}

// Policy says whether the drill has shown that the storage can have a failover policy.
type Policy struct {
	Failover lease.Failover `json:"failover"`
	Shown    bool           `json:"shown"`
	Why      string         `json:"why"`
}

// Versions are what the result holds for.
type Versions struct {
	CSIFence   string `json:"csiFence"`
	Kubernetes string `json:"kubernetes"`
	// Driver has the images of the driver's node pod, since Kubernetes keeps no version of a driver.
	Driver []string `json:"driver"`
	// Kernels has each node that ran a writer.
	Kernels map[string]string `json:"kernels"`
}

// Report is the result of a drill.
type Report struct {
	Date         time.Time `json:"date"`
	StorageClass string    `json:"storageClass"`
	Driver       string    `json:"driver"`
	Versions     Versions  `json:"versions"`
	Outcome      Outcome   `json:"outcome"`
	Steps        []Step    `json:"steps"`
	Policies     []Policy  `json:"policies"`
}

func (r *Report) step(name StepName) *Step {
	return &r.Steps[slices.IndexFunc(r.Steps, func(s Step) bool { return s.Name == name })]
}

// needTheNode are the drivers whose detach can stop a writer on a live node, and not on a lost one.
var needTheNode = []string{"driver.longhorn.io", "io.openebs.csi-mayastor", "linstor.csi.linbit.com"}

// conclude lets what is on the volume overrule what the steps saw from outside.
func (r *Report) conclude(faults []fault) {
	for _, f := range slices.Backward(faults) {
		*r.step(f.step) = Step{Name: f.step, Outcome: Failed, Detail: f.what}
	}
	if race := r.step(raceOnTwoNodes); worstOf(r.Steps) == Passed && race.Outcome == Skipped && r.step(raceOnOneNode).Outcome == Skipped {
		race.Outcome, race.Detail = Unknown, race.Detail+", so no second writer was tried at all"
	}
	r.Outcome = worstOf(r.Steps)
	gate := worstOf(slices.DeleteFunc(slices.Clone(r.Steps), func(s Step) bool { return s.Name == detach || s.Name == seal }))
	policy := func(failover lease.Failover, why string, needs ...StepName) Policy {
		if gate != Passed {
			return Policy{Failover: failover, Why: "the drill has not shown that a second writer is kept out"}
		}
		for _, name := range needs {
			if step := r.step(name); step.Outcome != Passed {
				return Policy{Failover: failover, Why: string(name) + ": " + step.Detail}
			}
		}
		return Policy{Failover: failover, Shown: true, Why: why}
	}
	r.Policies = []Policy{
		policy(lease.FailoverManual, "a second writer is kept out"),
		policy(lease.FailoverDetach, "a detach stopped a writer whose node was up; the drill cannot test one whose node does not answer", moveToNode, detach),
		policy(lease.FailoverAuto, "the volume can be sealed and moved; each node also needs a watchdog, which csi-fence doctor checks", moveToNode, seal),
	}
	if policy := &r.Policies[1]; policy.Shown && slices.Contains(needTheNode, r.Driver) {
		policy.Shown, policy.Why = false, "this driver's detach does not stop a node that does not answer: see docs/detach.md"
	}
}

func worstOf(steps []Step) Outcome {
	for _, outcome := range []Outcome{Failed, Unknown} {
		if slices.ContainsFunc(steps, func(s Step) bool { return s.Outcome == outcome }) {
			return outcome
		}
	}
	return Passed
}
