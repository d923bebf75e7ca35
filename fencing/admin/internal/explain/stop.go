package explain

import (
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"

	"github.com/csi-fence/csi-fence/fencing/admin/internal/finding"
	"github.com/csi-fence/csi-fence/fencing/admin/internal/objects"
	"github.com/csi-fence/csi-fence/fencing/internal/verdict"
)

func (s *podState) explainTerminating(f *finding.List) {
	for _, finalizer := range s.pod.Finalizers {
		s.explainFinalizer(f, finalizer)
	}
	if problem := s.nodeProblem(s.pod.Spec.NodeName); problem != "" && objects.IsFinished(s.pod) {
		f.Add(finding.Info, "node-unreachable", "the pod's phase is %s, and node %s %s.", s.pod.Status.Phase, s.pod.Spec.NodeName, problem)
	}
	// kubelet sets the grace period to zero when it is done with a pod, and so does a force delete.
	if grace := s.pod.DeletionGracePeriodSeconds; grace == nil || *grace == 0 {
		s.explainStranded(f)
		return
	}
	switch deadline := s.pod.DeletionTimestamp.Time; {
	case s.nodeProblem(s.pod.Spec.NodeName) != "" || s.hasStrandedVolume():
		s.explainOwnNode(f)
	case s.now.Before(deadline):
		f.Add(finding.Info, "grace", "the pod is within its grace period.")
	default:
		stuck := f.Add(finding.Problem, "not-stopped", "the pod's grace period ended %s ago, and kubelet on node %s has not reported it stopped and unmounted.", elapsed(deadline, s.now), s.pod.Spec.NodeName).
			AddStep("Its Events may say why:", s.kubectl("events", "--for", "pod/"+s.pod.Name)...)
		for _, u := range s.podClaims() {
			if s.isHolder(u.Claim) && maySeal(u.Claim) && !isReleasing(u.Claim) {
				stuck.AddStep("To have the proxy kill it and free volume "+u.Claim.String()+":", finding.ReleaseCommand(u.Claim)...)
			}
		}
	}
}

func (s *podState) explainFinalizer(f *finding.List, finalizer string) {
	var states []string
	safe := true
	for _, u := range s.podClaims() {
		if u.pvc != nil && !u.ReadOnly {
			state, volumeSafe := s.safetyOf(u.Claim)
			states, safe = append(states, " Volume "+u.Claim.String()+" "+state+"."), safe && volumeSafe
		}
	}
	advice := "Whatever added the finalizer should remove it. If that is gone or stuck, remove it yourself:"
	if !safe {
		advice = "Make sure that the pod no longer runs on node " + s.pod.Spec.NodeName + ", or that the node is off. Only then remove the finalizer:"
	}
	// By value, since a list's order can change between reading this and running it.
	patch := fmt.Sprintf(`{"metadata":{"$deleteFromPrimitiveList/finalizers":[%q]}}`, finalizer)
	f.Add(finding.Problem, "finalizer", "finalizer %s keeps the pod's object. It is not csi-fence's, and no token waits for it.%s", finalizer, strings.Join(states, "")).
		AddStep(advice, s.kubectl("patch", "pod", s.pod.Name, "-p", patch)...)
}

// safetyOf says whether the volume would get a second writer if the pod's object went and a successor came.
func (s *podState) safetyOf(c verdict.Claim) (state string, safe bool) {
	const cannot = "cannot get two writers if you remove the finalizer: "
	switch {
	case c.Verdict != verdict.Protected:
		return fmt.Sprintf("can get two writers if you remove the finalizer: it is %s, so nothing keeps the next pod from writing beside this one", c.Verdict), false
	case s.isHolder(c):
		return cannot + "this pod still holds it, and the next pod waits until there is evidence that this one has stopped", true
	case c.Holder != nil && len(c.Holder.Users().Writers) > 0:
		return cannot + "it is held by " + c.Holder.String(), true
	default:
		return cannot + "its token is free", true
	}
}

func (s *podState) explainOwnNode(f *finding.List) {
	node := s.pod.Spec.NodeName
	if problem := s.nodeProblem(node); problem != "" && !objects.IsFinished(s.pod) {
		found := f.Add(finding.Problem, "node-unreachable", "node %s %s, so no kubelet starts or stops this pod. What ran there may still run.", node, problem)
		if s.nodes[node] != nil {
			found.AddStep("See since when:", "kubectl", "describe", "node", node)
		}
	}
	s.explainStranded(f)
}

// hasStrandedVolume reports whether the pod holds a volume through a proxy that does not answer.
func (s *podState) hasStrandedVolume() bool { return slices.ContainsFunc(s.podClaims(), s.isStranded) }

func (s *podState) isStranded(u podClaim) bool {
	// A pod that has yet to start is a waiter, whatever an earlier proxy recorded.
	waits := !s.runs() && s.pod.DeletionTimestamp == nil && s.isBlocked(u)
	return s.isHolder(u.Claim) && u.Claim.Holder.Proxy != verdict.Live && !waits
}

func (s *podState) explainStranded(f *finding.List) {
	// On a healthy node the remedy is to bring the proxy back, and explainOwnProxy gives it.
	if s.pod.DeletionTimestamp == nil && s.pod.Status.Phase == corev1.PodRunning && s.nodes != nil && s.nodeProblem(s.pod.Spec.NodeName) == "" {
		return
	}
	for _, u := range s.podClaims() {
		if s.isStranded(u) {
			s.explainUnreachableHolder(f, u.Claim)
		}
	}
}
