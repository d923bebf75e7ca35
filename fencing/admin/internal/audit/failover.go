package audit

import (
	"slices"

	corev1 "k8s.io/api/core/v1"

	"github.com/csi-fence/csi-fence/fencing/admin/internal/finding"
	"github.com/csi-fence/csi-fence/lease"
)

type use struct {
	claimUser
	*auditedClaim
}

func (c *auditedClaim) isAuto() bool {
	return c.policy.Failover == lease.FailoverAuto && c.policy.Scope != lease.ScopeOff
}

// auditFailover finds what makes auto go wrong for a pod. It reports each workload once for each cause.
func auditFailover(f *finding.List, claims []*auditedClaim, workloads []workload) {
	uses := map[*corev1.PodSpec][]use{}
	for _, c := range claims {
		for _, u := range c.users {
			uses[u.spec] = append(uses[u.spec], use{u, c})
		}
	}
	for _, w := range workloads {
		all := uses[w.spec]
		auto := slices.DeleteFunc(slices.Clone(all), func(u use) bool { return !u.isAuto() || u.readOnly && u.policy.Shared })
		if i := slices.IndexFunc(auto, use.hasSubPath); i >= 0 {
			f.Add(finding.Warning, "auto-subpath", "%s mounts a subPath of claim %s, whose failover is auto. If that file or directory is ever deleted or replaced, "+
				"the volume cannot be sealed, and the next outage resets the node.", w, auto[i].claim).
				AddStep("Mount the whole volume, or choose another failover for it.")
		}
		for _, a := range auto {
			if i := slices.IndexFunc(all, func(b use) bool { return b.staysBehind(a) }); i >= 0 {
				f.Add(finding.Warning, "mixed-failover", "%s uses claim %s, whose failover is auto, and writes claim %s, which does not fail over that way. "+
					"An outage stops the pod because of the first claim, and the second claim can keep the pod from moving.", w, a.claim, all[i].claim).
					AddStep("Give all the volumes that a pod writes the same failover.")
				break
			}
		}
	}
}

func (u use) hasSubPath() bool {
	return slices.ContainsFunc(slices.Concat(u.spec.InitContainers, u.spec.Containers), func(container corev1.Container) bool {
		return slices.ContainsFunc(container.VolumeMounts, func(m corev1.VolumeMount) bool { return m.SubPath+m.SubPathExpr != "" && u.isVolume(m.Name) })
	})
}

func (u use) staysBehind(auto use) bool {
	samePod := u.template == nil || auto.template == nil || u.ordinal == auto.ordinal
	return samePod && !u.readOnly && u.pvc != nil && !u.isAuto()
}
