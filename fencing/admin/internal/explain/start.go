package explain

import (
	"cmp"
	"fmt"
	slashpath "path"
	"regexp"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/component-helpers/storage/volume"

	"github.com/csi-fence/csi-fence/fencing/admin/internal/finding"
	"github.com/csi-fence/csi-fence/fencing/admin/internal/objects"
	"github.com/csi-fence/csi-fence/fencing/internal/cluster"
	"github.com/csi-fence/csi-fence/fencing/internal/verdict"
)

func (s *podState) explainNotRunning(f *finding.List) {
	s.explainScheduling(f)
	s.explainOwnNode(f)
	s.explainDoubleVolumes(f)
	for _, u := range s.podClaims() {
		switch {
		case u.pvc == nil:
			f.Add(finding.Problem, "no-claim", "claim %s does not exist.", u.Claim.Ref).AddStep("Create it, or correct its name in the pod.", s.kubectl("get", "pvc")...)
		case u.pvc.DeletionTimestamp != nil:
			f.Add(finding.Problem, "no-claim", "claim %s is being deleted, so no new pod may use it.", u.Claim.Ref).
				AddStep("See what keeps it:", s.kubectl("describe", "pvc", u.Name)...)
		case u.Claim.PV == "":
			f.Add(finding.Problem, "unbound", "claim %s is not bound to a volume.", u.Claim.Ref).AddStep("Its Events say why:", s.kubectl("describe", "pvc", u.Name)...)
		case verdict.IsLost(u.pvc, u.pv):
			f.Add(finding.Problem, "unbound", "claim %s is lost: PV %s is gone, or bound to another claim.", u.Claim.Ref, u.Claim.PV).
				AddStep("Its Events say which:", s.kubectl("describe", "pvc", u.Name)...)
		case s.explainAffinity(f, u) || s.explainMissingDriver(f, u):
			// The pod could not mount it here if it were free, so its holder is not in the way.
		default:
			s.explainHolder(f, u)
			s.explainTaken(f, u)
			s.explainAttachment(f, u)
			s.explainPath(f, u)
			s.explainOwnProxy(f, u)
		}
	}
	s.explainContainers(f)
	s.quoteEvents(f)
}

func (s *podState) explainScheduling(f *finding.List) {
	if s.pod.Spec.NodeName != "" {
		return
	}
	why := "no scheduler has looked at it"
	for _, condition := range s.pod.Status.Conditions {
		if condition.Type == corev1.PodScheduled {
			why = condition.Message
		}
	}
	f.Add(finding.Problem, "unscheduled", "the pod has no node%s.", finding.Suffix(why)).AddStep("For the scheduler's latest word:", s.kubectl("describe", "pod", s.pod.Name)...)
	for _, p := range s.proxies {
		if node := s.nodes[p.Node]; p.Lost > 0 && node != nil && slices.ContainsFunc(node.Spec.Taints, cluster.IsLostTaint) {
			f.Add(finding.Warning, "node-tainted", "node %s is tainted, and takes no new pod until its proxy has cleaned up after the volumes that it lost%s.", p.Node, finding.Suffix(p.Releasing)).AddTaintSteps(p)
		}
	}
}

// explainDoubleVolumes finds a fault of kubelet's: it mounts such a volume under one of its names, and waits for the other.
func (s *podState) explainDoubleVolumes(f *finding.List) {
	first := map[string]string{}
	for _, v := range s.pod.Spec.Volumes {
		if v.PersistentVolumeClaim == nil {
			continue
		}
		claim := v.PersistentVolumeClaim.ClaimName
		volume := cmp.Or(string(s.verdicts[claim].Record), claim)
		if other, double := first[volume]; double && s.verdicts[claim].Driver != "" && !s.hasMounts() {
			f.Add(finding.Problem, "double-volume", "the pod's volumes %s and %s are one CSI volume. kubelet mounts it once, and waits for the other name for ever.", other, v.Name).
				AddStep("List it once under volumes, and mount that name twice under volumeMounts.")
		}
		first[volume] = cmp.Or(first[volume], v.Name)
	}
}

func (s *podState) explainMissingDriver(f *finding.List, u podClaim) (missing bool) {
	node := s.pod.Spec.NodeName
	if s.proxies == nil || node == "" || u.Claim.Driver == "" || s.ownProxy(u) != nil || s.nodeProblem(node) != "" {
		return false
	}
	f.Add(finding.Problem, "no-driver", "driver %s is not registered on node %s, so volume %s cannot be mounted there.", u.Claim.Driver, node, u.Claim.Ref).
		AddLogStep("Run the driver there, or keep the pod off that node. To see whether the driver has a pod there:", node)
	return true
}

func (s *podState) explainAffinity(f *finding.List, u podClaim) (excluded bool) {
	node := s.nodes[s.pod.Spec.NodeName]
	if u.pv == nil || node == nil || volume.CheckNodeAffinity(u.pv, node.Labels) == nil {
		return false
	}
	var allowed []string
	for name, other := range s.nodes {
		if volume.CheckNodeAffinity(u.pv, other.Labels) == nil {
			allowed = append(allowed, name)
		}
	}
	slices.Sort(allowed)
	where := "none of the cluster's nodes"
	if len(allowed) > 0 {
		where = "only " + verdict.Some("node", allowed)
	}
	f.Add(finding.Problem, "node-affinity", "the pod is on node %s, but the node affinity of PV %s allows %s. kubelet will never mount it here.", node.Name, u.pv.Name, where).
		AddStep("Have the pod scheduled again. If it gets the same node, look for a nodeName in its spec, or for a second scheduler.", s.kubectl("delete", "pod", s.pod.Name)...)
	return true
}

func (s *podState) explainAttachment(f *finding.List, u podClaim) {
	if slices.Contains(u.pvc.Spec.AccessModes, corev1.ReadWriteMany) || slices.Contains(u.pvc.Spec.AccessModes, corev1.ReadOnlyMany) || s.pod.Spec.NodeName == "" {
		return
	}
	for _, attachment := range s.attachments {
		pv, node := attachment.Spec.Source.PersistentVolumeName, attachment.Spec.NodeName
		if pv == nil || *pv != u.Claim.PV || node == s.pod.Spec.NodeName {
			continue
		}
		found := f.Add(finding.Problem, "multi-attach", "volume %s is still attached to node %s, and Kubernetes attaches it to one node at a time (Multi-Attach).", u.Claim.Ref, node)
		user := find(s.pods, func(pod *corev1.Pod) bool {
			return pod.Spec.NodeName == node && !objects.IsFinished(pod) && cluster.PodOf(pod).Uses(u.Claim.Ref)
		})
		switch {
		case attachment.Status.DetachError != nil:
			found.AddStep("The driver failed to detach it"+finding.Suffix(attachment.Status.DetachError.Message)+".", "kubectl", "describe", "volumeattachment", attachment.Name)
		case user != nil:
			found.AddStep("It is detached once pod "+user.Name+" has gone from there:", "csi-fence", "explain", user.Name, "-n", user.Namespace)
		default:
			found.AddStep("No pod wants it there. Kubernetes detaches it once that node has unmounted it, or after 6 minutes if the node is unreachable:",
				"kubectl", "get", "volumeattachment", attachment.Name, "--watch")
		}
	}
}

// explainPath relies on kubelet's Events, since only the node can see its directories.
func (s *podState) explainPath(f *finding.List, u podClaim) {
	path := objects.DirectoryOf(u.pv)
	if path != "" {
		path = slashpath.Clean(path)
	}
	event := s.latestEvent("FailedMount", path)
	if path == "" || event == nil {
		return
	}
	node := s.pod.Spec.NodeName
	what := "cannot be mounted"
	switch {
	case strings.Contains(event.Message, "not a mount point"):
		what = "is not a mount point, so writes would go to the node's own disk"
	case strings.Contains(event.Message, "does not exist"), strings.Contains(event.Message, "no such file"):
		what = "does not exist"
	}
	// Only the local driver knows the root that a relative path lies under, and its message has the whole path.
	if !strings.HasPrefix(path, "/") {
		path = cmp.Or(regexp.MustCompile(`(/[^"\s]*)?/`+regexp.QuoteMeta(path)).FindString(event.Message), path)
	}
	found := f.Add(finding.Problem, "path", "path %s of PV %s on node %s %s.", path, u.pv.Name, node, what)
	const retries = "and mount the disk again. kubelet retries within 2 minutes."
	if strings.HasPrefix(path, "/") {
		found.AddStep(fmt.Sprintf("On node %s, see what is there, %s", node, retries), "findmnt", "--target", path)
	} else {
		found.AddStep(fmt.Sprintf("On node %s, see what is at that path below the chart's localDriver.root, %s", node, retries))
	}
}

func (s *podState) explainContainers(f *finding.List) {
	for i, container := range s.pod.Status.InitContainerStatuses {
		if container.State.Running != nil && i < len(s.pod.Spec.InitContainers) && s.pod.Spec.InitContainers[i].RestartPolicy == nil {
			f.Add(finding.Problem, "container", "init container %s has not finished.", container.Name).AddStep("See what it does:", s.kubectl("logs", s.pod.Name, "-c", container.Name)...)
		}
	}
	for _, container := range slices.Concat(s.pod.Status.InitContainerStatuses, s.pod.Status.ContainerStatuses) {
		waiting := container.State.Waiting
		if ended := container.State.Terminated; ended != nil && ended.ExitCode != 0 {
			f.Add(finding.Problem, "container", "container %s has ended with exit code %d%s.", container.Name, ended.ExitCode, finding.Suffix(ended.Reason)).
				AddStep("See why it ended:", s.kubectl("logs", s.pod.Name, "-c", container.Name)...)
		}
		if waiting == nil || waiting.Reason == "ContainerCreating" || waiting.Reason == "PodInitializing" {
			continue
		}
		found := f.Add(finding.Problem, "container", "container %s is in %s%s.", container.Name, waiting.Reason, finding.Suffix(waiting.Message))
		if container.RestartCount > 0 {
			found.AddStep("See why it ended:", s.kubectl("logs", s.pod.Name, "-c", container.Name, "--previous")...)
		} else {
			found.AddStep("Its Events say more:", s.kubectl("describe", "pod", s.pod.Name)...)
		}
	}
}
