//go:build e2e

package cluster

import (
	"context"
	"slices"
	"time"

	storage "k8s.io/api/storage/v1"
	meta "k8s.io/apimachinery/pkg/apis/meta/v1"
)

const attacherFinalizer = "e2e.csi-fence.io/attacher"

// attach plays external-attacher for every driver. Like many arrays, it does not cut off a node that it detaches.
func (c *Cluster) attach(ctx context.Context) {
	for ; ctx.Err() == nil; time.Sleep(200 * time.Millisecond) {
		// A watch starts with what exists, so whatever fails is tried again on the next one.
		watch, err := c.StorageV1().VolumeAttachments().Watch(ctx, meta.ListOptions{ResourceVersion: "0"})
		if err != nil {
			continue
		}
		for event := range watch.ResultChan() {
			if attachment, ok := event.Object.(*storage.VolumeAttachment); !ok || c.settle(ctx, attachment) != nil {
				break
			}
		}
		watch.Stop()
	}
}

func (c *Cluster) settle(ctx context.Context, a *storage.VolumeAttachment) (err error) {
	attachments := c.StorageV1().VolumeAttachments()
	switch mine := slices.Index(a.Finalizers, attacherFinalizer); {
	case a.DeletionTimestamp != nil:
		if mine >= 0 {
			a.Finalizers = slices.Delete(a.Finalizers, mine, mine+1)
			_, err = attachments.Update(ctx, a, meta.UpdateOptions{})
		}
	case mine < 0:
		a.Finalizers = append(a.Finalizers, attacherFinalizer)
		_, err = attachments.Update(ctx, a, meta.UpdateOptions{})
	case !a.Status.Attached:
		a.Status.Attached = true
		_, err = attachments.UpdateStatus(ctx, a, meta.UpdateOptions{})
	}
	return err
}
