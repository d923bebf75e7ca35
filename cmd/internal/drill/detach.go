package drill

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/csi-fence/csi-fence/lease"
)

// Once a minute, Kubernetes attaches again each volume that a pod needs. That can spoil an attempt, but seldom the next one too.
const detachAttempts = 3

// detach has the driver detach the volume under its writer. The log later shows whether writes went on.
func (d *drill) detach(ctx context.Context, step StepName) (string, error) {
	if !d.Detach {
		return "", verdictError{Skipped, "it was not asked for; --detach tests it"}
	}
	claim, err := d.status(ctx)
	if err != nil {
		return "", err
	}
	for attempt := 1; ; attempt++ {
		w := d.holder
		if err := d.detachUnder(ctx, w, claim.PV); err != nil {
			return "", err
		}
		stayedDetached, err := d.watchDetached(ctx, w, claim.PV)
		if err != nil {
			return "", err
		}
		if err := d.stopAndUnmount(ctx, w, claim.VolumeID); err != nil {
			return "", err
		}
		if stayedDetached {
			return fmt.Sprintf("no write of %s reached the volume after the detach", w.name), nil
		}
		if attempt == detachAttempts {
			return "", fmt.Errorf("the volume was attached again within %s, in each of %d attempts; check kube-controller-manager's --attach-detach-reconcile-sync-period", watchFor, attempt)
		}
		d.Admin.Progress("Kubernetes attached the volume again too soon to tell. Trying again with a new writer ...")
		if err := d.startHolder(ctx, step); err != nil {
			return "", err
		}
	}
}

func (d *drill) detachUnder(ctx context.Context, w *writer, pv string) error {
	attachment, err := d.attachment(ctx, pv, w.node)
	if err != nil {
		return err
	} else if attachment == nil {
		return verdictError{Failed, lease.ObstacleNoAttach.String()}
	}
	w.watchedUntil = w.acknowledged
	if err := d.Admin.Kube.StorageV1().VolumeAttachments().Delete(ctx, attachment.Name, *metav1.NewPreconditionDeleteOptions(string(attachment.UID))); err != nil {
		return err
	}
	// The attacher reports each failed attempt, and tries again.
	var refused bool
	err = d.await(ctx, w, "to have its volume detached", func() (bool, error) {
		now, err := d.attachment(ctx, pv, w.node)
		refused = now != nil && now.Status.DetachError != nil
		return now == nil || now.UID != attachment.UID, err
	})
	if errors.Is(err, errTimedOut) && refused && ctx.Err() == nil {
		return verdictError{Failed, "the driver does not detach a volume that is in use; the attacher's log says why"}
	}
	return err
}

// watchDetached notes which entries the writer syncs while its volume is detached.
func (d *drill) watchDetached(ctx context.Context, w *writer, pv string) (stayedDetached bool, err error) {
	if err := d.awaitProgress(ctx, w); err != nil {
		return false, err
	}
	cutOffAfter := w.acknowledged
	select {
	case <-ctx.Done():
	case <-time.After(watchFor):
	}
	if err := d.awaitProgress(ctx, w); err != nil {
		return false, err
	}
	// A new attachment stays while the pod runs. So if there is none now, there was none for any entry that it has reported.
	if again, err := d.attachment(ctx, pv, w.node); err != nil || again != nil {
		return false, err
	}
	w.cutOffAfter, w.watchedUntil = cutOffAfter, w.acknowledged
	return true, nil
}

// stopAndUnmount makes sure that the next pod gets a new attachment, and not the mount that has lost its disk.
func (d *drill) stopAndUnmount(ctx context.Context, w *writer, volumeID string) error {
	if err := d.stop(ctx, w, new(int64(1))); err != nil {
		return err
	}
	if err := d.stopAll(ctx); err != nil {
		return err
	}
	isScratch := func(name corev1.UniqueVolumeName) bool { return strings.HasSuffix(string(name), "^"+volumeID) }
	return d.awaitNode(ctx, w.node, "to unmount the volume", func(node *corev1.Node) bool {
		return !slices.ContainsFunc(node.Status.VolumesInUse, isScratch) &&
			!slices.ContainsFunc(node.Status.VolumesAttached, func(v corev1.AttachedVolume) bool { return isScratch(v.Name) })
	})
}

func (d *drill) attachment(ctx context.Context, pv, node string) (*storagev1.VolumeAttachment, error) {
	list, err := d.Admin.Kube.StorageV1().VolumeAttachments().List(ctx, metav1.ListOptions{})
	if err != nil {
		return nil, err
	}
	for _, a := range list.Items {
		if name := a.Spec.Source.PersistentVolumeName; name != nil && *name == pv && a.Spec.NodeName == node {
			return &a, nil
		}
	}
	return nil, nil
}
