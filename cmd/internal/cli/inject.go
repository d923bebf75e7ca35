package cli

import (
	"errors"
	"fmt"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
	corev1 "k8s.io/api/core/v1"

	"github.com/csi-fence/csi-fence/deploy/inject"
	"github.com/csi-fence/csi-fence/deploy/manifest"
	"github.com/csi-fence/csi-fence/lease"
)

type injectOptions struct {
	filterInput
	namespace string
	sidecar   inject.Options
	store     storeKind
	etcd      inject.Etcd
}

func (o *injectOptions) addFlags(flags *pflag.FlagSet) {
	o.filterInput.addFlags(flags)
	sidecar := &o.sidecar
	flags.StringVarP(&o.namespace, "namespace", "n", "", "namespace of workloads that name none, for their RBAC")
	flags.StringVar(&sidecar.Image, "image", "", "csi-fence's image (required)")
	flags.Var(newChoice(&sidecar.ImagePullPolicy, "", oneOf(corev1.PullAlways, corev1.PullIfNotPresent, corev1.PullNever)), "image-pull-policy", "Always, IfNotPresent or Never")
	flags.StringArrayVar(&sidecar.ImagePullSecrets, "image-pull-secret", nil, "Secret in the driver's namespace to pull the image with (repeatable)")
	flags.Var(newChoice(&sidecar.Mode, lease.ModeEnforce, lease.ParseMode), "mode", "enforce, or observe to only report")
	flags.Var(newChoice(&sidecar.Failover, lease.FailoverManual, lease.ParseFailover), "failover", "manual, detach or auto, for volumes with no annotation")
	flags.StringVar(&sidecar.Watchdog, "watchdog", "", "the node's watchdog device, which auto failover needs. Not safe on a VM that can be paused")
	flags.DurationVar(&sidecar.SelfFenceAfter.Duration, "self-fence-after", 0, "the proxy's --self-fence-after")
	flags.DurationVar(&sidecar.WatchdogTimeout.Duration, "watchdog-timeout", 0, "the proxy's --watchdog-timeout")
	flags.Int32Var(&sidecar.WitnessPort, "witness-port", 0, "UDP port for witnesses, which keep auto volumes running through an outage of the store (default none)")
	flags.StringVar(&sidecar.KubeletDir, "kubelet-dir", "", "kubelet's directory, if the driver's volumes do not show it")
	flags.Int32Var(&sidecar.MetricsPort, "metrics-port", 0, "port for the proxy's metrics and health (default none)")
	flags.StringArrayVar(&sidecar.ProxyArgs, "proxy-arg", nil, "a further flag for the proxy, as --proxy-arg=--log-level=debug (repeatable)")

	addStoreFlags(flags, &o.store, &sidecar.LeaseNamespace, &o.etcd.Endpoints, &o.etcd.Username)
	flags.StringVar(&o.etcd.Prefix, "etcd-prefix", "", "key prefix in the etcd store, if not the proxy's default")
	flags.StringVar(&o.etcd.Secret, "etcd-secret", "", "Secret in the driver's namespace with the credentials for etcd")
	flags.StringVar(&o.etcd.CACert, "etcd-cacert", "", "key in --etcd-secret of the CA bundle")
	flags.StringVar(&o.etcd.Cert, "etcd-cert", "", "key in --etcd-secret of the client certificate")
	flags.StringVar(&o.etcd.Key, "etcd-key", "", "key in --etcd-secret of the client certificate's key")
	flags.StringVar(&o.etcd.Password, "etcd-password-file", "", "key in --etcd-secret of the password")
}

func newInjectCommand() *cobra.Command {
	var o injectOptions
	cmd := &cobra.Command{
		Use:   "inject [-f FILE] --image IMAGE",
		Short: "Wrap a CSI driver's manifests with the proxy",
		Long: `Print the manifests with the proxy added to each CSI node plugin, followed by the RBAC that it needs.
Everything else stays as it is written. Injecting again updates the sidecar, so repeat every flag.
The input is YAML or JSON, of at most 16 MiB. Nothing is sent to a cluster.`,
		Example: `  csi-fence inject -f driver.yaml --image REGISTRY/csi-fence:TAG | kubectl apply -f -

  # A driver that is already running, reporting only
  kubectl -n kube-system get daemonset csi-nfs-node -o yaml |
    csi-fence inject --image REGISTRY/csi-fence:TAG --mode observe | kubectl apply -f -`,
		Args: filesByFlag,
		RunE: func(cmd *cobra.Command, _ []string) error {
			switch {
			case o.sidecar.Image == "":
				return errors.New("--image is required: csi-fence's image, as the nodes can pull it")
			case o.store == etcdStore:
				o.sidecar.Etcd = &o.etcd
			case len(o.etcd.Endpoints) > 0 || o.etcd.Secret != "":
				return errors.New("--etcd-endpoints and --etcd-secret need --store etcd")
			}
			if err := checkProxyArgs(o.sidecar.ProxyArgs); err != nil {
				return fmt.Errorf("--proxy-arg: %w", err)
			}
			if o.sidecar.Failover == lease.FailoverAuto && o.sidecar.Watchdog == "" {
				warn(cmd, "--failover auto needs --watchdog: without one, every volume stays manual")
			}
			return o.filter(cmd, func(file manifest.File) (inject.Result, error) { return inject.Inject(file, o.namespace, o.sidecar) })
		},
	}
	o.addFlags(cmd.Flags())
	return cmd
}

// checkProxyArgs catches a typo here, since on the nodes it would take the driver down.
func checkProxyArgs(args []string) (err error) {
	flags := newProxyCommand().Flags()
	if err := flags.Parse(args); err != nil {
		return err
	}
	if flags.NArg() > 0 {
		return fmt.Errorf("%q is no flag: write each as --NAME=VALUE", flags.Arg(0))
	}
	// Only its own setting gets a flag checked, and brings the volumes and permissions that go with it.
	var settings pflag.FlagSet
	new(injectOptions).addFlags(&settings)
	flags.Visit(func(flag *pflag.Flag) {
		if settings.Lookup(flag.Name) != nil {
			err = fmt.Errorf("--%s has a setting of its own, in inject and in the chart: use that", flag.Name)
		} else if length, notDuration := flags.GetDuration(flag.Name); notDuration == nil && length <= 0 {
			err = fmt.Errorf("--%s must be positive", flag.Name)
		}
	})
	return err
}
