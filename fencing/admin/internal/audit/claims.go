package audit

import (
	"cmp"
	"maps"
	"slices"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"

	"github.com/csi-fence/csi-fence/fencing/admin/internal/finding"
	"github.com/csi-fence/csi-fence/fencing/admin/internal/objects"
	"github.com/csi-fence/csi-fence/fencing/internal/cluster"
	"github.com/csi-fence/csi-fence/fencing/internal/verdict"
	"github.com/csi-fence/csi-fence/lease"
)

// auditedClaim is one claim, with what uses it and as much as is known of its volume.
type auditedClaim struct {
	lease.Ref
	users []claimUser
	// pvc and pv are nil where the inventory lacks them.
	pvc    *corev1.PersistentVolumeClaim
	pv     *corev1.PersistentVolume
	policy lease.Policy
	// oneNode means that all of its pods are on one node, because of its PV or because there is no other.
	oneNode bool
}

// auditedClaims returns every claim that exists or is used, sorted.
func (inv *Inventory) auditedClaims(workloads []workload) []*auditedClaim {
	claims := map[lease.Ref]*auditedClaim{}
	for _, pvc := range inv.claims {
		ref := lease.Ref{Namespace: pvc.Namespace, Name: pvc.Name}
		claims[ref] = &auditedClaim{Ref: ref, pvc: pvc}
	}
	for _, w := range workloads {
		for _, u := range w.users() {
			c := cmp.Or(claims[u.claim], &auditedClaim{Ref: u.claim})
			c.users, c.pvc = append(c.users, u), cmp.Or(c.pvc, u.template)
			claims[u.claim] = c
		}
	}
	sorted := slices.SortedFunc(maps.Values(claims), func(a, b *auditedClaim) int { return cmp.Compare(a.String(), b.String()) })
	inv.bind(sorted)
	for _, c := range sorted {
		c.oneNode = len(inv.csiNodes) == 1 || c.pv != nil && cluster.IsPinned(c.pv)
	}
	return sorted
}

// bind pairs claims with PVs. In files that were never applied, it pairs them as Kubernetes would where there is no choice.
func (inv *Inventory) bind(claims []*auditedClaim) {
	named, reserved := objects.ByName(inv.pvs), map[lease.Ref]*corev1.PersistentVolume{}
	for _, pv := range inv.pvs {
		if ref := pv.Spec.ClaimRef; ref != nil && pv.Status.Phase != corev1.VolumeReleased {
			reserved[lease.Ref{Namespace: ref.Namespace, Name: ref.Name}] = pv
		}
	}
	taken, wanting := map[*corev1.PersistentVolume]bool{}, map[string][]*auditedClaim{}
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

func defaultClass(classes map[string]*storagev1.StorageClass) (name string) {
	for _, class := range classes {
		if class.Annotations["storageclass.kubernetes.io/is-default-class"] == "true" {
			name = max(name, class.Name)
		}
	}
	return name
}

// findPolicy works out the policy with the proxy's default flags, and reports whether the volume could be seen.
func (c *auditedClaim) findPolicy(f *finding.List, classes map[string]*storagev1.StorageClass, useMirror bool) (seen bool) {
	c.policy = cluster.DefaultPolicy(lease.Policy{}, false)
	if c.pvc == nil {
		return true
	}
	pv := cmp.Or(c.pv, &corev1.PersistentVolume{Spec: corev1.PersistentVolumeSpec{StorageClassName: classOf(c.pvc)}})
	if c.pv == nil && c.pvc.Spec.StorageClassName == nil {
		pv.Spec.StorageClassName = defaultClass(classes)
	}
	if ignored := verdict.IgnoredOn(c.pvc); ignored != "" {
		f.Add(finding.Warning, "ignored-annotation", "claim %s: %s.", c.Ref, ignored)
	}
	if policy, err := cluster.PolicyFor(pv, c.pvc, classes[pv.Spec.StorageClassName], lease.Policy{}); err != nil {
		f.Add(finding.Problem, "bad-annotation", "%v. Enforcing would let no pod mount claim %s.", err, c.Ref).AddStep("Correct the value, or remove the annotation.")
	} else {
		c.policy = policy
	}
	mirrored, found := verdict.FromMirror(c.pvc)
	if next := mirrored.Pending; next != nil {
		f.Add(finding.Warning, "pending-edit", "claim %s still has scope %s. It gets scope %s and failover %s once %s.",
			c.Ref, mirrored.Policy.Scope, next.Scope, next.Failover, cmp.Or(mirrored.PendingUntil, "every pod of the claim has stopped at the same time"))
	}
	if !useMirror || c.pvc.Spec.VolumeName == "" {
		return true
	}
	switch {
	case found && mirrored.Verdict == verdict.Unprotected && mirrored.Driver == "":
		f.Add(finding.Problem, "not-csi", "claim %s is %s, so csi-fence never sees its mounts.", c.Ref, mirrored.Why).
			AddStep("Someone who may read PVs gets the steps to fence it from:", "csi-fence", "audit", "-n", c.Namespace)
	case found && mirrored.Policy.Scope != "":
		c.policy = mirrored.Policy
	}
	return found
}
