package drill

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/csi-fence/csi-fence/fencing/admin"
	"github.com/csi-fence/csi-fence/lease"
)

// watchFor is how long a writer that should be stopped is watched.
const watchFor = 5 * time.Second

func (d *drill) startFirstWriter(ctx context.Context, step StepName) (string, error) {
	if err := d.createClaim(ctx); err != nil {
		return "", err
	}
	if err := d.startHolder(ctx, step); err != nil {
		return "", err
	}
	return fmt.Sprintf("%s writes on node %s", d.holder.name, d.holder.node), nil
}

func (d *drill) startHolder(ctx context.Context, step StepName) error {
	w, err := d.startWriter(ctx, step, nil)
	if err == nil {
		err = d.awaitWrite(ctx, w)
	}
	if err == nil {
		d.holder = w
	}
	return err
}

func (d *drill) status(ctx context.Context) (admin.Claim, error) {
	status, err := d.Admin.Status(ctx, admin.Selection{Namespace: d.Namespace, Claim: d.name})
	if err != nil || len(status.Claims) == 0 {
		return admin.Claim{}, cmp.Or(err, fmt.Errorf("claim %s has gone", d.name))
	}
	return status.Claims[0], nil
}

func (d *drill) raceOnOneNode(ctx context.Context, step StepName) (string, error) {
	claim, err := d.status(ctx)
	if err != nil {
		return "", err
	}
	if claim.Policy.Scope == lease.ScopeNode && claim.Verdict == admin.Protected {
		return "", verdictError{Skipped, "the class has scope node, which lets the pods of one node write together"}
	}
	return d.race(ctx, step, corev1.NodeSelectorOpIn)
}

func (d *drill) raceOnTwoNodes(ctx context.Context, step StepName) (string, error) {
	detail, err := d.race(ctx, step, corev1.NodeSelectorOpNotIn)
	if verdict, _ := errors.AsType[verdictError](err); err != nil && verdict.outcome != Skipped {
		return "", err
	}
	// A race says nothing of the nodes that took no part in it.
	if claim, err := d.status(ctx); err != nil {
		return "", err
	} else if claim.Verdict != admin.Protected {
		return "", verdictError{Failed, fmt.Sprintf("the claim is %s: %s", claim.Verdict, claim.Why)}
	}
	return detail, err
}

// race starts a second writer on the holder's node, or on another one. It must be kept out, and the holder must go on.
func (d *drill) race(ctx context.Context, step StepName, place corev1.NodeSelectorOperator) (string, error) {
	second, err := d.startWriter(ctx, step, &corev1.NodeSelectorRequirement{Key: metav1.ObjectNameField, Operator: place, Values: []string{d.holder.node}})
	if err != nil {
		return "", err
	}
	var keptOut string
	var since time.Time
	if err := d.await(ctx, second, "to be refused or to start", func() (bool, error) {
		pod, err := d.observe(ctx, second)
		switch {
		case err != nil:
			return false, err
		case second.acknowledged > 0:
			return false, d.twoWriters(ctx, second)
		case place == corev1.NodeSelectorOpNotIn && isUnschedulable(pod):
			return false, cmp.Or[error](d.stop(ctx, second, nil), verdictError{Skipped, "no other node can run a pod with this volume"})
		case keptOut == "":
			keptOut, since = whatKeepsOut(d.warnings(ctx, second)), time.Now()
		}
		return keptOut != "" && time.Since(since) > watchFor, nil
	}); err != nil {
		return "", err
	}
	d.waiter = second
	return fmt.Sprintf("%s on node %s was kept out by %s", second.name, second.node, keptOut), d.awaitWrite(ctx, d.holder)
}

func (d *drill) twoWriters(ctx context.Context, second *writer) error {
	if err := d.awaitWrite(ctx, d.holder); err != nil {
		return err
	}
	return verdictError{Failed, fmt.Sprintf("%s on node %s wrote while %s on node %s was writing", second.name, second.node, d.holder.name, d.holder.node)}
}

func isUnschedulable(pod *corev1.Pod) bool {
	return slices.ContainsFunc(pod.Status.Conditions, func(c corev1.PodCondition) bool { return c.Reason == corev1.PodReasonUnschedulable })
}

// refusedAsHeld matches the proxy's own Event, and kubelet's report of its answer.
var refusedAsHeld = regexp.MustCompile(`(FenceRefused|csi-fence): .* held by `)

func whatKeepsOut(warnings []string) string {
	switch all := strings.Join(warnings, "\n"); {
	case refusedAsHeld.MatchString(all):
		return "csi-fence"
	case strings.Contains(all, "Multi-Attach"), strings.Contains(all, "Waiting for detach"):
		return "Kubernetes, which attaches the volume to one node at a time"
	default:
		return ""
	}
}

func (d *drill) handOver(ctx context.Context, step StepName) (string, error) {
	return d.replaceHolder(ctx, step, nil)
}

// forceDelete removes the holder from Kubernetes at once, while its process still writes.
func (d *drill) forceDelete(ctx context.Context, step StepName) (string, error) {
	if _, err := d.raceOnOneNode(ctx, step); err != nil {
		return "", err
	}
	return d.replaceHolder(ctx, step, new(int64(0)))
}

func (d *drill) replaceHolder(ctx context.Context, step StepName, grace *int64) (string, error) {
	old, next := d.holder, d.waiter
	if next == nil {
		return "", verdictError{Skipped, d.report.Steps[len(d.report.Steps)-1].Detail}
	}
	d.holder, d.waiter, next.admittedBy = next, nil, step
	if err := d.stop(ctx, old, grace); err != nil {
		return "", err
	}
	return fmt.Sprintf("%s on node %s started after %s had stopped", next.name, next.node, old.name), d.awaitWrite(ctx, next)
}

func (d *drill) readLog(ctx context.Context, _ StepName) (string, error) {
	if err := d.stopAll(ctx); err != nil {
		return "", err
	}
	reader := &writer{name: "reader"}
	if err := d.createPod(ctx, reader, nil, "read"); err != nil {
		return "", err
	}
	if err := d.await(ctx, reader, "to read the volume", func() (bool, error) {
		pod, err := d.livePod(ctx, reader)
		return err == nil && pod.Status.Phase == corev1.PodSucceeded, err
	}); err != nil {
		return "", err
	}
	line, err := d.lastLine(ctx, reader)
	if err != nil {
		return "", err
	}
	var turns []turn
	if err := json.Unmarshal(line, &turns); err != nil {
		return "", fmt.Errorf("the reader's answer: %w", err)
	}
	// A detach that lies is no fault of the fence.
	d.faults = judgeLog(turns, d.writers)
	if i := slices.IndexFunc(d.faults, func(f fault) bool { return f.step != detach }); i >= 0 {
		return "", verdictError{Failed, d.faults[i].what}
	}
	var writes int
	for _, t := range turns {
		writes += t.Last - t.First + 1
	}
	turns = slices.CompactFunc(turns, func(a, b turn) bool { return a.Writer == b.Writer })
	return fmt.Sprintf("it has %d writes from %d writers, one writer after the other, and no acknowledged write is missing", writes, len(turns)), nil
}
