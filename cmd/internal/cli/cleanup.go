package cli

import (
	"fmt"

	"github.com/spf13/cobra"
)

func newCleanupCommand() *cobra.Command {
	var o operatorOptions
	cmd := &cobra.Command{
		Use:   "cleanup",
		Short: "Remove csi-fence's records, finalizers, taints and annotations, after the proxy is gone from every driver",
		Long: `Remove csi-fence's records, finalizers, taints and annotations, once nothing is wrapped.

It refuses while any pod has the sidecar or any proxy still sends heartbeats. It is safe to repeat.
It first names the pods that a proxy may have left sealed, and says how to get them running.
The scope and failover annotations that people wrote stay.`,
		Example: "  csi-fence cleanup",
		Args:    cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			op, err := o.connect(cmd)
			if err != nil {
				return err
			}
			removed, err := op.Cleanup(cmd.Context())
			if err != nil {
				return err
			}
			_, err = fmt.Fprintf(cmd.OutOrStdout(), "Removed %s, %s and the annotations of %s.\n",
				counted(removed.Records, "record"), counted(removed.Taints, "taint"), counted(removed.Annotated, "object"))
			return err
		},
	}
	o.addFlags(cmd)
	return cmd
}
