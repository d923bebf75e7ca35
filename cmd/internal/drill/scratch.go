package drill

import (
	"context"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/rand"
)

// drillLabel is on all that a drill makes, with the drill's name.
const drillLabel = "csi-fence.io/drill"

// scratch is the claim and the pods of one drill.
type scratch struct {
	Config
	name, driver string
	retains      bool
	writers      []*writer
}

func newScratch(ctx context.Context, config Config) (*scratch, error) {
	kube := config.Admin.Kube
	class, err := kube.StorageV1().StorageClasses().Get(ctx, config.StorageClass, metav1.GetOptions{})
	if err != nil {
		return nil, err
	}
	if err := requireNewVolumes(class); err != nil {
		return nil, err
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
	retains := class.ReclaimPolicy != nil && *class.ReclaimPolicy == corev1.PersistentVolumeReclaimRetain
	return &scratch{Config: config, name: "csi-fence-drill-" + rand.String(5), driver: class.Provisioner, retains: retains}, nil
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

// remove deletes the claim first, in case this process is killed. Kubernetes keeps it until the pods are gone.
func (s *scratch) remove(ctx context.Context) error {
	s.Admin.Progress("Removing the scratch claim and its pods ...")
	if err := errors.Join(unlessGone(s.Admin.Kube.CoreV1().PersistentVolumeClaims(s.Namespace).Delete(ctx, s.name, metav1.DeleteOptions{})), s.stopAll(ctx)); err != nil {
		return fmt.Errorf("the drill could not clean up: %w\nTo do it by hand: kubectl -n %s delete pods,pvc -l %s=%s", err, s.Namespace, drillLabel, s.name)
	}
	if s.retains {
		s.Admin.Progress(fmt.Sprintf("The class retains its volumes, so the PV of claim %s/%s stays. Find it with kubectl get pv, and remove it and its storage.", s.Namespace, s.name))
	}
	return nil
}

// requireNewVolumes refuses a class whose claims can get storage that has data.
func requireNewVolumes(class *storagev1.StorageClass) error {
	if class.Provisioner == "kubernetes.io/no-provisioner" {
		return fmt.Errorf("class %s makes no new volumes, and the drill uses none that exists", class.Name)
	}
	for key, path := range class.Parameters {
		if path != "" && slices.Contains([]string{"subdir", "pathpattern", "subpathpattern"}, strings.ToLower(key)) && !ownName.MatchString(path) {
			return fmt.Errorf("the parameter %s of class %s gives several claims the same directory, which may have data: drill a copy of the class without it", key, class.Name)
		}
	}
	return nil
}

// ownName is how the NFS, SMB and EFS drivers put a claim's or a PV's name into a path.
var ownName = regexp.MustCompile(`(?i)pvc?\.(metadata\.)?name\}`)

func unlessGone(err error) error {
	if apierrors.IsNotFound(err) {
		return nil
	}
	return err
}
