package explain

import (
	"cmp"
	"context"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"
	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"

	"github.com/csi-fence/csi-fence/fencing/admin/internal/client"
	"github.com/csi-fence/csi-fence/fencing/admin/internal/objects"
	"github.com/csi-fence/csi-fence/fencing/admin/internal/status"
	"github.com/csi-fence/csi-fence/fencing/internal/cluster"
	"github.com/csi-fence/csi-fence/fencing/internal/rules"
	"github.com/csi-fence/csi-fence/fencing/internal/verdict"
	"github.com/csi-fence/csi-fence/lease"
)

// podState is a pod, with the related objects that could be read.
type podState struct {
	pod *corev1.Pod
	now time.Time
	// records says where a person finds a record.
	records RecordPlace

	// claims and verdicts are by the claim's name.
	claims      map[string]*corev1.PersistentVolumeClaim
	verdicts    map[string]verdict.Claim
	pvs         []*corev1.PersistentVolume
	proxies     []verdict.Proxy
	pods        []*corev1.Pod
	replicaSets []*appsv1.ReplicaSet
	deployments []*appsv1.Deployment
	events      []*corev1.Event
	attachments []*storagev1.VolumeAttachment
	// nodes is nil if they may not be read.
	nodes map[string]*corev1.Node
}

func readRelated(ctx context.Context, c *client.Client, s *podState) (unseen []string, err error) {
	namespace := s.pod.Namespace
	var nodes []*corev1.Node
	optional := []struct {
		kind      string
		read      func() error
		forbidden bool
	}{
		{kind: "pods", read: objects.ListInto(ctx, &s.pods, c.Kube.CoreV1().Pods(namespace).List)},
		{kind: "replicasets", read: objects.ListInto(ctx, &s.replicaSets, c.Kube.AppsV1().ReplicaSets(namespace).List)},
		{kind: "deployments", read: objects.ListInto(ctx, &s.deployments, c.Kube.AppsV1().Deployments(namespace).List)},
		{kind: "nodes", read: objects.ListInto(ctx, &nodes, c.Kube.CoreV1().Nodes().List)},
		{kind: "volumeattachments", read: objects.ListInto(ctx, &s.attachments, c.Kube.StorageV1().VolumeAttachments().List)},
		{kind: "events", read: func() (err error) {
			warnings := fields.Set{"involvedObject.name": s.pod.Name, "involvedObject.kind": "Pod", "type": corev1.EventTypeWarning}
			s.events, err = objects.List[corev1.Event](ctx, c.Kube.CoreV1().Events(namespace).List, metav1.ListOptions{FieldSelector: warnings.String()})
			return err
		}},
	}
	var group errgroup.Group
	for i := range optional {
		group.Go(func() error {
			err := optional[i].read()
			if optional[i].forbidden = apierrors.IsForbidden(err); optional[i].forbidden {
				return nil
			}
			return err
		})
	}
	surveyed, err := status.Read(ctx, c, status.Selection{Namespace: namespace})
	if listed := group.Wait(); err != nil || listed != nil {
		return nil, cmp.Or(err, listed)
	}
	if surveyed.PVCsErr != nil {
		return nil, surveyed.PVCsErr
	}
	s.claims, s.verdicts = objects.ByName(surveyed.PVCs), map[string]verdict.Claim{}
	for _, claim := range surveyed.Claims() {
		if pvc := s.claims[claim.Name]; pvc != nil && pvc.Spec.VolumeName == claim.PV {
			s.verdicts[claim.Name] = s.withUsers(claim)
		}
	}
	if s.pvs = surveyed.Facts.PVs; surveyed.Source() == status.FromCluster {
		s.proxies = verdict.NewJudge(surveyed.Facts).Proxies()
	} else {
		unseen = append(unseen, "csi-fence's records")
	}
	for _, part := range optional {
		if part.forbidden {
			unseen = append(unseen, part.kind)
		}
	}
	if !slices.Contains(unseen, "nodes") {
		s.nodes = objects.ByName(nodes)
	}
	return unseen, nil
}

// withUsers names the pods of a hold whose record names none, as those of an older proxy do for readers and scope node.
func (s *podState) withUsers(c verdict.Claim) verdict.Claim {
	if c.Holder == nil || c.Holder.Pod.UID != "" || c.Holder.Others != nil {
		return c
	}
	var users lease.Users
	for _, object := range s.pods {
		if pod := cluster.PodOf(object); pod.Node != c.Holder.Node || object.Status.Phase != corev1.PodRunning || !pod.Uses(c.Ref) {
			continue
		} else if !pod.Writes(c.Ref) {
			users.Readers = append(users.Readers, pod.Pod)
		} else if c.Policy.Scope == lease.ScopeNode {
			users.Writers = append(users.Writers, pod.Pod)
		}
	}
	holder := *c.Holder
	holder.Others, c.Holder = &users, &holder
	return c
}

// podClaim is one of the pod's claims.
type podClaim struct {
	rules.ClaimUse
	Claim verdict.Claim
	// pvc is nil if the claim does not exist, and pv also if it may not be read.
	pvc *corev1.PersistentVolumeClaim
	pv  *corev1.PersistentVolume
}

func (s *podState) podClaims() []podClaim {
	var uses []podClaim
	for _, claimUse := range cluster.PodOf(s.pod).Claims {
		if i := slices.IndexFunc(uses, func(u podClaim) bool { return u.Name == claimUse.Name }); i >= 0 {
			uses[i].ReadOnly = uses[i].ReadOnly && claimUse.ReadOnly
			continue
		}
		u := podClaim{ClaimUse: claimUse, Claim: s.verdicts[claimUse.Name], pvc: s.claims[claimUse.Name]}
		u.Claim.Ref = lease.Ref{Namespace: s.pod.Namespace, Name: u.Name}
		u.pv = find(s.pvs, func(pv *corev1.PersistentVolume) bool { return pv.Name == u.Claim.PV })
		uses = append(uses, u)
	}
	return uses
}

// find returns the first match, or nil.
func find[T any](objects []*T, match func(*T) bool) *T {
	if i := slices.IndexFunc(objects, match); i >= 0 {
		return objects[i]
	}
	return nil
}

func controllerOf[T metav1.Object](object metav1.Object, candidates []T) (none T) {
	if owner := metav1.GetControllerOf(object); owner != nil {
		if i := slices.IndexFunc(candidates, func(candidate T) bool { return candidate.GetName() == owner.Name }); i >= 0 {
			return candidates[i]
		}
	}
	return none
}
