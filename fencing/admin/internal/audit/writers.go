package audit

import (
	"fmt"
	"slices"
	"strings"

	"github.com/csi-fence/csi-fence/fencing"
	"github.com/csi-fence/csi-fence/fencing/admin/internal/finding"
	"github.com/csi-fence/csi-fence/fencing/admin/internal/shell"
	"github.com/csi-fence/csi-fence/fencing/internal/verdict"
	"github.com/csi-fence/csi-fence/lease"
)

const keepTogether = "Keep the pods on one node, with a required pod affinity whose topologyKey is kubernetes.io/hostname."

func (c *auditedClaim) writers() []claimUser {
	return slices.DeleteFunc(slices.Clone(c.users), func(u claimUser) bool { return u.onlyReads })
}

// sharedOnPurpose reports whether many writers are what the claim's owner asked for.
func (c *auditedClaim) sharedOnPurpose() bool { return c.policy.Scope != lease.ScopePod }

func (c *auditedClaim) auditWriters(f *finding.List) {
	switch writers := c.writers(); c.policy.Scope {
	case lease.ScopePod:
		c.auditOneWriter(f, writers)
	case lease.ScopeNode:
		c.auditOneNode(f, writers)
	case lease.ScopeOff:
	}
}

func (c *auditedClaim) auditOneWriter(f *finding.List, writers []claimUser) {
	if len(writers) > 1 {
		shared := f.Add(finding.Problem, "shared-claim", "claim %s is shared by writers that can run at once: %s. Enforcing runs one at a time, and the others wait.", c.Ref, namesOf(writers)).
			AddStep("Give each a claim of its own, or set persistentVolumeClaim.readOnly on those that only read.")
		if !slices.ContainsFunc(writers, func(w claimUser) bool { return w.database() != "" }) {
			shared.AddStep("If they are built to share it on one node:", c.scopeCommand(lease.ScopeNode)...)
		}
	}
	for _, w := range writers {
		switch {
		case w.pods > 1:
			found := f.Add(finding.Problem, "replicas", "claim %s is shared by %s, which can all write at once. Enforcing runs one, and the others wait as standbys.", c.Ref, w.allPods())
			if w.kind == "DaemonSet" {
				found.AddStep("Keep it to one node with a nodeSelector, or give it a hostPath on each.")
			} else {
				found.AddStep("Run one, or give each a claim of its own with a StatefulSet's volumeClaimTemplates.")
			}
		case w.overlaps:
			f.Add(finding.Warning, "overlapping-runs", "%s can start a run while the last still writes claim %s. Enforcing makes the new one wait.", w, c.Ref).
				AddStep("Skip such runs:", shell.Kubectl(w.Namespace, "patch", "cronjob", w.Name, "-p", `{"spec":{"concurrencyPolicy":"Forbid"}}`)...)
		case slices.Contains([]string{"Deployment", "ReplicaSet", "ReplicationController"}, w.kind) && !w.rollout.KeepsOldPod && !c.knownProtected():
			f.Add(finding.Info, "replaced-early", "%s gets a new pod as soon as the old one is deleted or evicted, while that still writes claim %s. Enforcing makes the new one wait.", w, c.Ref)
		}
		if w.rollout.KeepsOldPod {
			w.adviseRecreate(f.Add(finding.Problem, "rolling-update", "%s uses RollingUpdate, which starts a second writer on claim %s in every rollout. "+
				"Under enforcing, the rollout can never finish: the old pod waits for the new one to be ready, and the new one for the volume.", w, c.Ref))
		}
	}
}

// auditOneNode finds the pods that scope node keeps waiting for good, because they can land on another node.
func (c *auditedClaim) auditOneNode(f *finding.List, writers []claimUser) {
	for _, w := range writers {
		if c.together(w, w) {
			continue
		}
		if w.pods > 1 && !w.endsByItself() {
			f.Add(finding.Problem, "replicas", "claim %s has scope node, and is shared by %s. Enforcing runs those of one node, and the others wait.", c.Ref, w.allPods()).AddStep(keepTogether)
		}
		if w.rollout.KeepsOldPod {
			w.adviseRecreate(f.Add(finding.Problem, "rolling-update", "%s uses RollingUpdate, and claim %s has scope node. "+
				"If the new pod lands on another node, the rollout can never finish: the old pod waits for it to be ready, and it waits for the volume.", w, c.Ref)).AddStep(keepTogether)
		}
	}
	if i := slices.IndexFunc(writers, func(w claimUser) bool { return !w.endsByItself() }); i >= 0 {
		apart := slices.DeleteFunc(slices.Clone(writers), func(w claimUser) bool { return w.spec == writers[i].spec || c.together(w, writers[i]) })
		if len(apart) > 0 {
			f.Add(finding.Warning, "shared-claim", "claim %s has scope node, and nothing keeps %s on the node of %s. A pod on another node waits for as long as the holder runs.",
				c.Ref, namesOf(apart), writers[i]).AddStep(keepTogether)
		}
	}
}

func (u claimUser) allPods() string {
	switch {
	case u.kind == "DaemonSet":
		return fmt.Sprintf("the pods of %s on every node", u)
	case u.scaledBy != "":
		return fmt.Sprintf("up to %d pods of %s (by %s)", u.pods, u, u.scaledBy)
	default:
		return fmt.Sprintf("%d pods of %s", u.pods, u)
	}
}

func (u claimUser) adviseRecreate(found *finding.Finding) *finding.Finding {
	switch {
	case u.custom:
		return found.AddStep("Choose a strategy that stops the old pod first.")
	case u.kind == "DaemonSet":
		return found.AddStep("Set maxSurge to 0 and maxUnavailable to 1.")
	default:
		return found.AddStep("Set strategy.type to Recreate:", finding.RecreateCommand(u.Namespace, u.Name)...)
	}
}

func (c *auditedClaim) knownProtected() bool {
	if c.pvc == nil {
		return false
	}
	mirrored, _ := verdict.FromMirror(c.pvc)
	return mirrored.Verdict == verdict.Protected
}

func (c *auditedClaim) auditReaders(f *finding.List) {
	writers := c.writers()
	for _, u := range c.users {
		hasOtherPods := len(c.users) > 1 || u.pods > 1 || u.overlaps || u.rollout.Rolling
		if u.onlyReads && !u.readOnly && hasOtherPods && !c.sharedOnPurpose() {
			f.Add(finding.Warning, "read-only-mount", "%s only reads claim %s, but says so only in volumeMounts, which the CSI driver never sees. Enforcing counts it as a writer, and makes it or the others wait.", u, c.Ref).
				AddStep("Set readOnly: true beside claimName, in the pod's volumes.")
		}
		if !u.onlyReads || c.policy.Shared || c.policy.Scope == lease.ScopeOff || len(writers) == 0 {
			continue
		}
		if !slices.ContainsFunc(writers, func(w claimUser) bool { return c.together(u, w) }) {
			f.Add(finding.Warning, "reader-elsewhere", "%s reads claim %s, and nothing keeps it on the node of its writer, %s. "+
				"On another node it waits. If it gets the volume there while the writer is down, the writer waits until it has stopped.", u, c.Ref, writers[0]).
				AddStep("Give it a required pod affinity to the writer, whose topologyKey is kubernetes.io/hostname.")
		}
	}
}

func (c *auditedClaim) auditDatabases(f *finding.List) {
	for _, w := range c.writers() {
		database := w.database()
		if database == "" || !c.sharedOnPurpose() {
			continue
		}
		why := "has " + fencing.ScopeAnnotation + " off. Any second pod"
		if c.policy.Scope == lease.ScopeNode {
			why = "has " + fencing.ScopeAnnotation + " node. A second pod on its node, such as its own replacement,"
		} else if c.policy.Shared {
			why = "is ReadWriteMany, and so not fenced by default. Any second pod"
		}
		f.Add(finding.Problem, "unfenced-database", "%s runs %s on claim %s, which %s would write beside it.", w, database, c.Ref, why).
			AddStep("Allow one writer at a time:", c.scopeCommand(lease.ScopePod)...)
	}
}

func (c *auditedClaim) scopeCommand(scope lease.Scope) []string {
	return shell.Kubectl(c.Namespace, "annotate", "pvc", c.Name, "--overwrite", fencing.ScopeAnnotation+"="+string(scope))
}

func namesOf(users []claimUser) string {
	const limit = 5
	var names []string
	for _, u := range users[:min(len(users), limit)] {
		names = append(names, u.kind+" "+u.Name)
	}
	if len(users) > limit {
		names = append(names, fmt.Sprintf("%d more", len(users)-limit))
	}
	return strings.Join(names, ", ")
}
