// Package namespace restores csi-fence's namespace when it is being deleted, and keeps the records in it.
package namespace

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/csi-fence/csi-fence/fencing/admin/internal/client"
	"github.com/csi-fence/csi-fence/fencing/admin/internal/poll"
)

// deletionWait lets Kubernetes' namespace controller finish a pass that it has begun. It deletes by the namespace's
// name, and so would also take what is installed in the new one.
const deletionWait = 10 * time.Second

// Restore implements admin.Client.RestoreNamespace.
func Restore(ctx context.Context, c *client.Client, name string, limit time.Duration) (restored bool, err error) {
	if c.Kube == nil {
		return false, client.ErrNoKubernetes
	}
	namespaces := c.Kube.CoreV1().Namespaces()
	old, err := namespaces.Get(ctx, name, metav1.GetOptions{})
	switch {
	case apierrors.IsNotFound(err):
		return false, fmt.Errorf("there is no namespace %q: install the chart, with --create-namespace", name)
	case err != nil || old.DeletionTimestamp == nil:
		return false, err
	}
	if err := finishDeletion(ctx, c, old, limit); err != nil {
		return false, err
	}
	c.Progress("Waiting " + deletionWait.String() + " for Kubernetes to stop deleting...")
	select {
	case <-ctx.Done():
	case <-time.After(deletionWait):
	}
	fresh := &corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: name, Labels: old.Labels, Annotations: old.Annotations}}
	if _, err := namespaces.Create(ctx, fresh, metav1.CreateOptions{}); err != nil && !apierrors.IsAlreadyExists(err) {
		return false, fmt.Errorf("namespace %s is gone and its records are kept; install the chart, with --create-namespace: %w", name, err)
	}
	return true, nil
}

// finishDeletion returns once the namespace's object is gone, whatever is left in it.
func finishDeletion(ctx context.Context, c *client.Client, old *corev1.Namespace, limit time.Duration) error {
	namespaces := c.Kube.CoreV1().Namespaces()
	var others []string
	err := poll.Until(ctx, limit, func() (bool, error) {
		current, err := namespaces.Get(ctx, old.Name, metav1.GetOptions{})
		if apierrors.IsNotFound(err) || err == nil && current.UID != old.UID {
			return true, nil
		} else if err != nil {
			return false, err
		}
		current.Spec.Finalizers = slices.DeleteFunc(current.Spec.Finalizers, func(f corev1.FinalizerName) bool { return f == corev1.FinalizerKubernetes })
		others = slices.Clone(current.Finalizers)
		for _, finalizer := range current.Spec.Finalizers {
			others = append(others, string(finalizer))
		}
		// Kubernetes' own goes last, or the namespace could vanish after we have given up, with nobody to create it again.
		if len(others) > 0 {
			return false, nil
		}
		if _, err = namespaces.Finalize(ctx, current, metav1.UpdateOptions{}); apierrors.IsConflict(err) || apierrors.IsNotFound(err) {
			return false, nil
		}
		return false, err
	})
	if errors.Is(err, poll.ErrTimeout) {
		return fmt.Errorf("namespace %s still waits for the finalizers %q, which are not csi-fence's: have those removed, and repeat this", old.Name, others)
	}
	return err
}
