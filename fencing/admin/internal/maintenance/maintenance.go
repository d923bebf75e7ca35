// Package maintenance opens and closes the window in which no proxy makes a promise.
package maintenance

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/csi-fence/csi-fence/fencing/admin/internal/client"
	"github.com/csi-fence/csi-fence/fencing/admin/internal/proxies"
	"github.com/csi-fence/csi-fence/fencing/internal/verdict"
	"github.com/csi-fence/csi-fence/lease"
)

// Start implements admin.Client.StartMaintenance.
func Start(ctx context.Context, c *client.Client, length, limit time.Duration) error {
	if err := proxies.Require(ctx, c, ""); err != nil {
		return err
	}
	order := c.Order(ctx, "maintenance start --for "+length.String())
	_, err := lease.Update(ctx, c.Store, lease.ClusterName, func(cluster *lease.Cluster) error {
		*cluster = cluster.WithOrder(order)
		cluster.Maintenance = &lease.Maintenance{ID: rand.Text(), Since: c.Now().UTC(), For: length}
		return nil
	})
	if err != nil {
		return err
	}
	err = proxies.AwaitAll(ctx, c, limit, "withdraw its promise", func(nodes []lease.Node, heartbeats *verdict.Heartbeats) ([]lease.Node, error) {
		// Somebody else may have renewed the window meanwhile, and theirs will do.
		cluster, err := lease.Get[lease.Cluster](ctx, c.Store, lease.ClusterName)
		switch {
		case err != nil:
			return nil, err
		case cluster.Maintenance == nil:
			return nil, errors.New("the window was closed meanwhile")
		}
		unaware := slices.DeleteFunc(verdict.Running(nodes, heartbeats.Silent), func(n lease.Node) bool {
			return n.Maintenance == cluster.Maintenance.ID && n.Promise == nil
		})
		// The promise of an earlier proxy of a node also counts, until it has run out.
		promising := slices.DeleteFunc(nodes, func(n lease.Node) bool { return n.Promise == nil || n.Fenced || n.Stopped })
		return append(unaware, promising...), nil
	})
	if err != nil {
		return fmt.Errorf("the window was opened, but do not take the store away: %w", err)
	}
	return nil
}

// Stop implements admin.Client.StopMaintenance.
func Stop(ctx context.Context, c *client.Client) (bool, error) {
	errClosed := errors.New("no window is open")
	order := c.Order(ctx, "maintenance stop")
	_, err := lease.Update(ctx, c.Store, lease.ClusterName, func(cluster *lease.Cluster) error {
		if cluster.Maintenance == nil {
			return errClosed
		}
		*cluster = cluster.WithOrder(order)
		cluster.Maintenance = nil
		return nil
	})
	if errors.Is(err, errClosed) {
		return false, proxies.Require(ctx, c, "")
	}
	return err == nil, err
}
