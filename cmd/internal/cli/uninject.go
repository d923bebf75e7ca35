package cli

import (
	"github.com/spf13/cobra"

	"github.com/csi-fence/csi-fence/deploy/inject"
)

func newUninjectCommand() *cobra.Command {
	var input filterInput
	cmd := &cobra.Command{
		Use:   "uninject [-f FILE]",
		Short: "Take the proxy out of a CSI driver's manifests",
		Long:  "Print the manifests as they were before inject, without the RBAC that it added. Nothing is sent to a cluster.",
		Example: `  csi-fence uninject -f wrapped.yaml | kubectl apply -f -
  kubectl -n kube-system get daemonset csi-nfs-node -o yaml | csi-fence uninject | kubectl replace -f -`,
		Args: filesByFlag,
		RunE: func(cmd *cobra.Command, _ []string) error { return input.filter(cmd, inject.Uninject) },
	}
	input.addFlags(cmd.Flags())
	return cmd
}
