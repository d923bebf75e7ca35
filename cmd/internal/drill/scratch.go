package drill

import (
	"context"
	"errors"
	"fmt"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/rand"
)

// drillLabel is on all that a drill makes, with the drill's name.
const drillLabel = "csi-fence.io/drill"

// scratch is the claim and the pods of one drill.
type scratch struct {
	Config
	name, driver string
	writers      []*writer
}

func newScratch(ctx context.Context, config Config) (*scratch, error) {
	kube := config.Admin.Kube
	class, err := kube.StorageV1().StorageClasses().Get(ctx, config.StorageClass, metav1.GetOptions{})
	if err != nil {
		return nil, err
	}
	if class.Provisioner == "kubernetes.io/no-provisioner" {
		return nil, fmt.Errorf("class %s makes no new volumes, and the drill uses none that exists", class.Name)
	}
	volumes, err := kube.CoreV1().PersistentVolumes().List(ctx, metav1.ListOptions{})
	if err != nil {
		return nil, err
	}
	for _, pv := range volumes.Items {
		if pv.Spec.StorageClassName == class.Name && pv.Spec.ClaimRef == nil {
			return nil, fmt.Errorf("PV %s of class %s is free, so Kubernetes could give it to the scratch claim, and it may have data: "+
				"reserve it with a claimRef, or drill a copy of the class", pv.Name, class.Name)
		}
	}
	if config.Image == "" {
		controller, err := kube.AppsV1().Deployments(config.Admin.Namespace).Get(ctx, "csi-fence-controller", metav1.GetOptions{})
		if err != nil {
			return nil, fmt.Errorf("pass --image, since the controller's image is not known: %w", err)
		}
		config.Image, config.PullSecrets = controller.Spec.Template.Spec.Containers[0].Image, controller.Spec.Template.Spec.ImagePullSecrets
	}
	return &scratch{Config: config, name: "csi-fence-drill-" + rand.String(5), driver: class.Provisioner}, nil
}

func (s *scratch) meta(name string) metav1.ObjectMeta {
	return metav1.ObjectMeta{Name: name, Labels: map[string]string{drillLabel: s.name}}
}

func (s *scratch) createClaim(ctx context.Context) error {
	_, err := s.Admin.Kube.CoreV1().PersistentVolumeClaims(s.Namespace).Create(ctx, &corev1.PersistentVolumeClaim{
		ObjectMeta: s.meta(s.name),
		Spec: corev1.PersistentVolumeClaimSpec{
			StorageClassName: &s.StorageClass, AccessModes: []corev1.PersistentVolumeAccessMode{corev1.ReadWriteOnce},
			Resources: corev1.VolumeResourceRequirements{Requests: s.Size},
		},
	}, metav1.CreateOptions{})
	return err
}

// remove deletes the pods and the claim. Like all deletions of the drill's own objects, it goes by the drill's label or name.
func (s *scratch) remove(ctx context.Context) error {
	s.Admin.Progress("Removing the scratch claim and its pods ...")
	if err := errors.Join(s.stopAll(ctx), s.removeClaim(ctx)); err != nil {
		return fmt.Errorf("the drill could not clean up: %w\nTo do it by hand: kubectl -n %s delete pods,pvc -l %s=%s", err, s.Namespace, drillLabel, s.name)
	}
	return nil
}

func (s *scratch) removeClaim(ctx context.Context) error {
	claims, volumes := s.Admin.Kube.CoreV1().PersistentVolumeClaims(s.Namespace), s.Admin.Kube.CoreV1().PersistentVolumes()
	claim, err := claims.Get(ctx, s.name, metav1.GetOptions{})
	if err != nil {
		return unlessGone(err)
	}
	// A class with the policy Retain would keep the volume. Only one that was made for this very claim has this name.
	made := "pvc-" + string(claim.UID)
	if pv, getErr := volumes.Get(ctx, made, metav1.GetOptions{}); getErr == nil && pv.Spec.PersistentVolumeReclaimPolicy != corev1.PersistentVolumeReclaimDelete {
		_, err = volumes.Patch(ctx, made, types.MergePatchType, []byte(`{"spec":{"persistentVolumeReclaimPolicy":"Delete"}}`), metav1.PatchOptions{})
	} else if claim.Spec.VolumeName != "" && claim.Spec.VolumeName != made {
		s.Admin.Progress(fmt.Sprintf("PV %s stays if its class has the reclaim policy Retain.", claim.Spec.VolumeName))
	}
	return errors.Join(err, unlessGone(claims.Delete(ctx, s.name, metav1.DeleteOptions{})))
}

func unlessGone(err error) error {
	if apierrors.IsNotFound(err) {
		return nil
	}
	return err
}
