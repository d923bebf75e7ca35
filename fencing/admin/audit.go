package admin

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"

	"github.com/csi-fence/csi-fence/fencing"
	"github.com/csi-fence/csi-fence/fencing/internal/cluster"
	"github.com/csi-fence/csi-fence/fencing/internal/verdict"
	"github.com/csi-fence/csi-fence/lease"
)

// Audit is what can get two writers, and what enforcing would block.
type Audit struct {
	// Clean means that no finding is a problem or a warning.
	Clean     bool      `json:"clean"`
	Workloads int       `json:"workloads"`
	Claims    int       `json:"claims"`
	Findings  []Finding `json:"findings"`
}

// audited is one claim, with what uses it and as much as is known of its volume.
type audited struct {
	lease.Ref
	users []user
	// pvc and pv are nil where the inventory lacks them.
	pvc    *corev1.PersistentVolumeClaim
	pv     *corev1.PersistentVolume
	policy lease.Policy
}

// Audit fails only where it found nothing and could not see enough to call that clean.
func (inv *Inventory) Audit() (Audit, error) {
	var f findings
	workloads := inv.workloads()
	claims := inv.audited(workloads)
	classes := byName(inv.classes)
	var unseen []string
	for _, c := range claims {
		if !c.findPolicy(&f, classes, inv.noStorage != nil) {
			unseen = append(unseen, c.Name)
		}
		c.auditWriters(&f)
		c.auditReaders(&f)
		c.auditSharing(&f)
	}
	inv.auditStorage(&f, claims, workloads)
	clean := !f.has(Problem) && !f.has(Warning)
	if inv.noStorage != nil {
		if clean && len(unseen) > 0 {
			return Audit{}, fmt.Errorf("the workloads show no risk, but nothing is known of the volume behind %s: %w", verdict.Some("claim", unseen), inv.noStorage)
		}
		f.add(Info, "unseen", "you may not list PVs and StorageClasses, so two PVs for one disk would go unnoticed.")
	}
	return Audit{Clean: clean, Workloads: len(workloads), Claims: len(claims), Findings: f.sorted()}, nil
}

// audited returns every claim that exists or is used, sorted.
func (inv *Inventory) audited(workloads []workload) []*audited {
	claims := map[lease.Ref]*audited{}
	for _, pvc := range inv.claims {
		ref := lease.Ref{Namespace: pvc.Namespace, Name: pvc.Name}
		claims[ref] = &audited{Ref: ref, pvc: pvc}
	}
	for _, w := range workloads {
		for _, u := range w.users() {
			c := cmp.Or(claims[u.claim], &audited{Ref: u.claim})
			c.users, c.pvc = append(c.users, u), cmp.Or(c.pvc, u.template)
			claims[u.claim] = c
		}
	}
	sorted := slices.SortedFunc(maps.Values(claims), func(a, b *audited) int { return cmp.Compare(a.String(), b.String()) })
	inv.bind(sorted)
	return sorted
}

// bind pairs claims with PVs. In files that were never applied, it pairs them as Kubernetes would where there is no choice.
func (inv *Inventory) bind(claims []*audited) {
	named, reserved := byName(inv.pvs), map[lease.Ref]*corev1.PersistentVolume{}
	for _, pv := range inv.pvs {
		if ref := pv.Spec.ClaimRef; ref != nil && pv.Status.Phase != corev1.VolumeReleased {
			reserved[lease.Ref{Namespace: ref.Namespace, Name: ref.Name}] = pv
		}
	}
	taken, wanting := map[*corev1.PersistentVolume]bool{}, map[string][]*audited{}
	for _, c := range claims {
		if c.pv = reserved[c.Ref]; c.pvc != nil && c.pvc.Spec.VolumeName != "" {
			c.pv = named[c.pvc.Spec.VolumeName]
		} else if c.pv == nil && c.pvc != nil {
			wanting[classOf(c.pvc)] = append(wanting[classOf(c.pvc)], c)
		}
		taken[c.pv] = true
	}
	offered := map[string][]*corev1.PersistentVolume{}
	for _, pv := range inv.pvs {
		if !taken[pv] && pv.Spec.ClaimRef == nil {
			offered[pv.Spec.StorageClassName] = append(offered[pv.Spec.StorageClassName], pv)
		}
	}
	for class, pvs := range offered {
		if len(pvs) == 1 && len(wanting[class]) == 1 {
			wanting[class][0].pv = pvs[0]
		}
	}
}

func classOf(pvc *corev1.PersistentVolumeClaim) string {
	return *cmp.Or(pvc.Spec.StorageClassName, new(string))
}

// findPolicy works out the policy with the proxy's default flags, and reports whether the volume could be seen.
func (c *audited) findPolicy(f *findings, classes map[string]*storagev1.StorageClass, useMirror bool) (seen bool) {
	c.policy = cluster.DefaultPolicy(lease.Policy{}, false)
	if c.pvc == nil {
		return true
	}
	pv := cmp.Or(c.pv, &corev1.PersistentVolume{Spec: corev1.PersistentVolumeSpec{StorageClassName: classOf(c.pvc)}})
	if policy, err := cluster.PolicyFor(pv, c.pvc, classes[pv.Spec.StorageClassName], lease.Policy{}); err != nil {
		f.add(Problem, "bad-annotation", "%v. Enforcing would let no pod mount claim %s.", err, c.Ref).then("Correct the value, or remove the annotation.")
	} else {
		c.policy = policy
	}
	if !useMirror || c.pvc.Spec.VolumeName == "" {
		return true
	}
	mirrored, found := verdict.FromMirror(c.pvc)
	switch {
	case found && mirrored.Verdict == Unprotected && mirrored.Driver == "":
		f.add(Problem, "not-csi", "claim %s is %s, so csi-fence never sees its mounts.", c.Ref, mirrored.Why).
			then("Someone who may read PVs gets the steps to fence it from:", "csi-fence", "audit", "-n", c.Namespace)
	case found && mirrored.Policy.Scope != "":
		c.policy = mirrored.Policy
	}
	return found
}

func (c *audited) writers() []user {
	return slices.DeleteFunc(slices.Clone(c.users), func(u user) bool { return u.onlyReads })
}

// sharedOnPurpose reports whether many writers are what the claim's owner asked for.
func (c *audited) sharedOnPurpose() bool { return c.policy.Scope != lease.ScopePod }

func (c *audited) auditWriters(f *findings) {
	writers := c.writers()
	if c.sharedOnPurpose() {
		return
	}
	if len(writers) > 1 {
		f.add(Problem, "shared-claim", "claim %s is shared by writers that can run at once: %s. Enforcing runs one at a time, and the others wait.", c.Ref, namesOf(writers)).
			then("Give each a claim of its own, or set persistentVolumeClaim.readOnly on those that only read.").
			then("If they are built to share it on one node:", c.scopeCommand(lease.ScopeNode)...)
	}
	for _, w := range writers {
		stuck := w.rollout.rolling && w.rollout.unavailable < w.pods
		switch {
		case w.kind == "DaemonSet":
			f.add(Problem, "replicas", "claim %s is shared by the pods of %s on every node. Enforcing runs one, and the others wait.", c.Ref, w)
		case w.pods > 1:
			f.add(Problem, "replicas", "claim %s is shared by %d pods of %s, which can all write at once. Enforcing runs one, and the others wait as standbys.", c.Ref, w.pods, w).
				then("Run one, or give each a claim of its own with a StatefulSet's volumeClaimTemplates.")
		case w.overlaps:
			f.add(Warning, "overlapping-runs", "%s can start a run while the last still writes claim %s. Enforcing makes the new one wait.", w, c.Ref).
				then("Skip such runs:", kubectlIn(w.Namespace, "patch", "cronjob", w.Name, "-p", `{"spec":{"concurrencyPolicy":"Forbid"}}`)...)
		case (w.kind == "Deployment" || w.kind == "ReplicaSet") && !stuck && !c.knownProtected():
			f.add(Info, "replaced-early", "%s gets a new pod as soon as the old one is deleted or evicted, while that still writes claim %s. Enforcing makes the new one wait.", w, c.Ref)
		}
		if stuck {
			f.add(Problem, "rolling-update", "%s uses RollingUpdate, which starts a second writer on claim %s in every rollout. "+
				"Under enforcing, the rollout can never finish: the old pod waits for the new one to be ready, and the new one for the volume.", w, c.Ref).
				then("Set strategy.type to Recreate:", recreateCommand(w.Namespace, w.Name)...)
		}
	}
}

func (c *audited) knownProtected() bool {
	if c.pvc == nil {
		return false
	}
	mirrored, _ := verdict.FromMirror(c.pvc)
	return mirrored.Verdict == Protected
}

func (c *audited) auditReaders(f *findings) {
	for _, u := range c.users {
		hasCompany := len(c.users) > 1 || u.pods > 1 || u.overlaps || u.rollout.rolling
		if u.onlyReads && !u.readOnly && hasCompany && !c.sharedOnPurpose() {
			f.add(Warning, "read-only-mount", "%s only reads claim %s, but says so only in volumeMounts, which the CSI driver never sees. Enforcing counts it as a writer, and makes it or the others wait.", u, c.Ref).
				then("Set readOnly: true beside claimName, in the pod's volumes.")
		}
	}
}

func (c *audited) auditSharing(f *findings) {
	for _, w := range c.writers() {
		database := w.database()
		if database == "" || c.policy.Scope != lease.ScopeOff {
			continue
		}
		why := "has " + fencing.ScopeAnnotation + " off"
		if c.policy.Shared {
			why = "is ReadWriteMany, and so not fenced by default"
		}
		f.add(Problem, "unfenced-database", "%s runs %s on claim %s, which %s. Any second pod would write beside it.", w, database, c.Ref, why).
			then("Allow one writer at a time:", c.scopeCommand(lease.ScopePod)...)
	}
}

func (c *audited) scopeCommand(scope lease.Scope) []string {
	return kubectlIn(c.Namespace, "annotate", "pvc", c.Name, "--overwrite", fencing.ScopeAnnotation+"="+string(scope))
}

func namesOf(users []user) string {
	const most = 5
	var names []string
	for _, u := range users[:min(len(users), most)] {
		names = append(names, u.kind+" "+u.Name)
	}
	if len(users) > most {
		names = append(names, fmt.Sprintf("%d more", len(users)-most))
	}
	return strings.Join(names, ", ")
}
