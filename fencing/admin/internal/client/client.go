// Package client holds what every command works with: the store and, where there is one, the cluster.
package client

import (
	"context"
	"errors"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"
	"k8s.io/client-go/kubernetes"

	"github.com/csi-fence/csi-fence/fencing/internal/records"
	"github.com/csi-fence/csi-fence/fencing/internal/rules"
	"github.com/csi-fence/csi-fence/lease"
)

// ErrNoKubernetes is the error of a command that needs a cluster, when Client.Kube is nil.
var ErrNoKubernetes = errors.New("this needs Kubernetes, and there is no kubeconfig: pass --kubeconfig")

// Client is the internal form of admin.Client, which documents the fields.
type Client struct {
	Store      lease.Store
	Kube       kubernetes.Interface
	Now        func() time.Time
	Progress   func(string)
	Namespace  string
	By, Reason string
}

// Snapshot reads every record in the store.
func (c *Client) Snapshot(ctx context.Context) (records.Snapshot, error) {
	var s records.Snapshot
	var volumes, nodes, cluster []*lease.DamagedError
	var group errgroup.Group // One failure cancels no other read, which client-go would log as an error of its own.
	group.Go(func() (err error) { s.Volumes, volumes, err = lease.List[lease.Volume](ctx, c.Store); return err })
	group.Go(func() (err error) { s.Nodes, nodes, err = lease.List[lease.Node](ctx, c.Store); return err })
	group.Go(func() error {
		found, damaged, err := lease.List[lease.Cluster](ctx, c.Store)
		if cluster = damaged; len(found) > 0 {
			s.Cluster = found[0]
		}
		return err
	})
	if err := group.Wait(); err != nil {
		return records.Snapshot{}, err
	}
	s.Damaged = slices.Concat(cluster, nodes, volumes)
	return s, nil
}

// LooksSilent judges a proxy without waiting. It compares the node's clock with ours, so it is only for display.
func (c *Client) LooksSilent(n lease.Node) bool {
	return n.SeenSilent || rules.Silent(n, c.Now().Sub(n.RenewedAt))
}
