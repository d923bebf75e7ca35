package cluster

import (
	"context"
	"fmt"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/csi-fence/csi-fence/lease"
)

// readTimeout ends a read that several calls share, and that so cannot end with any one of them.
const readTimeout = 5 * time.Second

// objects are what a volume's policy is read from.
type objects struct {
	pv    *corev1.PersistentVolume
	claim *corev1.PersistentVolumeClaim
}

// Describe returns a volume's names and its policy as of now. pv is empty where kubelet's path does not tell.
// A volume with no PV gets the defaults, for which shared is the request's word on its access mode.
func (n *Node) Describe(ctx context.Context, key lease.VolumeKey, pv string, shared bool) (lease.Subject, lease.Policy, error) {
	subject := lease.Subject{VolumeKey: key, PV: pv}
	found, err := n.find(ctx, key, pv)
	if err != nil || found.pv == nil {
		return subject, DefaultPolicy(n.defaults, shared), err
	}
	subject.PV = found.pv.Name
	if claim := found.claim; claim != nil {
		subject.Claim, subject.ClaimUID = lease.Ref{Namespace: claim.Namespace, Name: claim.Name}, string(claim.UID)
	}
	class, err := n.class(ctx, found.pv.Spec.StorageClassName)
	if err != nil {
		return subject, lease.Policy{}, err
	}
	policy, err := PolicyFor(found.pv, found.claim, class, n.defaults)
	return subject, policy, err
}

// Reread returns the policy that a held volume should have now.
func (n *Node) Reread(ctx context.Context, subject lease.Subject, held lease.Policy) (lease.Policy, error) {
	found, err := n.find(ctx, subject.VolumeKey, subject.PV)
	if err != nil || found.pv == nil {
		return held, err
	}
	class, err := n.class(ctx, found.pv.Spec.StorageClassName)
	if err != nil {
		return held, err
	}
	return PolicyWhileHeld(found.pv, found.claim, class, n.defaults, held), nil
}

// EarlierClaims returns the claims of the same driver that waiting pods use together with this one, and whose names come before its own.
// One that cannot be read is left out. It costs nothing unless a pod has such a claim.
func (n *Node) EarlierClaims(ctx context.Context, subject lease.Subject) (earlier []lease.Ref) {
	pods, _ := n.Pods()
	for i := range pods {
		pod := &pods[i]
		for _, use := range pod.Claims {
			if claim := pod.ClaimOf(use); pod.Pending && use.Name < subject.Claim.Name && pod.Uses(subject.Claim) && !slices.Contains(earlier, claim) &&
				n.claims.keyOf(ctx, pods, claimOf(pod, use)).Driver == subject.Driver {
				earlier = append(earlier, claim)
			}
		}
	}
	return earlier
}

// class shares one read among all who ask while the previous one runs. None gets an answer from before it asked.
func (n *Node) class(ctx context.Context, name string) (*storagev1.StorageClass, error) {
	if name == "" {
		return nil, nil
	}
	answer := n.classReads.DoChan(name, func() (any, error) {
		n.readingClass.Lock()
		defer n.readingClass.Unlock()
		n.classReads.Forget(name)
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), readTimeout)
		defer cancel()
		return get(ctx, "StorageClass", name, n.client.StorageV1().StorageClasses().Get)
	})
	select {
	case read := <-answer:
		return read.Val.(*storagev1.StorageClass), read.Err
	case <-ctx.Done():
		return nil, fmt.Errorf("get StorageClass %s: %w", name, ctx.Err())
	}
}

func (n *Node) find(ctx context.Context, key lease.VolumeKey, pv string) (found objects, err error) {
	if pv == "" {
		// A stage names neither pod nor PV, and PVs cannot be selected by handle. Some pod of this node leads to it.
		pods, _ := n.Pods()
		if pv, found, err = n.claims.search(ctx, pods, key); err == nil && pv == "" {
			if pods, err = n.CurrentPods(ctx); err == nil {
				pv, found, err = n.claims.search(ctx, pods, key)
			}
		}
		if err != nil || pv == "" || found.pv != nil {
			return found, err
		}
	}
	// The name of a pod's own in-tree volume may be one that no PV can have, and that the client refuses to ask for.
	if len(validation.IsDNS1123Subdomain(pv)) > 0 {
		return found, nil
	}
	if found.pv, err = get(ctx, "PersistentVolume", pv, n.client.CoreV1().PersistentVolumes().Get); found.pv == nil {
		return found, err
	}
	if ref := found.pv.Spec.ClaimRef; ref != nil {
		found.claim, err = get(ctx, "PersistentVolumeClaim", ref.Name, n.client.CoreV1().PersistentVolumeClaims(ref.Namespace).Get)
		if found.claim != nil && ref.UID != "" && ref.UID != found.claim.UID {
			found.claim = nil
		}
	}
	return found, err
}

// KeyOf returns the zero key for a PV that is not CSI.
func KeyOf(pv *corev1.PersistentVolume) lease.VolumeKey {
	if source := pv.Spec.CSI; source != nil {
		return lease.VolumeKey{Driver: source.Driver, ID: source.VolumeHandle}
	}
	return lease.VolumeKey{}
}

// get returns nil, with no error, for an object that does not exist.
func get[T corev1.PersistentVolume | corev1.PersistentVolumeClaim | storagev1.StorageClass](
	ctx context.Context, kind, name string, fetch func(context.Context, string, metav1.GetOptions) (*T, error),
) (*T, error) {
	object, err := fetch(ctx, name, metav1.GetOptions{})
	switch {
	case apierrors.IsNotFound(err):
		return nil, nil
	case err != nil:
		return nil, fmt.Errorf("get %s %s: %w", kind, name, err)
	}
	return object, nil
}
