package audit

import (
	"context"
	"sync"

	"golang.org/x/sync/errgroup"
	appsv1 "k8s.io/api/apps/v1"
	autoscalingv1 "k8s.io/api/autoscaling/v1"
	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/csi-fence/csi-fence/fencing/admin/internal/client"
	"github.com/csi-fence/csi-fence/fencing/admin/internal/objects"
)

// Inventory is the objects that an audit looks at, from a cluster or from files.
type Inventory struct {
	deployments  []*appsv1.Deployment
	statefulSets []*appsv1.StatefulSet
	replicaSets  []*appsv1.ReplicaSet
	daemonSets   []*appsv1.DaemonSet
	cronJobs     []*batchv1.CronJob
	jobs         []*batchv1.Job
	pods         []*corev1.Pod
	claims       []*corev1.PersistentVolumeClaim
	pvs          []*corev1.PersistentVolume
	classes      []*storagev1.StorageClass
	csiNodes     []*storagev1.CSINode
	controllers  []*corev1.ReplicationController
	autoscalers  []*autoscalingv1.HorizontalPodAutoscaler
	// customs are the objects of other kinds, from files.
	customs []*custom

	// live is set for a cluster, and not for files.
	live bool
	// namespace is the one that was listed, or empty for all of them and for files.
	namespace string
	// storageErr is why PVs or StorageClasses could not be listed.
	storageErr error
	// unseen are the other kinds that could not be listed.
	unseen []string
	// indexes has the index of each object that was added.
	indexes map[string]int
}

// ReadInventory implements admin.Client.Inventory.
func ReadInventory(ctx context.Context, c *client.Client, namespace string) (*Inventory, error) {
	if c.Kube == nil {
		return nil, client.ErrNoKubernetes
	}
	inv := &Inventory{live: true, namespace: namespace}
	core, apps, batch := c.Kube.CoreV1(), c.Kube.AppsV1(), c.Kube.BatchV1()
	var needed, storage errgroup.Group
	needed.Go(objects.ListInto(ctx, &inv.deployments, apps.Deployments(namespace).List))
	needed.Go(objects.ListInto(ctx, &inv.statefulSets, apps.StatefulSets(namespace).List))
	needed.Go(objects.ListInto(ctx, &inv.replicaSets, apps.ReplicaSets(namespace).List))
	needed.Go(objects.ListInto(ctx, &inv.daemonSets, apps.DaemonSets(namespace).List))
	needed.Go(objects.ListInto(ctx, &inv.cronJobs, batch.CronJobs(namespace).List))
	needed.Go(objects.ListInto(ctx, &inv.jobs, batch.Jobs(namespace).List))
	needed.Go(objects.ListInto(ctx, &inv.pods, core.Pods(namespace).List))
	needed.Go(objects.ListInto(ctx, &inv.claims, core.PersistentVolumeClaims(namespace).List))
	storage.Go(objects.ListInto(ctx, &inv.pvs, core.PersistentVolumes().List))
	storage.Go(objects.ListInto(ctx, &inv.classes, c.Kube.StorageV1().StorageClasses().List))
	optional := map[string]func() error{
		"ReplicationControllers":   objects.ListInto(ctx, &inv.controllers, core.ReplicationControllers(namespace).List),
		"HorizontalPodAutoscalers": objects.ListInto(ctx, &inv.autoscalers, c.Kube.AutoscalingV1().HorizontalPodAutoscalers(namespace).List),
		"CSINodes":                 objects.ListInto(ctx, &inv.csiNodes, c.Kube.StorageV1().CSINodes().List),
	}
	var mu sync.Mutex
	for kind, list := range optional {
		needed.Go(func() error {
			if err := list(); !apierrors.IsForbidden(err) {
				return err
			}
			mu.Lock()
			defer mu.Unlock()
			inv.unseen = append(inv.unseen, kind)
			return nil
		})
	}
	inv.storageErr = storage.Wait()
	if err := needed.Wait(); err != nil {
		return nil, err
	}
	if inv.storageErr != nil && !apierrors.IsForbidden(inv.storageErr) {
		return nil, inv.storageErr
	}
	return inv, nil
}
