package explain

import (
	"slices"

	corev1 "k8s.io/api/core/v1"

	"github.com/csi-fence/csi-fence/fencing/admin/internal/finding"
	"github.com/csi-fence/csi-fence/fencing/internal/cluster"
	"github.com/csi-fence/csi-fence/fencing/internal/verdict"
	"github.com/csi-fence/csi-fence/lease"
)

// explainRunning does not take Kubernetes' word. A node that is out of touch cannot report that it has sealed the pod.
func (s *podState) explainRunning(f *finding.List) {
	s.explainOwnNode(f)
	for _, u := range s.podClaims() {
		s.explainOwnProxy(f, u)
		s.explainTaken(f, u)
	}
	if i := slices.IndexFunc(s.pod.Status.Conditions, func(c corev1.PodCondition) bool {
		return c.Type == corev1.PodReady && c.Status == corev1.ConditionFalse
	}); i >= 0 && !f.Has(finding.Problem) {
		f.Add(finding.Problem, "not-ready", "the pod runs, and is not Ready%s.", finding.Suffix(s.pod.Status.Conditions[i].Message)).
			AddStep("Its Events say which probe fails:", s.kubectl("describe", "pod", s.pod.Name)...)
	}
}

// explainTaken is for a pod that has started, and whose volume is being taken from its node, or has been.
func (s *podState) explainTaken(f *finding.List, u podClaim) {
	c, node := u.Claim, s.pod.Spec.NodeName
	reported := slices.ContainsFunc(c.NotesOf(lease.NoteSealed), func(note verdict.Note) bool { return note.Node == node })
	if c.Verdict != verdict.Protected || reported || c.Policy.Shared && u.ReadOnly {
		return
	}
	last := c.LastRelease
	released := c.Holder == nil && last != nil && last.Node == node && last.At.After(s.pod.CreationTimestamp.Time) &&
		last.Evidence != lease.EvidenceUnmounted && last.Evidence != lease.EvidenceScopeOff
	switch {
	case released || s.runs() && c.Blocks(cluster.PodOf(s.pod), u.ClaimUse) && !c.Holder.Replaced:
		f.Add(finding.Problem, "sealed", "volume %s was taken from this pod. Its node stops the pod, or has already, and it never writes there again.", c.Ref).
			AddStep("Have it replaced:", s.kubectl("delete", "pod", s.pod.Name)...)
	case s.isHolder(c) && c.Holder.Seal != nil:
		f.Add(finding.Problem, "sealed", "this pod's node was asked to seal volume %s (%s), which stops the pod%s.", c.Ref, c.Holder.Seal.Evidence, finding.Suffix(c.Holder.Seal.Reason))
	}
}

func (s *podState) explainOwnProxy(f *finding.List, u podClaim) {
	c, node := u.Claim, s.pod.Spec.NodeName
	state := verdict.Live
	if proxy := s.ownProxy(u); proxy != nil {
		state = proxy.State
	} else if s.isHolder(c) && !c.Holder.Replaced {
		state = c.Holder.Proxy // This is all that a tenant sees.
	}
	if state != verdict.Silent && state != verdict.Stopped || s.nodeProblem(node) != "" {
		return
	}
	effect := "No new writer starts while it is down, or cannot reach the store."
	if s.isHolder(c) && (c.Policy.Failover == lease.FailoverAuto || c.Policy.WhyManual == lease.ObstacleNoController) {
		effect = "Under failover auto it has probably sealed the volume and stopped this pod, whatever Kubernetes shows."
	} else if s.runs() {
		effect = "The pod keeps running, but cannot be unmounted or replaced until the proxy is back."
	}
	f.Add(finding.Problem, "proxy-down", "the proxy of driver %s on this pod's node is %s. %s", c.Driver, state, effect).
		AddLogStep("Find the driver's pod, and read the log of its csi-fence container:", node)
}

// ownProxy returns nil if the pod's node does not run the volume's driver, or that cannot be read.
func (s *podState) ownProxy(u podClaim) *verdict.Proxy {
	if i := slices.IndexFunc(s.proxies, func(p verdict.Proxy) bool { return p.Node == s.pod.Spec.NodeName && p.Driver == u.Claim.Driver }); i >= 0 {
		return &s.proxies[i]
	}
	return nil
}
