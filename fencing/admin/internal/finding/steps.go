package finding

import (
	"github.com/csi-fence/csi-fence/fencing/admin/internal/shell"
	"github.com/csi-fence/csi-fence/fencing/internal/verdict"
	"github.com/csi-fence/csi-fence/lease"
)

// AddNoteSteps adds the steps for a note of a proxy on this node.
func (f *Finding) AddNoteSteps(kind lease.NoteKind, node string) {
	if kind == lease.NoteReleasing {
		f.AddStep("The proxy keeps trying by itself. If this names a process or a pod, stop it: it keeps the volume open.")
	}
	f.AddLogStep("Find the driver's pod there, and read the logs of the driver and of its csi-fence container:", node)
}

// AddLogStep adds a step whose command lists the pods on a node, so that their logs can be read.
func (f *Finding) AddLogStep(text, node string) {
	f.AddStep(text, "kubectl", "get", "pods", "-A", "--field-selector", "spec.nodeName="+node)
}

// AddTaintSteps adds the steps for a node that keeps its taint because of p.
func (f *Finding) AddTaintSteps(p verdict.Proxy) {
	if p.State == verdict.Live {
		f.AddStep("The proxy has the driver unmount what the node has lost, and keeps trying. The controller then lifts the taint, and puts back one that is removed by hand.").
			AddLogStep("If that lasts, find the driver's pod there, and read the driver's log:", p.Node)
		return
	}
	f.AddStep("Bring the node and its proxy back. The proxy then cleans up, and the controller lifts the taint.").
		AddStep("If the machine is gone for good, delete its Node:", "kubectl", "delete", "node", p.Node)
}

// AddStaySteps adds the steps for a volume that should fail over, and has not yet.
func (f *Finding) AddStaySteps(h verdict.Holder) *Finding {
	switch {
	case h.Stays == lease.ObstacleMaintenance:
		f.AddStep("It is moved when the window ends. To end it now:", "csi-fence", "maintenance", "stop")
	case h.Stays == lease.ObstacleNoConsent:
		f.AddStep("A witness consents only while it can write to the store and to its own disk. To see their state:", "csi-fence", "status", "--nodes")
	case h.Stays == lease.ObstacleKubeletAlive:
		f.AddLogStep("Find the driver's pod there, and see why its csi-fence container does not run:", h.Node)
	case h.Stays == lease.ObstacleKubeletUnknown:
		f.AddStep("Upgrade the chart, which gives the controller the right to read them.")
	case h.Detaching() && h.Stays != lease.ObstacleDetachUnproven && h.Stays != lease.ObstacleDetachNotBegun:
		f.AddStep("It is released when the driver has detached it. Do not remove a finalizer: the node may still be writing. "+
			"Describe its attachment to node "+h.Node+" for the driver's error:", "kubectl", "get", "volumeattachments")
	}
	return f
}

// AddStrandedSteps adds the ways to free a volume whose proxy does not answer.
func (f *Finding) AddStrandedSteps(c verdict.Claim) {
	if c.Holder.Replaced {
		f.AddStep(CheckEarlierWriter+" Then free the volume:", append(ReleaseCommand(c), "--node-is-off")...)
		return
	}
	f.AddStep("Bring the node and its proxy back. It frees the volume as soon as nothing there has it mounted.").
		AddStep("Once the machine is powered off, or cut off from its storage, free the volume and move its pod:", append(ReleaseCommand(c), "--node-is-off")...)
}

// ReleaseCommand returns the words of a command that releases a held volume. One with no claim goes with all of its node's.
func ReleaseCommand(c verdict.Claim) []string {
	if c.Name == "" {
		return []string{"csi-fence", "release", "--node", c.Holder.Node, "--reason", "REASON"}
	}
	return []string{"csi-fence", "release", c.Name, "-n", c.Namespace, "--fencing-token", c.Holder.Token.String(), "--reason", "REASON"}
}

// AddSecondWriterStep adds the step for a pod that writes without the token, if its name is known.
func (f *Finding) AddSecondWriterStep(pod lease.Pod) {
	if pod.Name != "" {
		f.AddStep("Stop that pod, and then check the data:", shell.Kubectl(pod.Namespace, "delete", "pod", pod.Name)...)
	}
}
