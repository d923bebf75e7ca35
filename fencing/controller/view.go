package controller

import (
	"context"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/client-go/informers"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/tools/cache"

	"github.com/csi-fence/csi-fence/fencing/internal/cluster"
	"github.com/csi-fence/csi-fence/fencing/internal/rules"
	"github.com/csi-fence/csi-fence/fencing/internal/verdict"
	"github.com/csi-fence/csi-fence/lease"
)

// In a Node's status a CSI volume is kubernetes.io/csi/DRIVER^HANDLE.
const inUsePrefix, inUseSeparator = "kubernetes.io/csi/", "^"

// watched is the cluster as its informers see it.
type watched struct {
	factory                                 informers.SharedInformerFactory
	nodes, csiNodes, pods, pvs, attachments cache.SharedIndexInformer
	claims, classes                         cache.SharedIndexInformer
}

func watchCluster(ctx context.Context, client kubernetes.Interface) watched {
	factory := informers.NewSharedInformerFactoryWithOptions(client, 0, informers.WithTransform(trim))
	core, storage := factory.Core().V1(), factory.Storage().V1()
	w := watched{
		factory: factory, nodes: core.Nodes().Informer(), pods: core.Pods().Informer(), pvs: core.PersistentVolumes().Informer(),
		csiNodes: storage.CSINodes().Informer(), attachments: storage.VolumeAttachments().Informer(),
		claims: core.PersistentVolumeClaims().Informer(), classes: storage.StorageClasses().Informer(),
	}
	factory.Start(ctx.Done())
	return w
}

// trim drops the bulk of an object, since the controller keeps every pod and node of the cluster in memory.
func trim(object any) (any, error) {
	if accessor, err := meta.Accessor(object); err == nil {
		accessor.SetManagedFields(nil)
	}
	switch object := object.(type) {
	case *corev1.Pod:
		object.Spec.Volumes = slices.DeleteFunc(object.Spec.Volumes, func(v corev1.Volume) bool { return v.PersistentVolumeClaim == nil && v.Ephemeral == nil })
		own, ephemeral := cluster.Mounts(object.Spec)
		object.Spec.Containers, object.Spec.InitContainers = nil, nil
		if len(object.Spec.Volumes) > 0 {
			object.Spec.Containers = []corev1.Container{own}
		}
		if len(object.Spec.EphemeralContainers) > 0 {
			object.Spec.EphemeralContainers = []corev1.EphemeralContainer{{EphemeralContainerCommon: corev1.EphemeralContainerCommon(ephemeral)}}
		}
		object.Spec.Affinity, object.Spec.Tolerations = nil, nil
		object.Status = corev1.PodStatus{Phase: cluster.Phase(object.Status)}
	case *corev1.Node:
		object.Status.Images = nil
	}
	return object, nil
}

func (w watched) view() (rules.View, bool) {
	for _, informer := range []cache.SharedIndexInformer{w.nodes, w.csiNodes, w.pods, w.pvs, w.attachments} {
		if !informer.HasSynced() {
			return rules.View{}, false
		}
	}
	view := viewOf(objects{
		nodes: cached[corev1.Node](w.nodes), csiNodes: cached[storagev1.CSINode](w.csiNodes), pods: cached[corev1.Pod](w.pods),
		pvs: cached[corev1.PersistentVolume](w.pvs), attachments: cached[storagev1.VolumeAttachment](w.attachments),
	})
	if w.claims.HasSynced() && w.classes.HasSynced() {
		view.Policy = w.policyOf
	}
	return view, true
}

func (w watched) policyOf(v lease.Volume, defaults lease.Policy) lease.Policy {
	pv := cachedAs[corev1.PersistentVolume](w.pvs, v.PV)
	if pv == nil {
		return v.Hold.Policy
	}
	claim, class := cachedAs[corev1.PersistentVolumeClaim](w.claims, v.Claim.String()), cachedAs[storagev1.StorageClass](w.classes, pv.Spec.StorageClassName)
	return cluster.PolicyWhileHeld(pv, claim, class, defaults, v.Hold.Policy)
}

// cachedAs returns nil for a key that the informer does not have.
func cachedAs[T corev1.PersistentVolume | corev1.PersistentVolumeClaim | storagev1.StorageClass](informer cache.SharedIndexInformer, key string) *T {
	item, _, _ := informer.GetStore().GetByKey(key) // An informer's store cannot fail.
	object, _ := item.(*T)
	return object
}

type object interface {
	corev1.Node | corev1.Pod | corev1.PersistentVolume | storagev1.CSINode | storagev1.VolumeAttachment
}

func cached[T object](informer cache.SharedIndexInformer) []*T {
	var list []*T
	for _, item := range informer.GetStore().List() {
		list = append(list, item.(*T))
	}
	return list
}

type objects struct {
	nodes       []*corev1.Node
	csiNodes    []*storagev1.CSINode
	pods        []*corev1.Pod
	pvs         []*corev1.PersistentVolume
	attachments []*storagev1.VolumeAttachment
}

func viewOf(o objects) rules.View {
	view := rules.View{Nodes: map[string]rules.Node{}, PVs: map[string]lease.Name{}, Claims: map[lease.Ref]lease.Name{}}
	windows := map[string]bool{}
	for _, node := range o.nodes {
		view.Nodes[node.Name], windows[node.Name] = nodeOf(node), verdict.OnWindows.Matches(labels.Set(node.Labels))
	}
	for _, csiNode := range o.csiNodes {
		// No proxy runs on Windows, and no Linux pod fails over to it.
		if node, exists := view.Nodes[csiNode.Name]; exists && !windows[csiNode.Name] {
			for _, driver := range csiNode.Spec.Drivers {
				node.Drivers = append(node.Drivers, driver.Name)
			}
			view.Nodes[csiNode.Name] = node
		}
	}
	for _, pod := range o.pods {
		if p := cluster.PodOf(pod); len(p.Claims) > 0 {
			view.Pods = append(view.Pods, p)
		}
	}
	for _, pv := range o.pvs {
		view.PVs[pv.Name] = cluster.KeyOf(pv).Name()
		if claim := pv.Spec.ClaimRef; claim != nil && pv.Status.Phase != corev1.VolumeReleased {
			view.Claims[lease.Ref{Namespace: claim.Namespace, Name: claim.Name}] = view.PVs[pv.Name]
		}
	}
	for _, attachment := range o.attachments {
		if a := cluster.AttachmentOf(attachment); a.PV != "" {
			view.Attachments = append(view.Attachments, a)
		}
	}
	return view
}

func nodeOf(node *corev1.Node) rules.Node {
	n := rules.Node{
		OutOfService: slices.ContainsFunc(node.Spec.Taints, func(t corev1.Taint) bool { return t.Key == corev1.TaintNodeOutOfService }),
		Tainted:      slices.ContainsFunc(node.Spec.Taints, cluster.IsLostTaint),
		Zone:         node.Labels[corev1.LabelTopologyZone],
		Bars:         cluster.BarsOf(node),
		NotReady: slices.ContainsFunc(node.Status.Conditions, func(c corev1.NodeCondition) bool {
			return c.Type == corev1.NodeReady && c.Status == corev1.ConditionFalse
		}),
		// Unknown, not False: a kubelet that reports itself not ready is alive.
		KubeletSilent: slices.ContainsFunc(node.Status.Conditions, func(c corev1.NodeCondition) bool {
			return c.Type == corev1.NodeReady && c.Status == corev1.ConditionUnknown
		}),
	}
	for _, name := range node.Status.VolumesInUse {
		if key, csi := inUseKey(name); csi {
			n.InUse = append(n.InUse, key)
		}
	}
	return n
}

func inUseKey(name corev1.UniqueVolumeName) (key lease.VolumeKey, csi bool) {
	rest, csi := strings.CutPrefix(string(name), inUsePrefix)
	key.Driver, key.ID, _ = strings.Cut(rest, inUseSeparator)
	return key, csi
}
