// Package mode switches proxies between enforce and observe, and shows beforehand which pods that would let in.
package mode

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/csi-fence/csi-fence/fencing/admin/internal/client"
	"github.com/csi-fence/csi-fence/fencing/admin/internal/proxies"
	"github.com/csi-fence/csi-fence/fencing/internal/verdict"
	"github.com/csi-fence/csi-fence/lease"
)

// Set implements admin.Client.SetMode.
func Set(ctx context.Context, c *client.Client, mode lease.Mode, driver string, limit time.Duration) error {
	command := "mode " + string(cmp.Or(mode, "default"))
	if driver != "" {
		command += " --driver " + driver
	}
	order := c.Order(ctx, command)
	cluster, err := lease.Update(ctx, c.Store, lease.ClusterName, func(cluster *lease.Cluster) error {
		// An override can be removed after the proxies that it was for have gone.
		if mode != "" || !hasOverride(*cluster, driver) {
			if err := proxies.Require(ctx, c, driver); err != nil {
				return err
			}
		}
		*cluster = withMode(*cluster, mode, driver).WithOrder(order)
		return nil
	})
	if err != nil {
		return err
	}
	err = proxies.AwaitAll(ctx, c, limit, "report the mode", func(nodes []lease.Node, heartbeats *verdict.Heartbeats) ([]lease.Node, error) {
		return slices.DeleteFunc(verdict.Running(nodes, heartbeats.Silent), func(n lease.Node) bool {
			want := cluster.ModeFor(n.Driver)
			return driver != "" && n.Driver != driver || want == "" || n.Mode == want
		}), nil
	})
	if err != nil {
		return fmt.Errorf("the mode is set, and each proxy follows it when it reaches the store; %w", err)
	}
	return nil
}

func withMode(cluster lease.Cluster, mode lease.Mode, driver string) lease.Cluster {
	if driver == "" {
		// Observe for all drivers is for emergencies, so no older override for one driver may outrank it.
		cluster.Mode, cluster.DriverModes = mode, nil
		return cluster
	}
	modes := map[string]lease.Mode{}
	maps.Copy(modes, cluster.DriverModes)
	if modes[driver] = mode; mode == "" {
		delete(modes, driver)
	}
	cluster.DriverModes = modes
	return cluster
}

func hasOverride(cluster lease.Cluster, driver string) bool {
	if driver == "" {
		return cluster.Mode != "" || len(cluster.DriverModes) > 0
	}
	return cluster.DriverModes[driver] != ""
}

// Waiting implements admin.Client.Waiting.
func Waiting(ctx context.Context, c *client.Client, driver string) (pods []string, unreadable []*lease.DamagedError, err error) {
	nodes, unreadable, err := lease.List[lease.Node](ctx, c.Store)
	pods = reportedWaiters(slices.DeleteFunc(nodes, func(n lease.Node) bool { return n.Stopped || driver != "" && n.Driver != driver }))
	slices.Sort(pods)
	return slices.Compact(pods), unreadable, err
}
