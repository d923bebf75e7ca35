package cli

import (
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/csi-fence/csi-fence/fencing/admin"
	"github.com/csi-fence/csi-fence/fencing/controller"
	"github.com/csi-fence/csi-fence/lease"
)

// longestReason keeps a record, and the Event that quotes it, small.
const longestReason = 500

type releaseOptions struct {
	operatorOptions
	order               admin.ReleaseOrder
	dryRun, yes, cancel bool
	limit               time.Duration
}

func newReleaseCommand() *cobra.Command {
	var o releaseOptions
	cmd := &cobra.Command{
		Use:   "release (PVC --fencing-token N | --node NODE) --reason TEXT",
		Short: "Take a volume, or all of a node's, from the holder and move the workload",
		Long: `Take a volume, or all of a node's, from the holder and move the workload.

If the node answers, its proxy seals the volume: it kills the writer, flushes, and then releases the volume.
If the node does not answer, you must pass --node-is-off. Do that only if the machine is powered off or cut off
from its storage. csi-fence cannot verify this. If the node still writes, the volume gets two writers.

It shows what it will do, and asks. A request to seal stays after this command has ended: Ctrl-C and --timeout end only the wait.
--cancel withdraws the request, and needs neither a token nor a reason.`,
		Example: `  # The token is the one that csi-fence status shows
  csi-fence release data-pg -n db --fencing-token 1773478548000 --reason "kubelet hangs"

  csi-fence release --node n1 --node-is-off --reason "powered off by its BMC"

  csi-fence release data-pg -n db --cancel`,
		Args:              cobra.MaximumNArgs(1),
		ValidArgsFunction: o.completeNames("persistentvolumeclaims"),
		RunE:              o.run,
	}
	o.addFlags(cmd)
	o.addNamespaceFlag(cmd)
	flags := cmd.Flags()
	flags.Var((*tokenFlag)(&o.order.Token), tokenFlagName, "the holder's token, so that a later holder is not stopped by mistake")
	flags.StringVar(&o.order.Node, "node", "", "release every volume that this node holds")
	flags.StringVar(&o.order.Reason, "reason", "", "why, for the record and the Event")
	flags.BoolVar(&o.order.NodeIsOff, "node-is-off", false, "state that the node is off or cut off from its storage; csi-fence cannot verify it")
	flags.BoolVar(&o.cancel, "cancel", false, "withdraw a request to seal that is still pending")
	flags.BoolVar(&o.dryRun, "dry-run", false, "show what would be done, and stop")
	flags.BoolVarP(&o.yes, "yes", "y", false, "do not ask")
	addTimeoutFlag(cmd, &o.limit, "the node to seal")
	completeFlag(cmd, "node", o.completeNames("nodes"))
	return cmd
}

func (o *releaseOptions) validate(cmd *cobra.Command, args []string) error {
	switch byNode := o.order.Node != ""; {
	case byNode == (len(args) > 0):
		return errors.New("name either a claim or --node")
	case byNode && (o.order.Token != 0 || cmd.Flags().Changed("namespace")):
		return errors.New("--node releases all that the node holds, in every namespace, so it takes neither --fencing-token nor -n")
	case o.cancel && o.order.NodeIsOff:
		return errors.New("--cancel releases nothing, so it does not take --node-is-off")
	case o.cancel:
	case !byNode && o.order.Token == 0:
		return errors.New("--fencing-token is needed, so that no later holder is stopped by mistake; csi-fence status shows it")
	case strings.TrimSpace(o.order.Reason) == "":
		return errors.New("--reason is needed, for the record")
	case len(o.order.Reason) > longestReason:
		return fmt.Errorf("--reason is longer than %d bytes", longestReason)
	}
	return nil
}

func (o *releaseOptions) run(cmd *cobra.Command, args []string) error {
	if err := o.validate(cmd, args); err != nil {
		return err
	}
	op, err := o.connect(cmd)
	if err != nil {
		return err
	}
	if o.order.By = op.By; len(args) > 0 {
		o.order.Claim = op.claimNamed(args[0])
	}
	if o.cancel {
		return o.cancelSeals(cmd, op)
	}
	ctx, out := cmd.Context(), cmd.OutOrStdout()
	plan, err := op.PlanRelease(ctx, o.order)
	switch {
	case err != nil:
		return err
	case len(plan.Seal)+len(plan.Take)+len(plan.Freed) > 0:
	case o.order.Node != "":
		_, err = fmt.Fprintf(out, "Node %s holds nothing.\n", printable(o.order.Node))
		return err
	default:
		_, err = fmt.Fprintln(out, "The volume is free already.")
		return err
	}
	movesPods := op.Kube != nil && !plan.Replaced
	if err := writeReleasePlan(out, plan, movesPods); err != nil || o.dryRun {
		return err
	}
	if !o.yes && !confirmed(ctx, cmd.InOrStdin(), cmd.ErrOrStderr()) {
		return errors.New("nothing was released; --yes skips the question")
	}
	freed, err := op.Release(ctx, plan, o.limit)
	for _, v := range freed {
		fmt.Fprintf(out, "Released volume %s (token %d).\n", printable(v.String()), v.LastRelease.Token)
	}
	if len(freed) > 0 && movesPods {
		err = errors.Join(err, moveWorkloads(cmd, op, plan.Node, freed))
	}
	return err
}

func (o *releaseOptions) cancelSeals(cmd *cobra.Command, op *operator) error {
	ctx, out := cmd.Context(), cmd.OutOrStdout()
	requests, err := op.SealRequests(ctx, o.order)
	if err == nil && len(requests) == 0 {
		_, err = fmt.Fprintln(out, "No request to seal is pending.")
	}
	for _, v := range requests {
		volume, node := printable(v.String()), printable(v.Hold.Node)
		if o.dryRun {
			fmt.Fprintf(out, "Would withdraw the request to seal volume %s on node %s.\n", volume, node)
		} else if cancelErr := op.CancelSeal(ctx, v); cancelErr != nil {
			err = errors.Join(err, cancelErr)
		} else {
			fmt.Fprintf(out, "Withdrew the request to seal volume %s. Node %s lets its writers start again, unless it has shut the filesystem down.\n", volume, node)
			if v.Hold.Seal.Evidence == lease.EvidenceSealed {
				warn(cmd, "that request was the controller's, which asks again while the deleted pod holds the volume, unless a maintenance window is open")
			}
		}
	}
	return err
}

func moveWorkloads(cmd *cobra.Command, op *operator, node string, freed []lease.Volume) error {
	if err := controller.MoveWorkloads(cmd.Context(), op.Kube, op.Store, node, freed); err != nil {
		return fmt.Errorf("not every workload was moved: %w", err)
	}
	_, err := fmt.Fprintf(cmd.OutOrStdout(), "Removed the old pods and attachments from node %s. Pods that have an owner start again elsewhere.\n", printable(node))
	return err
}

func writeReleasePlan(w io.Writer, plan *admin.ReleasePlan, movesPods bool) error {
	node := printable(plan.Node)
	say := func(format string, args ...any) { fmt.Fprintln(w, folded(w, fmt.Sprintf(format, args...), 0, "")) }
	switch {
	case len(plan.Seal) > 0:
		say("Node %s is live. Its proxy will kill these writers, and then release their volumes:", node)
	case len(plan.Take) > 0 && plan.Replaced:
		say("An earlier proxy of node %s holds these volumes. They will be freed; csi-fence cannot verify that their writers are gone:", node)
	case len(plan.Take) > 0:
		say("Node %s does not answer. These volumes will be freed. csi-fence cannot verify that the node is off; if it still writes, they get two writers:", node)
	default:
		say("The volume was taken from node %s already.", node)
	}
	if held := slices.Concat(plan.Seal, plan.Take); len(held) > 0 {
		fmt.Fprintln(w)
		type col = column[lease.Volume]
		err := newTable(
			col{title: "VOLUME", text: lease.Volume.String},
			col{title: "HOLDER", text: func(v lease.Volume) string { return usersText(v.Hold.Users(), lease.Pod.String) }},
			col{title: "TOKEN", text: func(v lease.Volume) string { return v.Token.String() }},
			col{title: "AGE", text: func(v lease.Volume) string { return age(v.Hold.Since) }},
		).write(w, held)
		if err != nil {
			return err
		}
		fmt.Fprintln(w)
	}
	if movesPods {
		say("Node %s will be tainted until it has unmounted what it lost. The pods that use these volumes there will be force-deleted, unless they still write another.", node)
	}
	for _, v := range plan.Kept {
		say("Volume %s stays with the proxy that runs there now.", v.Subject)
	}
	if plan.LiveDriver != "" {
		fmt.Fprintln(w, red.paint(w, "warning:"), "node", node, "is on: the proxy of driver", printable(plan.LiveDriver), "there sends heartbeats. Make sure that these volumes are unmounted.")
	} else if plan.StillReady {
		fmt.Fprintln(w, red.paint(w, "warning:"), "Kubernetes still reports node", node, "as Ready. Make sure that it is off.")
	}
	return nil
}
