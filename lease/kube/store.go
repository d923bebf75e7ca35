// Package kube keeps records in Kubernetes Leases, all in one namespace.
package kube

import (
	"context"
	"errors"
	"fmt"
	"net"

	coordinationv1 "k8s.io/api/coordination/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/watch"
	coordinationclient "k8s.io/client-go/kubernetes/typed/coordination/v1"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/util/connrotation"

	"github.com/csi-fence/csi-fence/lease"
)

const pageSize = 500

// Store is a lease.Store on a Kubernetes API server.
type Store struct {
	leases    coordinationclient.LeaseInterface
	namespace string
	dialer    *connrotation.Dialer
}

// New returns a store on the Leases of a namespace. It contacts nothing yet.
func New(config *rest.Config, namespace string) (*Store, error) {
	config = rest.CopyConfig(config)
	dial := config.Dial
	if dial == nil {
		dial = new(net.Dialer).DialContext
	}
	dialer := connrotation.NewDialer(dial)
	config.Dial = dialer.DialContext
	config.ContentType = runtime.ContentTypeProtobuf
	config.QPS = -1 // A heartbeat must not queue behind mounts; the server's flow control sets the limit.
	client, err := coordinationclient.NewForConfig(config)
	if err != nil {
		return nil, err
	}
	return &Store{leases: client.Leases(namespace), namespace: namespace, dialer: dialer}, nil
}

// Get implements lease.Store.
func (s *Store) Get(ctx context.Context, name lease.Name) (lease.Record, error) {
	// Only a read with no resourceVersion is linearizable.
	object, err := s.leases.Get(ctx, string(name), metav1.GetOptions{})
	switch {
	case apierrors.IsNotFound(err):
		return lease.Record{Name: name}, nil
	case err != nil:
		return lease.Record{}, s.failed("get", err)
	}
	return toRecord(object), nil
}

// List implements lease.Store.
func (s *Store) List(ctx context.Context, filter lease.Filter) ([]lease.Record, error) {
	records, _, err := s.list(ctx, filter)
	return records, err
}

func (s *Store) list(ctx context.Context, filter lease.Filter) (records []lease.Record, resourceVersion string, err error) {
	options := listOptions(filter)
	options.Limit = pageSize
	for {
		page, err := s.leases.List(ctx, options)
		if err != nil {
			return nil, "", s.failed("list", err)
		}
		for i := range page.Items {
			records = append(records, toRecord(&page.Items[i]))
		}
		if page.Continue == "" {
			return records, page.ResourceVersion, nil
		}
		options.Continue = page.Continue
	}
}

// Swap implements lease.Store.
func (s *Store) Swap(ctx context.Context, next lease.Record) (lease.Revision, error) {
	if !next.Exists() {
		created, err := s.leases.Create(ctx, toLease(next), metav1.CreateOptions{})
		if err != nil {
			return "", s.failed("create", err)
		}
		return revisionOf(created), nil
	}
	updated, err := s.leases.Update(ctx, toLease(next), metav1.UpdateOptions{})
	if err != nil {
		return "", s.failed("update", conflictIfGone(err))
	}
	return revisionOf(updated), nil
}

// Delete implements lease.Store.
func (s *Store) Delete(ctx context.Context, name lease.Name, revision lease.Revision) error {
	uid, resourceVersion := splitRevision(revision)
	expected := &metav1.Preconditions{UID: &uid, ResourceVersion: &resourceVersion}
	if err := s.leases.Delete(ctx, string(name), metav1.DeleteOptions{Preconditions: expected}); err != nil {
		return s.failed("delete", conflictIfGone(err))
	}
	return nil
}

// Watch implements lease.Store.
func (s *Store) Watch(ctx context.Context, filter lease.Filter, deliver func(lease.Change)) error {
	records, resourceVersion, err := s.list(ctx, filter)
	if err != nil {
		return err
	}
	deliver(lease.Change{Snapshot: true, Records: records})

	options := listOptions(filter)
	options.ResourceVersion = resourceVersion
	watcher, err := s.leases.Watch(ctx, options)
	if err != nil {
		return s.failed("watch", err)
	}
	defer watcher.Stop()
	for event := range watcher.ResultChan() {
		object, ok := event.Object.(*coordinationv1.Lease)
		switch {
		case !ok:
			return s.failed("watch", apierrors.FromObject(event.Object))
		case event.Type == watch.Deleted:
			deliver(lease.Change{Records: []lease.Record{{Name: lease.Name(object.Name)}}})
		default:
			deliver(lease.Change{Records: []lease.Record{toRecord(object)}})
		}
	}
	return s.failed("watch", errors.New("the connection ended"))
}

// Redial implements lease.Store.
func (s *Store) Redial() { s.dialer.CloseAll() }

func conflictIfGone(err error) error {
	if apierrors.IsNotFound(err) {
		return lease.ErrConflict
	}
	return err
}

func (s *Store) failed(verb string, err error) error {
	if apierrors.IsConflict(err) || apierrors.IsAlreadyExists(err) {
		err = lease.ErrConflict
	}
	return fmt.Errorf("%s leases in namespace %s: %w", verb, s.namespace, err)
}
