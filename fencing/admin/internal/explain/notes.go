package explain

import (
	"strings"

	"github.com/csi-fence/csi-fence/fencing/admin/internal/finding"
	"github.com/csi-fence/csi-fence/fencing/admin/internal/shell"
	"github.com/csi-fence/csi-fence/fencing/internal/verdict"
	"github.com/csi-fence/csi-fence/lease"
)

// explainNotes reports the proxies' notes about the volume, whatever the pod's state.
func (s *podState) explainNotes(f *finding.List, u podClaim) {
	c := u.Claim
	if c.Damaged {
		s.explainDamage(f, c)
	}
	for _, note := range c.Notes {
		here := note.Node == s.pod.Spec.NodeName
		switch {
		case note.Kind == lease.NoteTwoWriters:
			f.Add(finding.Problem, "two-writers", "volume %s has two writers: %s on node %s has no token. Neither is killed.", c.Ref, finding.PodText(note.Pod), note.Node).
				AddSecondWriterStep(note.Pod)
		case note.Kind == lease.NoteSealed && here:
			f.Add(finding.Problem, "sealed", "volume %s has been sealed on this pod's node for %s%s.", c.Ref, elapsed(note.Since, s.now), finding.Suffix(note.Detail)).
				AddStep("If the node sealed it because it could not reach the store, the seal ends when it can. Any other seal ends when no pod there uses the volume:", s.kubectl("delete", "pod", s.pod.Name)...)
		case note.Kind == lease.NoteWaiting, note.Kind == lease.NoteDamaged && c.Damaged:
		case here || c.Holder != nil && note.Node == c.Holder.Node:
			f.Add(finding.Problem, string(note.Kind), "node %s has reported volume %s as %s for %s%s.", note.Node, c.Ref, note.Kind, elapsed(note.Since, s.now), finding.Suffix(note.Detail)).
				AddNoteSteps(note.Kind, note.Node)
		}
	}
}

func (s *podState) explainDamage(f *finding.List, c verdict.Claim) {
	record := string(c.Record)
	found := f.Add(finding.Problem, "damaged", "volume %s takes no new pod: %s. A running writer goes on.", c.Ref, c.Why)
	if strings.Contains(c.Why, lease.ErrNewerFormat.Error()) {
		found.AddStep("Do not delete the record. Run the newer csi-fence everywhere:", "csi-fence", "status", "--nodes")
		return
	}
	found.AddStep("Stop every pod that waits for the volume: once the record is gone, any of them could get it while the writer runs.", s.kubectl("describe", "pvc", c.Name)...)
	const retaken = " The node that has the volume mounted takes it again."
	if namespace := s.records.LeaseNamespace; namespace != "" {
		found.AddStep("Remove the record's finalizer.", shell.Kubectl(namespace, "patch", "lease", record, "--type", "merge", "-p", `{"metadata":{"finalizers":null}}`)...)
		found.AddStep("Delete the record."+retaken, shell.Kubectl(namespace, "delete", "lease", record, "--ignore-not-found")...)
	} else {
		prefix := strings.TrimSuffix(s.records.EtcdPrefix, "/")
		found.AddStep("Delete the record, and any key under "+prefix+"/held/ that ends in its name."+retaken, "etcdctl", "del", prefix+"/records/"+record)
	}
	found.AddStep("Start the other pods once the writer shows as the holder:", "csi-fence", "status", c.Name, "-n", c.Namespace, "--watch")
}
