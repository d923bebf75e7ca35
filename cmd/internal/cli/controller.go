package cli

import (
	"context"
	"fmt"
	"log/slog"
	"time"

	"github.com/spf13/cobra"
	"golang.org/x/sync/errgroup"

	"github.com/csi-fence/csi-fence/fencing/controller"
)

type controllerOptions struct {
	daemonOptions
	webhook    webhookOptions
	controller controller.Config
}

func newControllerCommand() *cobra.Command {
	var o controllerOptions
	cmd := &cobra.Command{
		Use:   "controller",
		Short: "Release the volumes of lost nodes when that is safe, move their pods, and add the proxy to drivers",
		Example: `  # The chart runs two. One leads, and both serve the webhook
  csi-fence controller --lease-namespace csi-fence-system`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error { return o.run(cmd.Context(), o.logger(cmd.ErrOrStderr())) },
	}
	flags := cmd.Flags()
	o.addFlags(flags)
	o.webhook.addFlags(flags)
	flags.BoolVar(&o.controller.TrustOutOfService, "trust-out-of-service", true, "release the volumes of a silent node that is tainted out-of-service")
	flags.BoolVar(&o.controller.TrustNodeDeletion, "trust-node-deletion", false, "release the volumes of a silent node whose Node is deleted")
	flags.DurationVar(&o.controller.DetachAfter, "detach-after", controller.DefaultDetachAfter,
		"how long a node's proxy and kubelet must be silent before its volumes with failover detach are detached")
	return cmd
}

func (o *controllerOptions) run(ctx context.Context, log *slog.Logger) (err error) {
	if o.controller.DetachAfter < time.Second {
		return fmt.Errorf("--detach-after is %s, and must be at least 1s", o.controller.DetachAfter)
	}
	registry, config := newRegistry(), o.controller
	config.Namespace, config.Log, config.Metrics = o.store.namespace, log, registry
	if config.Kubernetes, err = o.kubernetes(); err != nil {
		return err
	}
	if config.Store, err = o.openStore(ctx, log); err != nil {
		return err
	}
	stopHTTP, err := o.serveHTTP(ctx, log, registry, func() bool { return ctx.Err() == nil })
	if err != nil {
		return err
	}
	defer stopHTTP() //nolint:errcheck // The process is ending.

	group, running := errgroup.WithContext(ctx)
	group.Go(func() error { return controller.Run(running, config) })
	group.Go(func() error { return o.webhook.run(running, config.Kubernetes, o.store.namespace, log) })
	return group.Wait()
}
