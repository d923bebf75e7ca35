package drill

import (
	"slices"
	"testing"

	storagev1 "k8s.io/api/storage/v1"

	"github.com/csi-fence/csi-fence/lease"
)

func TestOnlyWhatWasTriedIsShown(t *testing.T) {
	const manual, byDetach, auto = lease.FailoverManual, lease.FailoverDetach, lease.FailoverAuto
	for name, c := range map[string]struct {
		driver  string
		skipped []StepName
		outcome Outcome
		shown   []lease.Failover
	}{
		"all steps":         {outcome: Passed, shown: []lease.Failover{manual, byDetach, auto}},
		"no seal":           {skipped: []StepName{seal}, outcome: Passed, shown: []lease.Failover{manual, byDetach}},
		"one node":          {skipped: []StepName{raceOnTwoNodes, moveToNode}, outcome: Passed, shown: []lease.Failover{manual}},
		"no race":           {skipped: []StepName{raceOnOneNode, raceOnTwoNodes, moveToNode}, outcome: Unknown},
		"needs a live node": {driver: "driver.longhorn.io", outcome: Passed, shown: []lease.Failover{manual, auto}},
	} {
		r := Report{Driver: c.driver}
		for _, step := range []StepName{raceOnOneNode, raceOnTwoNodes, moveToNode, seal, detach} {
			r.Steps = append(r.Steps, Step{Name: step, Outcome: map[bool]Outcome{true: Skipped, false: Passed}[slices.Contains(c.skipped, step)]})
		}
		r.conclude(nil)
		var shown []lease.Failover
		for _, policy := range r.Policies {
			if policy.Shown {
				shown = append(shown, policy.Failover)
			}
		}
		if r.Outcome != c.outcome || !slices.Equal(shown, c.shown) {
			t.Errorf("%s: %s, and shown are %v", name, r.Outcome, shown)
		}
	}
}

func TestAClassWhoseClaimsShareADirectoryIsRefused(t *testing.T) {
	for path, want := range map[string]bool{
		"shared": false, "${pvc.metadata.namespace}": false, "": true, "${pvc.metadata.namespace}/${pvc.metadata.name}": true, "${pv.metadata.name}": true, "${.PVC.name}": true,
	} {
		if err := requireNewVolumes(&storagev1.StorageClass{Parameters: map[string]string{"subDir": path}}); (err == nil) != want {
			t.Errorf("%q: %v", path, err)
		}
	}
}
