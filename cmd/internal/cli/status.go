package cli

import (
	"errors"
	"fmt"
	"slices"

	"github.com/spf13/cobra"
	"k8s.io/apimachinery/pkg/util/duration"

	"github.com/csi-fence/csi-fence/fencing/admin"
	"github.com/csi-fence/csi-fence/lease"
)

type statusOptions struct {
	operatorOptions
	output outputFormat
	node   string
	nodes  bool
}

func newStatusCommand() *cobra.Command {
	var o statusOptions
	cmd := &cobra.Command{
		Use:   "status [PVC]",
		Short: "Show whether each claim is protected, who holds it and who waits",
		Example: `  # The claims of one namespace, and of all
  csi-fence status -n db
  csi-fence status -A -o wide

  # Follow one claim through a handover
  csi-fence status data-pg -n db --watch

  # What a node holds, and how each node is wrapped
  csi-fence status --node n1
  csi-fence status --nodes`,
		Args:              cobra.MaximumNArgs(1),
		ValidArgsFunction: o.completeNames("persistentvolumeclaims"),
		RunE:              o.run,
	}
	o.addFlags(cmd)
	o.addNamespaceFlag(cmd)
	o.addAllNamespacesFlag(cmd)
	o.output.addFlag(cmd, outputWide)
	cmd.Flags().StringVar(&o.node, "node", "", "only what this node holds or waits for, in every namespace unless -n is given")
	cmd.Flags().BoolVar(&o.nodes, "nodes", false, "show nodes instead of claims")
	cmd.Flags().BoolVarP(&o.watches, "watch", "w", false, "keep printing the claims that change")
	cmd.MarkFlagsMutuallyExclusive("nodes", "watch")
	completeFlag(cmd, "node", o.completeNames("nodes"))
	return answersByExitCode(cmd)
}

func (o *statusOptions) run(cmd *cobra.Command, args []string) error {
	if o.nodes && len(args) > 0 {
		return exitError{code: exitCouldNotTell, cause: errors.New("--nodes takes no claim; to pick one node, add --node NAME")}
	}
	if o.node != "" && len(args) == 0 && !cmd.Flags().Changed("namespace") {
		o.allNamespaces = true
	}
	op, err := o.connect(cmd)
	if err != nil {
		return couldNotTell(err)
	}
	if o.nodes {
		return o.showNodes(cmd, op)
	}
	selection := admin.Selection{Namespace: op.namespace, Node: o.node}
	if len(args) > 0 {
		claim := op.claimNamed(args[0])
		selection.Namespace, selection.Claim = claim.Namespace, claim.Name
	}
	show := o.printer(cmd, selection)
	if o.watches {
		if err := op.Watch(cmd.Context(), selection, show); err != nil {
			return couldNotTell(err)
		}
		return nil
	}
	status, err := op.Status(cmd.Context(), selection)
	switch {
	case err != nil:
		return couldNotTell(err)
	case selection.Claim != "" && len(status.Claims) == 0:
		if kind, _ := kindIn(args[0]); kind != "" && kind != kindClaim {
			return fmt.Errorf("status takes a claim, and %q names a %s; csi-fence explain takes a pod or a workload", args[0], kind)
		}
		return fmt.Errorf("there is no claim %q%s", selection.Claim, where(selection))
	}
	return show(status)
}

func (o *statusOptions) printer(cmd *cobra.Command, selection admin.Selection) func(admin.Status) error {
	var claims *table[admin.Claim]
	return func(status admin.Status) error {
		if o.output.isData() {
			return o.output.writeData(cmd.OutOrStdout(), status)
		}
		warn(cmd, status.Warnings...)
		noteMaintenance(cmd, status.Maintenance)
		if len(status.Claims) == 0 {
			cmd.PrintErrf("No claims found%s.\n", where(selection))
			return nil
		}
		if claims == nil {
			namespaced := slices.ContainsFunc(status.Claims, func(c admin.Claim) bool { return c.Namespace != "" })
			claims = claimTable(selection.Namespace == "" && namespaced, o.output == outputWide)
		}
		return claims.write(cmd.OutOrStdout(), status.Claims)
	}
}

func (o *statusOptions) showNodes(cmd *cobra.Command, op *operator) error {
	status, err := op.Nodes(cmd.Context(), o.node)
	if err != nil {
		return couldNotTell(err)
	}
	if o.output.isData() {
		return o.output.writeData(cmd.OutOrStdout(), status)
	}
	warn(cmd, status.Warnings...)
	noteMaintenance(cmd, status.Maintenance)
	if len(status.Nodes) == 0 {
		cmd.PrintErrf("No CSI drivers found%s.\n", where(admin.Selection{Node: o.node}))
		return nil
	}
	return nodeTable().write(cmd.OutOrStdout(), status.Nodes)
}

func where(selection admin.Selection) (text string) {
	if selection.Namespace != "" {
		text += " in namespace " + printable(selection.Namespace)
	}
	if selection.Node != "" {
		text += " on node " + printable(selection.Node)
	}
	return text
}

func noteMaintenance(cmd *cobra.Command, window *lease.Maintenance) {
	if window != nil {
		cmd.PrintErrf("A maintenance window of %s opened %s ago: nothing fails over by itself.\n", duration.HumanDuration(window.For), age(window.Since))
	}
}
