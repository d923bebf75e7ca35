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

	"github.com/csi-fence/csi-fence/fencing"
	"github.com/csi-fence/csi-fence/fencing/admin"
	"github.com/csi-fence/csi-fence/lease"
)

// seal has the holder's proxy stop its writer and release the volume, as csi-fence release does.
func (d *drill) seal(ctx context.Context, step StepName) (string, error) {
	old := d.holder
	claim, err := d.status(ctx)
	if err != nil || claim.Holder == nil {
		return "", errors.Join(err, errors.New("no record shows the claim's holder"))
	}
	plan, err := d.Admin.PlanRelease(ctx, admin.ReleaseOrder{Claim: claim.Ref, Token: claim.Holder.Token, Reason: "a drill", By: d.Admin.By})
	if err != nil {
		return "", unlessUnsealable(err)
	}
	if err := d.askBeforeTaint(ctx, old.node); err != nil {
		return "", err
	}
	if _, err := d.observe(ctx, old); err != nil {
		return "", err
	}
	freed, err := d.Admin.Release(ctx, plan, d.Patience)
	if err != nil {
		return "", unlessUnsealable(err)
	}
	// Deleting the pod would hide a seal that has stopped nothing. The log's times show it.
	for _, v := range freed {
		old.releasedAt = v.LastRelease.At
	}
	if err := d.awaitCleanup(ctx, old, lease.VolumeKey{Driver: d.driver, ID: claim.VolumeID}.Name()); err != nil {
		return "", err
	}
	if err := d.startHolder(ctx, step); err != nil {
		return "", err
	}
	return fmt.Sprintf("node %s stopped %s and released the volume, and %s on node %s took it", old.node, old.name, d.holder.name, d.holder.node), nil
}

// awaitCleanup returns once the node can use the sealed volume again. Until then the controller deletes each pod that tries.
func (d *drill) awaitCleanup(ctx context.Context, old *writer, volume lease.Name) error {
	if err := d.stopAll(ctx); err != nil {
		return err
	}
	if err := d.poll(ctx, "node "+old.node+" to unmount the sealed volume", func() (bool, error) {
		proxies, _, err := lease.List[lease.Node](ctx, d.Admin.Store)
		return !slices.ContainsFunc(proxies, func(proxy lease.Node) bool { return slices.Contains(proxy.Lost, volume) }), err
	}); err != nil {
		return err
	}
	return d.awaitNode(ctx, old.node, "to lose its taint", func(node *corev1.Node) bool {
		return !slices.ContainsFunc(node.Spec.Taints, func(taint corev1.Taint) bool { return taint.Key == fencing.LostTaint })
	})
}

// unlessUnsealable turns a refusal to seal into a skip. It is a limit of the storage or the node, and stops no writer.
func unlessUnsealable(err error) error {
	for _, obstacle := range []lease.Obstacle{lease.ObstacleUnsealable, lease.ObstacleNoCgroupKill} {
		if strings.Contains(err.Error(), obstacle.String()) {
			return verdictError{Skipped, obstacle.String()}
		}
	}
	return err
}

func (d *drill) askBeforeTaint(ctx context.Context, node string) error {
	pods, err := d.podsOn(ctx, node)
	if err != nil {
		return err
	}
	others := slices.DeleteFunc(pods, func(pod corev1.Pod) bool {
		owner := metav1.GetControllerOf(&pod)
		return pod.Labels[drillLabel] != "" || owner != nil && owner.Kind == "DaemonSet" || pod.Status.Phase == corev1.PodSucceeded || pod.Status.Phase == corev1.PodFailed
	})
	question := fmt.Sprintf("The seal taints node %s until it has unmounted the scratch volume, so no new pod is scheduled there meanwhile. Its other pods keep running.", node)
	if len(others) > 0 && !d.Confirm(question) {
		return verdictError{Skipped, fmt.Sprintf("it would taint node %s, which runs other work; --yes allows that", node)}
	}
	return nil
}

// detach has the driver detach the volume under its writer. The log later shows whether writes went on.
func (d *drill) detach(ctx context.Context, _ StepName) (string, error) {
	if !d.Detach {
		return "", verdictError{Skipped, "it was not asked for; --detach tests it"}
	}
	w := d.holder
	claim, err := d.status(ctx)
	if err != nil {
		return "", err
	}
	attachment, err := d.attachment(ctx, claim.PV, w.node)
	if err != nil {
		return "", err
	} else if attachment == nil {
		return "", verdictError{Failed, lease.ObstacleNoAttach.String()}
	}
	if err := d.Admin.Kube.StorageV1().VolumeAttachments().Delete(ctx, attachment.Name, *metav1.NewPreconditionDeleteOptions(string(attachment.UID))); err != nil {
		return "", err
	}
	// The attacher reports each failed attempt, and tries again.
	var refused bool
	if err := d.await(ctx, w, "to have its volume detached", func() (bool, error) {
		now, err := d.attachment(ctx, claim.PV, w.node)
		refused = now != nil && now.Status.DetachError != nil
		return now == nil || now.UID != attachment.UID, err
	}); errors.Is(err, errTimedOut) && refused && ctx.Err() == nil {
		return "", verdictError{Failed, "the driver does not detach a volume that is in use; the attacher's log says why"}
	} else if err != nil {
		return "", err
	}
	if _, err := d.observe(ctx, w); err != nil {
		return "", err
	}
	cutOffAfter := w.acknowledged
	select {
	case <-ctx.Done():
	case <-time.After(watchFor):
	}
	if again, err := d.attachment(ctx, claim.PV, w.node); err != nil {
		return "", err
	} else if again != nil {
		return "", errors.New("the volume was attached again too soon to tell; run the drill again")
	}
	w.cutOffAfter = cutOffAfter
	if err := d.stop(ctx, w, new(int64(1))); err != nil {
		return "", err
	}
	// Until Kubernetes has noticed the detach, it would not attach the volume to that node again.
	return fmt.Sprintf("no write of %s reached the volume after the detach", w.name), d.awaitNode(ctx, w.node, "to unmount the volume", func(node *corev1.Node) bool {
		return !slices.ContainsFunc(node.Status.VolumesAttached, func(v corev1.AttachedVolume) bool { return strings.HasSuffix(string(v.Name), "^"+claim.VolumeID) })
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
