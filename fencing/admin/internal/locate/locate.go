// Package locate finds the record of a claim's volume.
package locate

import (
	"context"
	"fmt"
	"slices"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/csi-fence/csi-fence/fencing/admin/internal/client"
	"github.com/csi-fence/csi-fence/fencing/admin/internal/status"
	"github.com/csi-fence/csi-fence/fencing/internal/verdict"
	"github.com/csi-fence/csi-fence/lease"
)

// Volume reads the record of a claim from the store itself. It fails if there is none.
func Volume(ctx context.Context, c *client.Client, claim lease.Ref) (lease.Volume, error) {
	if c.Kube == nil {
		return search(ctx, c, claim, "")
	}
	pvc, err := c.Kube.CoreV1().PersistentVolumeClaims(claim.Namespace).Get(ctx, claim.Name, metav1.GetOptions{})
	if err != nil {
		// The claim may be gone while its hold is not, and an etcd store outlives the API server.
		if v, searched := search(ctx, c, claim, ""); searched == nil {
			return v, nil
		}
		return lease.Volume{}, err
	}
	if pvc.Spec.VolumeName == "" {
		return lease.Volume{}, fmt.Errorf("claim %s is not bound", claim)
	}
	pv, err := c.Kube.CoreV1().PersistentVolumes().Get(ctx, pvc.Spec.VolumeName, metav1.GetOptions{})
	switch {
	case apierrors.IsForbidden(err):
		// Anybody who can edit the claim can forge its mirror, so that is only a hint where to look.
		if hint, found := verdict.FromMirror(pvc); found && hint.Record.Kind() == lease.KindVolume {
			if v, err := lease.Get[lease.Volume](ctx, c.Store, hint.Record); err == nil && v.Claim == claim && v.PV == pvc.Spec.VolumeName {
				return v, nil
			}
		}
		return search(ctx, c, claim, pvc.Spec.VolumeName)
	case err != nil || pv.Spec.CSI == nil:
		return search(ctx, c, claim, pvc.Spec.VolumeName)
	}
	v, err := lease.Get[lease.Volume](ctx, c.Store, lease.VolumeKey{Driver: pv.Spec.CSI.Driver, ID: pv.Spec.CSI.VolumeHandle}.Name())
	if err == nil && v.Revision == "" {
		err = noRecord(claim)
	}
	return v, err
}

// search looks for the name in the records. A volume with no claim is found by its PV or its ID.
func search(ctx context.Context, c *client.Client, claim lease.Ref, pv string) (lease.Volume, error) {
	volumes, _, err := lease.List[lease.Volume](ctx, c.Store)
	if err != nil {
		return lease.Volume{}, err
	}
	selection := status.Selection{Namespace: claim.Namespace, Claim: claim.Name}
	volumes = slices.DeleteFunc(volumes, func(v lease.Volume) bool {
		return !selection.Matches(verdict.Claim{Ref: v.Claim, PV: v.PV, VolumeID: v.ID}) || pv != "" && v.PV != pv
	})
	switch len(volumes) {
	case 0:
		return lease.Volume{}, noRecord(claim)
	case 1:
		return volumes[0], nil
	default:
		return lease.Volume{}, fmt.Errorf("%d records have the name %q, and its PV cannot be read to tell them apart", len(volumes), claim.Name)
	}
}

func noRecord(claim lease.Ref) error {
	return fmt.Errorf("the store has no readable record for %q; csi-fence status says whether it is fenced", claim.Name)
}
