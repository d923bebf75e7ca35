package audit

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"

	appsv1 "k8s.io/api/apps/v1"
	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/client-go/kubernetes/scheme"
)

// Add implements admin.Inventory.Add.
func (inv *Inventory) Add(kind metav1.TypeMeta, namespace string, decode func(any) error) error {
	// A custom resource may also be called StatefulSet or Job, but has other fields.
	group := kind.GroupVersionKind().Group
	from := fileObject{inv: inv, kind: kind.Kind, namespace: namespace, decode: decode}
	if strings.Contains(group, ".") && group != storagev1.GroupName {
		return inv.addCustom(kind, from)
	}
	adders := map[string]func() error{
		"Deployment":            adder(from, &inv.deployments),
		"StatefulSet":           adder(from, &inv.statefulSets),
		"ReplicaSet":            adder(from, &inv.replicaSets),
		"DaemonSet":             adder(from, &inv.daemonSets),
		"ReplicationController": adder(from, &inv.controllers),
		// The fields that matter are the same in every version.
		"HorizontalPodAutoscaler": adder(from, &inv.autoscalers),
		"CSINode":                 adder(fileObject{inv: inv, kind: kind.Kind, decode: decode}, &inv.csiNodes),
		"CronJob":                 adder(from, &inv.cronJobs),
		"Job":                     adder(from, &inv.jobs),
		"Pod":                     adder(from, &inv.pods),
		"PersistentVolumeClaim":   adder(from, &inv.claims),
		"PersistentVolume":        adder(fileObject{inv: inv, kind: kind.Kind, decode: decode}, &inv.pvs),
		"StorageClass":            adder(fileObject{inv: inv, kind: kind.Kind, decode: decode}, &inv.classes),
	}
	if add, known := adders[kind.Kind]; known {
		return add()
	}
	// A mistyped workload that was passed over would make the audit look clean.
	if v1 := (schema.GroupVersion{Group: group, Version: "v1"}); slices.Contains([]string{"", "apps", "batch", "autoscaling"}, group) && !scheme.Scheme.Recognizes(v1.WithKind(kind.Kind)) {
		return fmt.Errorf("%.64q has no kind %.64q, and Kubernetes would refuse it", kind.APIVersion, kind.Kind)
	}
	return nil
}

// fileObject is an object in a file that has yet to be decoded.
type fileObject struct {
	inv             *Inventory
	kind, namespace string
	decode          func(any) error
}

func adder[T any, P interface {
	*T
	metav1.Object
}](from fileObject, objects *[]P) func() error {
	return func() error {
		object := P(new(T))
		if err := cmp.Or(from.decode(object), validate(object)); err != nil {
			return err
		}
		object.SetNamespace(cmp.Or(object.GetNamespace(), from.namespace))
		object.SetName(cmp.Or(object.GetName(), object.GetGenerateName()))
		if object.GetName() == "" {
			return errors.New("it has no name")
		}
		key := from.kind + " " + object.GetNamespace() + "/" + object.GetName()
		if i, repeated := from.inv.indexes[key]; repeated {
			(*objects)[i] = object
			return nil
		}
		if from.inv.indexes == nil {
			from.inv.indexes = map[string]int{}
		}
		from.inv.indexes[key], *objects = len(*objects), append(*objects, object)
		return nil
	}
}

// validate refuses what the API server would refuse and an audit would misread.
func validate(object metav1.Object) error {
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

// checkAccessModes refuses missing or mistyped modes. Such a volume would look as if it were shared on purpose.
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
