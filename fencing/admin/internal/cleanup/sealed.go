package cleanup

import (
	"cmp"
	"context"
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/csi-fence/csi-fence/fencing/admin/internal/client"
	"github.com/csi-fence/csi-fence/fencing/admin/internal/finding"
	"github.com/csi-fence/csi-fence/fencing/admin/internal/objects"
	"github.com/csi-fence/csi-fence/fencing/internal/cluster"
	"github.com/csi-fence/csi-fence/fencing/internal/records"
	"github.com/csi-fence/csi-fence/lease"
)

// A leftoverSeal is a volume that a proxy may have sealed before it went. Only a proxy lifts a seal, and a reboot ends it.
type leftoverSeal struct {
	volume lease.Subject
	node   string
	// writer is empty where the records name none, as under scope node.
	writer lease.Pod
	// taken is set if the volume has left the node, so that its pods there must not run again.
	taken bool
}

// leftoverSeals reads the records of proxies that have all gone.
func leftoverSeals(s records.Snapshot) (seals []leftoverSeal) {
	holders := map[lease.NodeKey]lease.Node{}
	for _, n := range s.Nodes {
		holders[n.NodeKey] = n
	}
	for _, v := range s.Volumes {
		if v.Hold != nil {
			// A proxy that could not withdraw its promise has kept it, and could not report that either.
			holder, known := holders[v.HolderKey()]
			promised := v.Hold.Policy.Failover == lease.FailoverAuto && (!known || holder.Promise != nil)
			if _, noted := sealNote(holder, v); promised || noted || v.Hold.Seal != nil {
				writers := v.Hold.Users().Writers
				for _, writer := range append(slices.Clip(writers), lease.Pod{})[:max(1, len(writers))] {
					seals = append(seals, leftoverSeal{volume: v.Subject, node: v.Hold.Node, writer: writer})
				}
			}
		}
		for _, n := range s.Nodes {
			if note, noted := sealNote(n, v); !v.HeldBy(n.Journal) && (noted || slices.Contains(n.Lost, v.Name())) {
				seals = append(seals, leftoverSeal{volume: v.Subject, node: n.Node, writer: note.Pod, taken: true})
			}
		}
	}
	return seals
}

func sealNote(n lease.Node, v lease.Volume) (lease.Note, bool) {
	for _, note := range n.Notes {
		if note.Kind == lease.NoteSealed && note.Volume == v.Name() {
			return note, true
		}
	}
	return lease.Note{}, false
}

// writers returns those of the pods that the seal would have frozen.
func (s leftoverSeal) writers(pods []*corev1.Pod) (frozen []lease.Pod) {
	for _, object := range pods {
		pod := cluster.PodOf(object)
		if !pod.Terminal && pod.Node == s.node && (pod.UID == s.writer.UID || s.writer.UID == "" && pod.Writes(s.volume.Claim)) {
			frozen = append(frozen, pod.Pod)
		}
	}
	return frozen
}

func (s leftoverSeal) advice(pod lease.Pod) string {
	if s.taken {
		return fmt.Sprintf("warning: %s may be left frozen on node %s, from which volume %s was taken. "+
			"Force-delete the pod, so that it cannot become a second writer, and then reboot the node.", finding.PodText(pod), s.node, s.volume)
	}
	return fmt.Sprintf("warning: %s may be left frozen on node %s, with volume %s sealed. "+
		"No proxy is left to lift the seal: if the pod does not run, reboot the node.", finding.PodText(pod), s.node, s.volume)
}

func reportLeftoverSeals(ctx context.Context, c *client.Client) error {
	snapshot, err := c.Snapshot(ctx)
	seals := leftoverSeals(snapshot)
	if len(seals) == 0 {
		return err
	}
	var pods []*corev1.Pod
	if c.Kube != nil {
		if pods, err = objects.List[corev1.Pod](ctx, c.Kube.CoreV1().Pods("").List, metav1.ListOptions{}); err != nil {
			return err
		}
	}
	slices.SortStableFunc(seals, func(a, b leftoverSeal) int { return cmp.Compare(a.node, b.node) })
	for _, seal := range seals {
		writers := []lease.Pod{seal.writer}
		if c.Kube != nil {
			writers = seal.writers(pods)
		}
		for _, pod := range writers {
			c.Progress(seal.advice(pod))
		}
	}
	return nil
}
