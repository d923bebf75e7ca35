// Package audit finds the workloads and volumes that can get two writers, in a cluster or in files.
package audit

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/csi-fence/csi-fence/fencing/admin/internal/finding"
	"github.com/csi-fence/csi-fence/fencing/admin/internal/objects"
	"github.com/csi-fence/csi-fence/fencing/internal/verdict"
	"github.com/csi-fence/csi-fence/lease"
)

// Result is the internal form of admin.Audit, which documents the fields.
type Result struct {
	Clean     bool
	Workloads int
	Claims    int
	Findings  finding.List
}

// Audit implements admin.Inventory.Audit.
func (inv *Inventory) Audit() (Result, error) {
	var f finding.List
	workloads, idle := inv.workloads()
	claims := inv.auditedClaims(workloads)
	classes := objects.ByName(inv.classes)
	var unseen []string
	for _, c := range claims {
		if !c.findPolicy(&f, classes, inv.storageErr != nil) {
			unseen = append(unseen, c.Name)
		}
		c.auditWriters(&f)
		c.auditReaders(&f)
		c.auditDatabases(&f)
	}
	auditFailover(&f, claims, workloads)
	inv.auditStorage(&f, claims, workloads, idle)
	inv.auditUnexamined(&f, claims)
	clean := !f.Has(finding.Problem) && !f.Has(finding.Warning)
	if inv.storageErr != nil {
		if clean && len(unseen) > 0 {
			return Result{}, fmt.Errorf("the workloads show no risk, but nothing is known of the volume behind %s: %w", verdict.Some("claim", unseen), inv.storageErr)
		}
		f.Add(finding.Info, "unseen", "you may not list PVs and StorageClasses, so two PVs for one disk would go unnoticed.")
	}
	return Result{Clean: clean, Workloads: len(workloads), Claims: len(claims), Findings: f.Sorted()}, nil
}

// auditUnexamined says where a second writer could hide.
func (inv *Inventory) auditUnexamined(f *finding.List, claims []*auditedClaim) {
	for _, c := range inv.customs {
		if _, named := c.workloads(); len(named) > 0 {
			f.Add(finding.Warning, "unexamined", "%s names %s outside a pod template, so the pods that it makes were not examined.",
				nameOf(c.Kind, c.Namespace, c.Name), verdict.Some("claim", named)).AddStep("Audit the cluster while they run.")
		}
	}
	owners := map[string]bool{}
	for _, c := range claims {
		for _, w := range c.writers() {
			switch owner := metav1.GetControllerOfNoCopy(w); {
			case c.policy.Scope == lease.ScopeOff:
			case owner != nil && (w.kind == "ReplicaSet" || w.kind == "ReplicationController"):
				f.Add(finding.Warning, "unexamined", "%s writes claim %s, and belongs to %s %s. How that replaces its pods was not examined.", w, c.Ref, owner.Kind, owner.Name).AddStep(stopsOldPodFirst)
			case w.unknownRollout && !w.endsByItself():
				f.Add(finding.Warning, "unexamined", "%s writes claim %s. How that kind replaces its pods was not examined.", w, c.Ref).AddStep(stopsOldPodFirst)
			case owner != nil && w.kind == "Pod":
				owners[owner.Kind] = true
			}
		}
	}
	if len(owners) > 0 {
		f.Add(finding.Info, "unexamined", "only the present pods of %s were examined, and not how they are scaled or replaced.", verdict.Some("kind", slices.Sorted(maps.Keys(owners))))
	}
	if len(inv.unseen) > 0 {
		f.Add(finding.Info, "unseen", "you may not list %s, so they were not examined.", strings.Join(slices.Sorted(slices.Values(inv.unseen)), ", "))
	}
}

const stopsOldPodFirst = "Make sure that it stops the old pod without waiting for the new one to be ready."
