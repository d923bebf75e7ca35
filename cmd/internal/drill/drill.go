// Package drill proves the fence on a user's own StorageClass.
//
// Pods take turns at appending numbered entries to one file on a scratch claim. The steps watch them from outside,
// and at the end one more pod reads the file. What it finds there decides.
package drill

import (
	"context"
	"errors"
	"fmt"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/csi-fence/csi-fence/fencing/admin"
)

// Config is what a drill needs.
type Config struct {
	Admin                   *admin.Client
	Namespace, StorageClass string
	Size                    corev1.ResourceList
	// Image is csi-fence's. If it is empty, it and the pull secrets are the controller's.
	Image       string
	PullSecrets []corev1.LocalObjectReference
	User        int64
	Detach      bool
	// Patience limits each wait.
	Patience time.Duration
	Version  string
	// Confirm asks the user whether to go on.
	Confirm func(question string) bool
}

type drill struct {
	*scratch
	report Report
	// holder writes now. waiter, if there is one, has been kept out.
	holder, waiter *writer
	faults         []fault
}

// A verdict ends a step with another outcome than Passed. Any other error makes it Unknown.
type verdictError struct {
	outcome Outcome
	why     string
}

func (v verdictError) Error() string { return v.why }

// Run returns no report if it could not begin. An error beside a report says what it has left behind.
func Run(ctx context.Context, config Config) (report *Report, err error) {
	s, err := newScratch(ctx, config)
	if err != nil {
		return nil, err
	}
	defer func() { err = s.remove(context.WithoutCancel(ctx)) }()
	d := &drill{scratch: s, report: Report{Date: config.Admin.Now().UTC().Truncate(time.Second), StorageClass: config.StorageClass, Driver: s.driver}}
	for _, step := range []struct {
		name StepName
		run  func(context.Context, StepName) (string, error)
	}{
		{firstWriter, d.startFirstWriter}, {raceOnOneNode, d.raceOnOneNode}, {handover, d.handOver}, {forceDelete, d.forceDelete},
		{raceOnTwoNodes, d.raceOnTwoNodes}, {moveToNode, d.handOver}, {seal, d.seal}, {detach, d.detach}, {readLog, d.readLog},
	} {
		result := Step{Name: step.name, Outcome: Skipped, Detail: "an earlier step did not pass"}
		if worstOf(d.report.Steps) == Passed || step.name == readLog && d.holder != nil && ctx.Err() == nil {
			config.Admin.Progress(fmt.Sprintf("%s ...", step.name))
			detail, err := step.run(ctx, step.name)
			result = resultOf(ctx, step.name, detail, err)
		}
		d.report.Steps = append(d.report.Steps, result)
	}
	d.report.Versions = d.readVersions(ctx)
	d.report.conclude(d.faults)
	return &d.report, nil
}

func resultOf(ctx context.Context, name StepName, detail string, err error) Step {
	if verdict, ok := errors.AsType[verdictError](err); ok {
		return Step{name, verdict.outcome, verdict.why}
	}
	switch {
	case ctx.Err() != nil:
		return Step{name, Unknown, "it was interrupted"}
	case err != nil:
		return Step{name, Unknown, err.Error()}
	default:
		return Step{name, Passed, detail}
	}
}
