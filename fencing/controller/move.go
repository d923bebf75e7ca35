package controller

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/client-go/kubernetes"

	"github.com/csi-fence/csi-fence/fencing/internal/cluster"
	"github.com/csi-fence/csi-fence/fencing/internal/control"
	"github.com/csi-fence/csi-fence/fencing/internal/rules"
	"github.com/csi-fence/csi-fence/lease"
)

// MoveWorkloads does once, for volumes that an operator has taken from a node, what the controller does for those it takes.
// It is safe to repeat, and beside a running controller, which alone lifts the node's taint.
// Its error names any pod that has to stay, because it may still write another volume.
func MoveWorkloads(ctx context.Context, client kubernetes.Interface, store lease.Store, node string, released []lease.Volume) error {
	volumes, _, volumesErr := lease.List[lease.Volume](ctx, store)
	proxies, damaged, proxiesErr := lease.List[lease.Node](ctx, store)
	view, viewErr := viewOfNode(ctx, client, node)
	if err := errors.Join(volumesErr, proxiesErr, viewErr); err != nil {
		return err
	}
	r := rules.NewRecords(volumes, proxies, lease.Cluster{}, damaged)
	lost := rules.LostByNode(r, func(lease.Node) time.Duration { return 0 })[node]
	for _, v := range released {
		current, _ := r.Volume(v.Name())
		backAgain := current.Hold != nil && current.Hold.Node == node
		if !backAgain && !slices.ContainsFunc(lost, func(l lease.Volume) bool { return l.VolumeKey == v.VolumeKey }) {
			lost = append(lost, v)
		}
	}

	announce := func(event cluster.Event) { cluster.AnnounceNow(ctx, client, event) }
	for _, v := range released {
		// A proxy that sealed the volume has announced its own release.
		if v.LastRelease != nil && !slices.ContainsFunc(proxies, func(n lease.Node) bool { return n.Node == node && rules.ReportsSeal(n, v.Name()) }) {
			announce(cluster.ReleasedEvent(v))
		}
	}
	if len(lost) == 0 {
		return nil
	}
	move := rules.PlanMove(node, lost, r, view)
	if err := control.Move(ctx, store, api{client: client, announce: announce}, move, lost); err != nil || len(move.Stranded) == 0 {
		return err
	}
	var names []string
	for _, pod := range move.Stranded {
		names = append(names, pod.String())
	}
	return fmt.Errorf("pod %s stays on node %s, where it may still write another volume: release that one too", strings.Join(names, " and pod "), node)
}

func viewOfNode(ctx context.Context, client kubernetes.Interface, name string) (rules.View, error) {
	by := func(field string) metav1.ListOptions {
		return metav1.ListOptions{FieldSelector: fields.OneTermEqualSelector(field, name).String()}
	}
	nodes, nodesErr := client.CoreV1().Nodes().List(ctx, by(metav1.ObjectNameField))
	pods, podsErr := client.CoreV1().Pods("").List(ctx, by("spec.nodeName"))
	pvs, pvsErr := client.CoreV1().PersistentVolumes().List(ctx, metav1.ListOptions{})
	attachments, attachmentsErr := client.StorageV1().VolumeAttachments().List(ctx, metav1.ListOptions{})
	if err := errors.Join(nodesErr, podsErr, pvsErr, attachmentsErr); err != nil {
		return rules.View{}, err
	}
	return viewOf(objects{nodes: pointers(nodes.Items), pods: pointers(pods.Items), pvs: pointers(pvs.Items), attachments: pointers(attachments.Items)}), nil
}

func pointers[T object](items []T) []*T {
	list := make([]*T, len(items))
	for i := range items {
		list[i] = &items[i]
	}
	return list
}
