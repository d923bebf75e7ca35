package audit

import (
	"cmp"
	"slices"

	corev1 "k8s.io/api/core/v1"

	"github.com/csi-fence/csi-fence/fencing/admin/internal/finding"
	"github.com/csi-fence/csi-fence/fencing/admin/internal/objects"
	"github.com/csi-fence/csi-fence/fencing/internal/verdict"
)

func (inv *Inventory) auditStorage(f *finding.List, claims []*auditedClaim, workloads, idle []workload) {
	claimOf := map[*corev1.PersistentVolume]*auditedClaim{}
	for _, c := range claims {
		claimOf[c.pv] = c
	}
	registered := map[string]bool{}
	for _, node := range inv.csiNodes {
		for _, driver := range node.Spec.Drivers {
			registered[driver.Name] = true
		}
	}
	// An audit of one namespace leaves out the PVs of others, unless they lead to the same disk as one of its own.
	concerns := func(pv *corev1.PersistentVolume) bool { return inv.namespace == "" || claimOf[pv] != nil }
	pvs := slices.DeleteFunc(slices.Clone(inv.pvs), func(pv *corev1.PersistentVolume) bool {
		return pv.Status.Phase == corev1.VolumeReleased || pv.Status.Phase == corev1.VolumeFailed
	})
	places := inv.placesOfClaims(slices.Concat(workloads, idle))
	for _, pv := range pvs {
		switch c := cmp.Or(claimOf[pv], &auditedClaim{pv: pv}); {
		case !concerns(pv):
		case pv.Spec.CSI == nil:
			c.auditNotCSI(f, inv.findData(c, places[c.Ref]))
		case len(inv.csiNodes) > 0 && !registered[pv.Spec.CSI.Driver]:
			f.Add(finding.Problem, "no-driver", "%s needs driver %s, which no node runs, so no new pod can mount it.", c.describe(), pv.Spec.CSI.Driver).
				AddStep("Install the driver again. To see which drivers each node has:", "csi-fence", "status", "--nodes")
		}
	}
	auditDisks(f, pvs, concerns)
	for _, w := range workloads {
		auditInlineHostPath(f, w)
	}
}

func (c *auditedClaim) describe() string {
	if c.Name == "" {
		return "PV " + c.pv.Name
	}
	return "claim " + c.String() + " (PV " + c.pv.Name + ")"
}

func (c *auditedClaim) auditNotCSI(f *finding.List, data dataPlace) {
	what, directory := c.describe(), objects.DirectoryOf(c.pv)
	isBlock := c.pv.Spec.VolumeMode != nil && *c.pv.Spec.VolumeMode == corev1.PersistentVolumeBlock
	switch {
	case c.pv.Annotations[verdict.MigratedAnnotation] != "":
	case directory != "" && !isBlock:
		c.adviseLocalDriver(f, f.Add(finding.Problem, "not-csi", "%s is not CSI: kubelet mounts %s itself, so nothing can keep a second writer out. "+
			"csi-fence's local-driver serves the same directory, and no data moves.", what, directory), data)
	case c.Name != "" && !c.sharedOnPurpose():
		f.Add(finding.Problem, "not-csi", "%s is not CSI: kubelet mounts it itself, so nothing can keep a second writer out.", what).
			AddStep("Replace the PV with one of a CSI driver for the same storage. Set its reclaim policy to Retain first:", retainCommand(c.pv)...)
	}
}

func auditInlineHostPath(f *finding.List, w workload) {
	for _, volume := range w.spec.Volumes {
		// A static pod, such as the cluster's own etcd, cannot have a claim.
		if volume.HostPath == nil || w.Annotations[corev1.MirrorPodAnnotationKey] != "" {
			continue
		}
		if database := w.databaseOn(func(name string) bool { return name == volume.Name }); database != "" {
			f.Add(finding.Problem, "not-csi", "%s runs %s on hostPath %s, which is not CSI, so nothing can keep a second writer out.", w, database, volume.HostPath.Path).
				AddStep("Give it a claim on a PV of driver " + objects.LocalDriver + ", with that path.")
		}
	}
}
