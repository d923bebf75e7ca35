package cli

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/netip"
	"os"
	"os/signal"
	"syscall"
	"time"

	"github.com/spf13/cobra"
	"golang.org/x/sync/errgroup"
	"k8s.io/client-go/rest"

	"github.com/csi-fence/csi-fence/fencing/agent"
	"github.com/csi-fence/csi-fence/lease"
	"github.com/csi-fence/csi-fence/proxy"
)

type proxyOptions struct {
	daemonOptions
	endpoint, csiAddress string
	witnessIP            string
	witnessPort          uint16
	agent                agent.Config
}

func newProxyCommand() *cobra.Command {
	var o proxyOptions
	cmd := &cobra.Command{
		Use:   "proxy",
		Short: "Run between kubelet and a CSI driver, and let a mount through only with the volume's Lease",
		Example: `  # As inject and the webhook run it, beside the driver
  csi-fence proxy --endpoint unix:///fence/csi.sock --csi-address unix:///csi/csi.sock --node-name n1 --state-dir /fence/state`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error { return o.run(cmd.Context(), o.logger(cmd.ErrOrStderr())) },
	}
	flags, config := cmd.Flags(), &o.agent
	o.addFlags(flags)
	flags.StringVar(&o.endpoint, "endpoint", "", "socket that kubelet calls")
	flags.StringVar(&o.csiAddress, "csi-address", "", "the driver's socket")
	flags.StringVar(&config.Node, "node-name", "", "this node's name")
	flags.StringVar((*string)(&config.Pod), "pod-uid", os.Getenv("POD_UID"), "the UID of the proxy's own pod, which tells a rollout from a shutdown; by default $POD_UID")
	flags.StringVar(&config.StateDir, "state-dir", "", "directory on the node's disk for the journal, one for each driver")
	flags.Var(newChoice(&config.Mode, lease.ModeEnforce, lease.ParseMode), "mode", "enforce, or observe to refuse nothing; the mode command overrides it")
	flags.Var(newChoice(&config.Defaults.Scope, "", lease.ParseScope), "scope", "pod, node or off, for volumes with no annotation; by default pod, and off for RWX and ROX")
	flags.Var(newChoice(&config.Defaults.Failover, lease.FailoverManual, lease.ParseFailover), "failover", "manual, detach or auto, for volumes with no annotation")
	flags.StringVar(&config.KubeletDir, "kubelet-dir", "/var/lib/kubelet", "kubelet's root, at the same path as on the node")
	flags.StringVar(&config.CgroupRoot, "cgroup-root", "/sys/fs/cgroup", "the node's cgroup root")
	flags.StringVar(&config.HostProc, "host-proc", "/proc", "the node's /proc")
	flags.StringVar(&config.SealDir, "seal-dir", "/run/csi-fence", "directory that all proxies of the node share, and that a reboot clears")
	flags.StringVar(&config.Watchdog, "watchdog", "", "watchdog device; failover auto needs one. Not safe on a VM that can be paused")
	flags.DurationVar(&config.Promise.SelfFenceAfter, "self-fence-after", 15*time.Second, "how long the writers of auto volumes keep running while the node cannot reach the store")
	flags.DurationVar(&config.Promise.WatchdogTimeout, "watchdog-timeout", 10*time.Second, "how long until the watchdog resets a node that cannot stop those writers")
	flags.Uint16Var(&o.witnessPort, "witness-port", 0, "UDP port on which the driver's proxies tell each other that none of them can reach the store, so that auto volumes keep running (default none)")
	flags.StringVar(&o.witnessIP, "witness-ip", os.Getenv("POD_IP"), "the address of that port; by default $POD_IP")
	flags.DurationVar(&config.HeartbeatInterval, "heartbeat-interval", 12*time.Second, "time between heartbeats; a proxy counts as silent after it has missed three")
	flags.DurationVar(&config.ReconcileInterval, "reconcile-interval", 10*time.Second, "time between checks of the node's mounts; a mount that kubelet forgot is undone after two checks")
	for _, name := range []string{"endpoint", "csi-address", "node-name", "state-dir"} {
		cobra.CheckErr(cmd.MarkFlagRequired(name))
	}
	return cmd
}

func (o *proxyOptions) sockets() (own, driver string, err error) {
	if own, err = proxy.SocketPath(o.endpoint); err != nil {
		return "", "", fmt.Errorf("--endpoint: %w", err)
	}
	if driver, err = proxy.SocketPath(o.csiAddress); err != nil {
		return "", "", fmt.Errorf("--csi-address: %w", err)
	}
	if own == driver {
		return "", "", errors.New("--endpoint and --csi-address are the same socket")
	}
	return own, driver, nil
}

func (o *proxyOptions) run(ctx context.Context, log *slog.Logger) error {
	// At a power-off the reader of the log can end first, and the proxy still has to seal.
	signal.Ignore(syscall.SIGPIPE)
	ownSocket, driverSocket, err := o.sockets()
	if err != nil {
		return err
	}
	registry, config := newRegistry(), o.agent
	if o.witnessPort != 0 {
		ip, err := netip.ParseAddr(o.witnessIP)
		if err != nil || ip.IsUnspecified() {
			return fmt.Errorf("--witness-port needs the address at which other nodes reach this proxy, in --witness-ip or $POD_IP: got %q", o.witnessIP)
		}
		config.WitnessAddress = netip.AddrPortFrom(ip, o.witnessPort)
	}
	config.Version, config.Log, config.Metrics = buildVersion(), log, registry
	if config.Store, err = o.openStore(ctx, log); err != nil {
		return err
	}
	if config.Kubernetes, err = o.kubernetes(); errors.Is(err, rest.ErrNotInCluster) {
		log.Info("no Kubernetes: policy comes from flags")
	} else if err != nil {
		return err
	}
	if config.Driver, err = proxy.Dial(driverSocket); err != nil {
		return err
	}
	defer config.Driver.Close()

	// The state directory is locked first, so that a second proxy leaves the first one's socket alone.
	fence, err := agent.New(ctx, config)
	if err != nil {
		return err
	}
	defer fence.Close()
	gate := tuneRuntime(fence)
	stopHTTP, err := o.serveHTTP(ctx, log, registry, fence.Ready)
	if err != nil {
		return err
	}
	defer stopHTTP() //nolint:errcheck // The process is ending.

	group, ctx := errgroup.WithContext(ctx)
	group.Go(func() error { return fence.Run(ctx) })
	group.Go(func() error {
		// A registrar waits 30 s for the socket to appear, and only 1 s for the driver's answer through it.
		proxy.AwaitDriver(ctx, config.Driver)
		listener, err := proxy.Listen(ownSocket)
		if err != nil {
			return err
		}
		return proxy.Serve(ctx, listener, config.Driver, gate)
	})
	return group.Wait()
}
