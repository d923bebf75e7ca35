package explain

import (
	"slices"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/csi-fence/csi-fence/fencing/admin/internal/finding"
	"github.com/csi-fence/csi-fence/fencing/admin/internal/objects"
	"github.com/csi-fence/csi-fence/fencing/admin/internal/shell"
	"github.com/csi-fence/csi-fence/fencing/internal/cluster"
	"github.com/csi-fence/csi-fence/fencing/internal/verdict"
	"github.com/csi-fence/csi-fence/lease"
)

// isBlocked reports whether the volume's hold keeps the pod from mounting it.
func (s *podState) isBlocked(u podClaim) bool {
	c := u.Claim
	refused := s.ownNote(c, lease.NoteWaiting) != nil
	return (c.Verdict != verdict.Observing || refused) && c.Blocks(cluster.PodOf(s.pod), u.ClaimUse)
}

func (s *podState) ownNote(c verdict.Claim, kind lease.NoteKind) *verdict.Note {
	for _, note := range c.NotesOf(kind) {
		if note.Pod.UID == lease.PodUID(s.pod.UID) {
			return &note
		}
	}
	return nil
}

func (s *podState) explainHolder(f *finding.List, u podClaim) {
	c := u.Claim
	if !s.isBlocked(u) {
		if note := s.ownNote(c, lease.NoteWaiting); note != nil && !c.Damaged {
			f.Add(finding.Problem, "refused", "the proxy on node %s has refused volume %s for %s%s.", note.Node, c.Ref, elapsed(note.Since, s.now), finding.Suffix(note.Detail)).
				AddStep("kubelet tries again within 2 minutes. To follow it:", "csi-fence", "status", c.Name, "-n", c.Namespace, "--watch")
		}
		return
	}
	held := f.Add(finding.Problem, "held", "volume %s is held by %s (%s).", c.Ref, c.Holder, s.tokenAndAge(c))
	holders, stopping := s.holderPods(c)
	switch deployment := s.stuckRollout(holders); {
	case c.Holder.Proxy != verdict.Live:
		s.explainUnreachableHolder(f, c)
	case c.Holder.Detaching():
		held.AddStep("That node was silent, and is back. It releases the volume if it can seal it before the driver has detached it.").AddStaySteps(*c.Holder)
	case c.Holder.Seal != nil:
		held.AddStep("That node was asked to seal it, and releases it once the writer is stopped:", "csi-fence", "status", c.Name, "-n", c.Namespace, "--watch")
	case isReleasing(c):
		held.AddStep("That node is releasing it, and reports below what it waits for.")
	case stopping && !maySeal(c):
		held.AddStep("That pod was told to stop, but its node has not seen it unmounted with no process left. " +
			"The volume cannot be sealed, so only kubelet can free it: read kubelet's log on node " + c.Holder.Node + ".")
	case stopping:
		held.AddStep("That pod was told to stop, but its node has not seen it unmounted with no process left. "+
			"Once its grace period is over, the controller has it sealed, unless a maintenance window is open "+
			"or another pod there has this claim and writes a different volume. To have it killed now:", finding.ReleaseCommand(c)...)
	case deployment != nil:
		f.Add(finding.Problem, "rolling-update", "the rollout of Deployment %s can never finish: RollingUpdate keeps the old pod until this one is ready, and this one waits for the old pod's volume.", deployment.Name).
			AddStep("Stop the old pod first, now and in later rollouts:", finding.RecreateCommand(deployment.Namespace, deployment.Name)...)
	default:
		s.adviseWaiter(held, u, holders)
	}
}

// holderPods returns those that could be read, and whether every pod of the hold has been told to stop.
func (s *podState) holderPods(c verdict.Claim) (holders []*corev1.Pod, stopping bool) {
	users := c.Holder.Users()
	for i, user := range slices.Concat(users.Writers, users.Readers) {
		holder := find(s.pods, func(pod *corev1.Pod) bool { return lease.PodUID(pod.UID) == user.UID })
		if holder != nil {
			holders = append(holders, holder)
		}
		gone := holder == nil && len(s.pods) > 0 && user.Namespace == s.pod.Namespace
		// A reader does not keep a pod of its own node waiting.
		if i < len(users.Writers) || c.Holder.Node != s.pod.Spec.NodeName {
			stopping = (i == 0 || stopping) && (gone || holder != nil && (holder.DeletionTimestamp != nil || objects.IsFinished(holder)))
		}
	}
	return holders, stopping
}

// adviseWaiter is for a volume whose holder is healthy. It offers to delete a writer only if this pod is its standby.
func (s *podState) adviseWaiter(held *finding.Finding, u podClaim, holders []*corev1.Pod) {
	c, users := u.Claim, u.Claim.Holder.Users()
	onItsNode := "node " + c.Holder.Node + ". Give it a pod affinity to the holder."
	switch {
	case len(users.Writers)+len(users.Readers) == 0:
		held.AddStep("This pod starts when that node has unmounted it:", "csi-fence", "status", c.Name, "-n", c.Namespace, "--watch")
	case u.ReadOnly:
		held.AddStep("This pod only reads, so it can run beside the holder on " + onItsNode)
	case objects.MountsOnlyToRead(&s.pod.Spec, u.Name):
		held.AddStep("This pod sets readOnly only on its volumeMounts, which the CSI driver never sees. Set persistentVolumeClaim.readOnly too" + besideWriter(c) + ".")
	case len(users.Writers) == 0:
		held.AddStep("Nothing writes it, but a reader keeps it on that node. Give the reader a pod affinity to this pod, so that it follows.")
		for _, reader := range users.Readers {
			if reader.Name != "" {
				held.AddStep("To free the volume now, stop the reader:", shell.Kubectl(reader.Namespace, "delete", "pod", reader.Name)...)
			}
		}
	case c.Policy.Scope == lease.ScopeNode && c.Holder.Node != s.pod.Spec.NodeName:
		held.AddStep("Its scope is node, so this pod can share it only on " + onItsNode)
	case len(holders) == 1 && haveOneOwner(holders[0], s.pod):
		held.AddStep("This pod is a standby, and starts when that one stops. To hand the volume over now:", s.kubectl("delete", "pod", holders[0].Name)...)
	default:
		held.AddStep("This pod starts when that one stops. If it only reads, as a backup does, set persistentVolumeClaim.readOnly" + besideWriter(c) + ". " +
			"If it has to write, give it a claim of its own, or plan a stop of the holder's workload.")
	}
}

func haveOneOwner(a, b *corev1.Pod) bool {
	x, y := metav1.GetControllerOfNoCopy(a), metav1.GetControllerOfNoCopy(b)
	return x != nil && y != nil && x.UID == y.UID
}

func isReleasing(c verdict.Claim) bool {
	return slices.ContainsFunc(c.NotesOf(lease.NoteReleasing), func(note verdict.Note) bool { return note.Node == c.Holder.Node })
}

// maySeal reports whether asking the holder for a seal could free the volume.
func maySeal(c verdict.Claim) bool {
	return c.Holder.SealDeclined == "" && c.Policy.WhyManual != lease.ObstacleUnsealable
}

func besideWriter(c verdict.Claim) string {
	if c.Policy.Shared {
		return ""
	}
	return ", and run it on the writer's node"
}

// stuckRollout returns the Deployment that will not stop one of the holders until the pod is ready.
func (s *podState) stuckRollout(holders []*corev1.Pod) *appsv1.Deployment {
	next := controllerOf(s.pod, s.replicaSets)
	if next == nil {
		return nil
	}
	deployment := controllerOf(next, s.deployments)
	if deployment == nil || !objects.RolloutOf(deployment).KeepsOldPod || !slices.ContainsFunc(holders, func(holder *corev1.Pod) bool {
		old := controllerOf(holder, s.replicaSets)
		return old != nil && old != next && controllerOf(old, s.deployments) == deployment
	}) {
		return nil
	}
	return deployment
}

// explainUnreachableHolder lists the evidence that would free a volume whose proxy does not answer.
func (s *podState) explainUnreachableHolder(f *finding.List, c verdict.Claim) {
	node := c.Holder.Node
	if c.Holder.Replaced {
		f.Add(finding.Problem, "holder-unreachable", "volume %s is held by an earlier proxy of node %s. The one that runs there now has another state directory, and cannot release it.", c.Ref, node).
			AddStrandedSteps(c)
		return
	}
	state := map[verdict.ProxyState]string{verdict.Silent: "is silent", verdict.Stopped: "has stopped", verdict.Absent: "has no record"}[c.Holder.Proxy]
	if problem := s.nodeProblem(node); problem != "" {
		state += ", and the node " + problem
	}
	lost := f.Add(finding.Problem, "holder-unreachable", "the proxy that holds volume %s on node %s %s. That is no evidence that the writer has stopped, so the volume stays held.", c.Ref, node, state)
	switch {
	case c.Holder.Stays != "":
		lost.AddStep("It has not failed over, because " + c.WhyItStays() + ".").AddStaySteps(*c.Holder)
	case c.Holder.Detaching():
		lost.AddStaySteps(*c.Holder)
	case c.Policy.WhyManual != "":
		lost.AddStep("It does not fail over by itself, because " + c.Policy.WhyManual.String() + ".")
	case c.Policy.Failover == lease.FailoverAuto && c.Holder.Proxy == verdict.Silent:
		lost.AddStep("Its failover is auto: the controller frees it once the node's deadline to stop its writers has passed.", "csi-fence", "status", c.Name, "-n", c.Namespace, "--watch")
	case c.Policy.Failover == lease.FailoverDetach:
		lost.AddStep("Its failover is detach: the controller frees it once kubelet is silent too, and the driver has detached it.",
			"csi-fence", "status", c.Name, "-n", c.Namespace, "--watch")
	}
	lost.AddStrandedSteps(c)
	// The taint may be wrong, so it stands in for neither a witness's consent nor the end of a detach.
	awaitsBetter := c.Holder.Stays != "" && c.Policy.Failover == lease.FailoverAuto || c.Holder.Detaching() && c.Holder.Stays != lease.ObstacleDetachUnproven
	if s.nodes[node] != nil && !objects.IsReady(s.nodes[node]) && !awaitsBetter {
		lost.AddStep("Or, once it is off, declare the whole node dead:", "kubectl", "taint", "node", node, corev1.TaintNodeOutOfService+"=nodeshutdown:NoExecute")
	}
}

// nodeProblem returns what is wrong with a node as the end of a sentence, or "" if nothing is known to be.
func (s *podState) nodeProblem(name string) string {
	switch node := s.nodes[name]; {
	case s.nodes == nil || name == "":
		return ""
	case node == nil:
		return "no longer exists"
	case !objects.IsReady(node):
		return "is not Ready"
	default:
		return ""
	}
}
