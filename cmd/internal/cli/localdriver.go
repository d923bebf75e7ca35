package cli

import (
	"fmt"
	"log/slog"

	"github.com/spf13/cobra"

	"github.com/csi-fence/csi-fence/cmd/internal/localdriver"
	"github.com/csi-fence/csi-fence/proxy"
)

func newLocalDriverCommand() *cobra.Command {
	var endpoint string
	var config localdriver.Config
	cmd := &cobra.Command{
		Use:     "local-driver",
		Short:   "Serve existing directories as CSI volumes, in place of hostPath and local PVs",
		Example: "  csi-fence local-driver --endpoint unix:///csi/csi.sock --node-name n1 --root /mnt",
		Args:    cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) (err error) {
			if config.Socket, err = proxy.SocketPath(endpoint); err != nil {
				return fmt.Errorf("--endpoint: %w", err)
			}
			config.Version, config.Log = buildVersion(), slog.New(slog.NewJSONHandler(cmd.ErrOrStderr(), nil))
			return localdriver.Run(cmd.Context(), config)
		},
	}
	flags := cmd.Flags()
	flags.StringVar(&endpoint, "endpoint", "", "socket to serve")
	flags.StringVar(&config.Node, "node-name", "", "this node's name")
	flags.StringVar(&config.Root, "root", "", "directory that every volume lies under")
	flags.StringVar(&config.RegisterAs, "kubelet-registration-path", "", "socket that kubelet should call, as a path on the node; by default the driver does not register")
	flags.StringVar(&config.RegistryDir, "plugin-registration-path", "/registration", "kubelet's plugins_registry directory")
	for _, name := range []string{"endpoint", "node-name", "root"} {
		cobra.CheckErr(cmd.MarkFlagRequired(name))
	}
	return cmd
}
