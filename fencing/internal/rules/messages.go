package rules

import (
	"cmp"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/csi-fence/csi-fence/lease"
)

// Holder says who has a held volume, where, and since when.
func Holder(r lease.Volume) string {
	who := OnNode(r.Hold.Users(), r.Hold.Node)
	if r.Token == 0 {
		return who // It was adopted, and is not recorded yet.
	}
	return fmt.Sprintf("%s (token %d, since %s)", who, r.Token, r.Hold.Since.Format(time.RFC3339))
}

// LocalHolder returns, for a message, the record that a pod of this node would have.
func LocalHolder(e Entry, pod lease.Pod, self Self) lease.Volume {
	hold := &lease.Hold{Node: self.Node, Journal: self.Journal, Policy: e.Policy, Writer: pod, Since: e.Since}
	return lease.Volume{Subject: e.Subject, Token: e.Token, Hold: hold}
}

// SecondWriters returns the pods that use a volume against its record, and a message. The message is empty if there are none.
// absent are the paths in doubt that are not mounted. They keep a hold, and write nothing.
func SecondWriters(e Entry, r lease.Volume, absent []string, self Self) ([]lease.Pod, string) {
	const remedy = "csi-fence stops neither: stop one of them."
	sealed := e.Seal.ForGood()
	for _, m := range e.Mounts {
		if m.State == Prepared || slices.Contains(absent, m.Path) {
			e = e.Without(m.Path)
		}
	}
	switch writers := e.Writers(); {
	case !e.NeedsHold() || sealed:
		return nil, ""
	case r.Hold != nil && !r.HeldBy(self.Journal):
		users := lease.Hold{Others: e.usersBesides(lease.Pod{})}.Users()
		pods := slices.Concat(users.Writers, users.Readers)
		if len(pods) == 0 {
			for _, pod := range PodsBehind(Mount{}, e.Claim, self.Pods) {
				pods = append(pods, pod.Pod)
			}
		}
		return pods[:min(len(pods), mostUsers)], fmt.Sprintf("volume %s is mounted by %s, while it is held by %s. %s", e.Subject, OnNode(users, self.Node), Holder(r), remedy)
	case e.Policy.Scope == lease.ScopePod && len(writers) > 1:
		message := fmt.Sprintf("volume %s is written by pods %s and %s on node %s. %s", e.Subject, writers[0], writers[1], self.Node, remedy)
		return e.usersBesides(cmp.Or(e.Writer, writers[0])).Writers, message
	default:
		return nil, ""
	}
}

// Releasing says what a mount that is on its way out is waiting for, or nothing.
func Releasing(m Mount, failures UndoFailures, openers []Opener) string {
	call := "NodeUnpublishVolume"
	if m.IsStaging() {
		call = "NodeUnstageVolume"
	}
	switch {
	case m.State == Unmounting && failures.Count > 0:
		return fmt.Sprintf("the driver fails %s with %s: read the driver's log on this node for the reason. "+
			"The call is repeated, at least every 2 minutes. If the driver cannot be fixed, reboot the node", call, failures.Code)
	case m.State == Unmounting:
		return "the driver has not finished unmounting it"
	case m.KeptOpen:
		return "it is unmounted, and " + KeptOpenBy(openers)
	case m.State == Unmounted:
		return "it is unmounted, and the pod still has processes or subPath mounts, or kubelet is stopped, or a seal is still flushing it"
	default:
		return ""
	}
}

// KeptOpenBy says who keeps an unmounted volume open, and what to do about it.
func KeptOpenBy(openers []Opener) string {
	const named = 3
	if len(openers) == 0 {
		return "the kernel still has it open. Look for a container or process with its own copy of the node's mounts, or for stalled storage"
	}
	var names []string
	for _, opener := range openers[:min(named, len(openers))] {
		names = append(names, opener.String())
	}
	if len(openers) > named {
		names = append(names, fmt.Sprintf("%d more", len(openers)-named))
	}
	return fmt.Sprintf("still kept open by %s. Stop that, and the volume is released", strings.Join(names, ", "))
}

// HeldMessage tells a waiter who is in its way, and what to do about it.
func HeldMessage(subject lease.Subject, r lease.Volume, waiter Pod, self Self) string {
	return fmt.Sprintf("volume %s is held by %s. %s", subject, Holder(r), remedy(r, waiter, self))
}

func remedy(r lease.Volume, waiter Pod, self Self) string {
	const starts = "This pod starts when that one stops."
	users := r.Hold.Users()
	writer := append(slices.Clip(users.Writers), lease.Pod{})[0]
	// Only the pods of this node are known here.
	holder, known := FindPod(self.Pods, writer.UID)
	switch deployment, rolling := rollout(waiter, writer); {
	case r.Hold.Node == self.Node && r.Hold.Journal != self.Journal:
		return "That is another machine of this name, or this one before its state directory was lost. " +
			"Once it has stopped writing, free the volume with csi-fence release --node-is-off."
	case known && !holder.Active() || !known && r.Hold.Node == self.Node && len(self.Pods) > 0:
		return "That pod is stopping. This pod starts when it has stopped and is unmounted."
	case rolling && known:
		return fmt.Sprintf("%s If Deployment %s uses RollingUpdate, it will wait forever: set strategy.type to Recreate.", starts, deployment)
	case rolling:
		return fmt.Sprintf("%s If it is not being stopped, RollingUpdate is waiting for this pod first: set strategy.type of Deployment %s to Recreate.", starts, deployment)
	case writer.UID == "" && len(users.Readers) > 0:
		return "A reader keeps the volume on its node. This pod starts when no pod there uses it: stop the reader, or run both on one node."
	case writer.UID == "":
		return "This pod starts when that node has unmounted it. If the node is lost, see csi-fence explain."
	case r.Hold.Node == self.Node || r.Hold.Policy.Shared:
		return starts + " If it only reads, set persistentVolumeClaim.readOnly to run it beside the writer."
	case r.Hold.Policy.Scope == lease.ScopeNode:
		return "This pod starts when no pod of that node uses it. To share it, run them on one node. If that node is lost, see csi-fence explain."
	default:
		return starts + " If that node is lost, see csi-fence explain."
	}
}

// A Deployment's pods are named DEPLOYMENT-HASH-SUFFIX, and its ReplicaSets DEPLOYMENT-HASH.
var lastWord = regexp.MustCompile(`-[a-z0-9]+$`)

// rollout reports whether the two pods come from different revisions of one Deployment.
func rollout(waiter Pod, holder lease.Pod) (deployment string, rolling bool) {
	deployment = lastWord.ReplaceAllString(waiter.OwnerName, "")
	holderSet := lastWord.ReplaceAllString(holder.Name, "")
	return deployment, waiter.OwnerKind == "ReplicaSet" && waiter.Namespace == holder.Namespace && holderSet != waiter.OwnerName &&
		holderSet != deployment && lastWord.ReplaceAllString(holderSet, "") == deployment
}

// KeptOpenMessage tells a pod of the same node why it has to wait.
func KeptOpenMessage(e Entry, node string, openers []Opener) string {
	return fmt.Sprintf("volume %s was unmounted on node %s, and %s.", e.Subject, node, KeptOpenBy(openers))
}

// SealedMessage says why a volume cannot be used on this node, and what comes next.
func SealedMessage(e Entry, node string) string {
	switch {
	case e.Seal == SealPromise || e.Seal == Unsealed && e.Reclaimed == "" && e.Promised():
		return fmt.Sprintf("volume %s is sealed on node %s, which could not reach the store (the API server, or etcd) in time. "+
			"It resumes when the node reaches the store, unless it has moved by then.", e.Subject, node)
	case e.Seal == SealAsked || e.Seal == Unsealed && e.Reclaimed == "":
		return fmt.Sprintf("volume %s is being taken from node %s, which stops its writers first. "+
			"csi-fence status shows who asked and why.", e.Subject, node)
	case e.Seal == Unsealed:
		return fmt.Sprintf("volume %s was unstaged on node %s by its proxy, and kubelet has not noticed. "+
			"Delete this pod, so that kubelet stages the volume again.", e.Subject, node)
	default:
		return fmt.Sprintf("volume %s was taken from node %s, and its mount there never becomes writable again. "+
			"Delete the pods that use it on that node, so that kubelet unmounts it.", e.Subject, node)
	}
}

// ReleasedMessage describes a record's last release.
func ReleasedMessage(r lease.Volume) string {
	release := r.LastRelease
	who := OnNode(lease.Hold{Writer: release.Writer, Others: release.Others}.Users(), release.Node)
	message := fmt.Sprintf("volume %s was released from %s (token %d). Evidence: %s", r.Subject, who, release.Token, release.Evidence)
	if release.Reason != "" {
		message += fmt.Sprintf(", %q", release.Reason)
	}
	if release.By != "" {
		message += fmt.Sprintf(", by %q", release.By)
	}
	return message + "."
}

// NoteKinds lists every kind of note, for metrics.
var NoteKinds = []lease.NoteKind{
	lease.NoteWaiting, lease.NoteReleasing, lease.NoteTwoWriters, lease.NoteUnrecorded, lease.NoteSealed, lease.NoteDamaged,
}
