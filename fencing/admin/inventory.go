package admin

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"golang.org/x/sync/errgroup"
	appsv1 "k8s.io/api/apps/v1"
	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/client-go/kubernetes/scheme"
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

	// namespace is the one that was listed, or empty for all of them and for files.
	namespace string
	// noStorage is why PVs or StorageClasses could not be listed.
	noStorage error
	// places has the index of each object that was added.
	places map[string]int
}

// Inventory lists one namespace, or all if it is empty. It reads nothing of csi-fence's, so it works before that is installed.
func (c *Client) Inventory(ctx context.Context, namespace string) (*Inventory, error) {
	if c.Kube == nil {
		return nil, errNoKubernetes
	}
	inv := &Inventory{namespace: namespace}
	core, apps, batch := c.Kube.CoreV1(), c.Kube.AppsV1(), c.Kube.BatchV1()
	var needed, storage errgroup.Group
	needed.Go(listInto(ctx, &inv.deployments, apps.Deployments(namespace).List))
	needed.Go(listInto(ctx, &inv.statefulSets, apps.StatefulSets(namespace).List))
	needed.Go(listInto(ctx, &inv.replicaSets, apps.ReplicaSets(namespace).List))
	needed.Go(listInto(ctx, &inv.daemonSets, apps.DaemonSets(namespace).List))
	needed.Go(listInto(ctx, &inv.cronJobs, batch.CronJobs(namespace).List))
	needed.Go(listInto(ctx, &inv.jobs, batch.Jobs(namespace).List))
	needed.Go(listInto(ctx, &inv.pods, core.Pods(namespace).List))
	needed.Go(listInto(ctx, &inv.claims, core.PersistentVolumeClaims(namespace).List))
	storage.Go(listInto(ctx, &inv.pvs, core.PersistentVolumes().List))
	storage.Go(listInto(ctx, &inv.classes, c.Kube.StorageV1().StorageClasses().List))
	inv.noStorage = storage.Wait()
	if err := needed.Wait(); err != nil {
		return nil, err
	}
	if inv.noStorage != nil && !apierrors.IsForbidden(inv.noStorage) {
		return nil, inv.noStorage
	}
	return inv, nil
}

// Add takes in an object from a file, in place of an earlier one of its name. It ignores kinds that have no bearing on volumes.
// decode fills a typed object, and namespace is for one that has none.
func (inv *Inventory) Add(kind metav1.TypeMeta, namespace string, decode func(any) error) error {
	// An operator's own StatefulSet or Job is another thing, of another shape.
	group := kind.GroupVersionKind().Group
	if strings.Contains(group, ".") && group != storagev1.GroupName {
		return nil
	}
	from := incoming{inv: inv, kind: kind.Kind, namespace: namespace, decode: decode}
	adders := map[string]func() error{
		"Deployment":            adder(from, &inv.deployments),
		"StatefulSet":           adder(from, &inv.statefulSets),
		"ReplicaSet":            adder(from, &inv.replicaSets),
		"DaemonSet":             adder(from, &inv.daemonSets),
		"CronJob":               adder(from, &inv.cronJobs),
		"Job":                   adder(from, &inv.jobs),
		"Pod":                   adder(from, &inv.pods),
		"PersistentVolumeClaim": adder(from, &inv.claims),
		"PersistentVolume":      adder(incoming{inv: inv, kind: kind.Kind, decode: decode}, &inv.pvs),
		"StorageClass":          adder(incoming{inv: inv, kind: kind.Kind, decode: decode}, &inv.classes),
	}
	if add, known := adders[kind.Kind]; known {
		return add()
	}
	// A mistyped workload that was passed over would make the audit look clean.
	if v1 := (schema.GroupVersion{Group: group, Version: "v1"}); slices.Contains([]string{"", "apps", "batch"}, group) && !scheme.Scheme.Recognizes(v1.WithKind(kind.Kind)) {
		return fmt.Errorf("%.64q has no kind %.64q, and Kubernetes would refuse it", kind.APIVersion, kind.Kind)
	}
	return nil
}

// incoming is an object on its way from a file into the inventory.
type incoming struct {
	inv             *Inventory
	kind, namespace string
	decode          func(any) error
}

func adder[T any, P interface {
	*T
	metav1.Object
}](from incoming, objects *[]P) func() error {
	return func() error {
		object := P(new(T))
		if err := cmp.Or(from.decode(object), checkSpelling(object)); err != nil {
			return err
		}
		object.SetNamespace(cmp.Or(object.GetNamespace(), from.namespace))
		object.SetName(cmp.Or(object.GetName(), object.GetGenerateName()))
		if object.GetName() == "" {
			return errors.New("it has no name")
		}
		key := from.kind + " " + object.GetNamespace() + "/" + object.GetName()
		if i, repeated := from.inv.places[key]; repeated {
			(*objects)[i] = object
			return nil
		}
		if from.inv.places == nil {
			from.inv.places = map[string]int{}
		}
		from.inv.places[key], *objects = len(*objects), append(*objects, object)
		return nil
	}
}

// checkSpelling refuses what the API server would refuse and an audit would misread.
func checkSpelling(object metav1.Object) error {
	switch o := object.(type) {
	case *appsv1.Deployment:
		return oneOf("strategy.type", o.Spec.Strategy.Type, appsv1.RecreateDeploymentStrategyType, appsv1.RollingUpdateDeploymentStrategyType)
	case *batchv1.CronJob:
		return oneOf("concurrencyPolicy", o.Spec.ConcurrencyPolicy, batchv1.AllowConcurrent, batchv1.ForbidConcurrent, batchv1.ReplaceConcurrent)
	case *appsv1.StatefulSet:
		for _, template := range o.Spec.VolumeClaimTemplates {
			if err := checkAccessModes(template.Spec.AccessModes); err != nil {
				return fmt.Errorf("claim template %.64q: %w", template.Name, err)
			}
		}
	case *corev1.PersistentVolumeClaim:
		return checkAccessModes(o.Spec.AccessModes)
	case *corev1.PersistentVolume:
		return checkAccessModes(o.Spec.AccessModes)
	}
	return nil
}

// checkAccessModes keeps a volume whose modes are missing or mistyped from passing for one that is shared on purpose.
func checkAccessModes(modes []corev1.PersistentVolumeAccessMode) error {
	if len(modes) == 0 {
		return errors.New("it has no accessModes, and Kubernetes would refuse it")
	}
	for _, mode := range modes {
		if err := oneOf("access mode", mode, corev1.ReadWriteOnce, corev1.ReadWriteOncePod, corev1.ReadWriteMany, corev1.ReadOnlyMany); err != nil {
			return err
		}
	}
	return nil
}

func oneOf[T ~string](field string, value T, known ...T) error {
	if value == "" || slices.Contains(known, value) {
		return nil
	}
	return fmt.Errorf("%s %.64q is not one of %v, and Kubernetes would refuse it", field, value, known)
}
