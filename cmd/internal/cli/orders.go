package cli

import (
	"fmt"
	"io"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/csi-fence/csi-fence/fencing/admin"
	"github.com/csi-fence/csi-fence/lease"
)

// reasonFlag is the --reason of an order that the cluster's record keeps.
type reasonFlag string

func (r *reasonFlag) addFlag(cmd *cobra.Command) {
	cmd.Flags().Var(r, "reason", "why, for csi-fence history")
}

func (r *reasonFlag) String() string { return string(*r) }

func (*reasonFlag) Type() string { return "string" }

func (r *reasonFlag) Set(text string) error {
	if len(text) > longestReason {
		return fmt.Errorf("it is longer than %d bytes", longestReason)
	}
	*r = reasonFlag(text)
	return nil
}

// writeLastOrder prints the newest order of one command, if the history has any.
func writeLastOrder(w io.Writer, cluster lease.Cluster, command string) {
	for _, order := range slices.Backward(cluster.Orders) {
		if !strings.HasPrefix(order.Command, command+" ") {
			continue
		}
		line := fmt.Sprintf("Last order: %s, at %s", order.Command, timestamp(order.At))
		if order.By != "" {
			line += ", by " + order.By
		}
		if order.Reason != "" {
			line += ": " + order.Reason
		}
		fmt.Fprintln(w, printable(line))
		return
	}
}

// readSettings returns the cluster's record and the proxies that follow it. It warns of an empty store, which may be the wrong one.
func (o *operatorOptions) readSettings(cmd *cobra.Command) (lease.Cluster, []admin.Proxy, error) {
	op, err := o.connect(cmd)
	if err != nil {
		return lease.Cluster{}, nil, err
	}
	nodes, err := op.Nodes(cmd.Context(), "")
	if err != nil {
		return lease.Cluster{}, nil, err
	}
	warn(cmd, nodes.Warnings...)
	cluster, err := lease.Get[lease.Cluster](cmd.Context(), op.Store, lease.ClusterName)
	return cluster, nodes.Nodes, err
}
