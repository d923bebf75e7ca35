package drill

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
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
