package cli

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/spf13/cobra"

	"github.com/csi-fence/csi-fence/fencing/admin"
)

func newCheckCommand() *cobra.Command {
	var o operatorOptions
	var output outputFormat
	var drained string
	var wait time.Duration
	var withoutController bool
	cmd := &cobra.Command{
		Use:   "check",
		Short: "Say whether it is safe to take a node or the control plane down",
		Long: `Say whether it is safe to take a node or the control plane down.

It is not safe with an unwrapped, silent or unreachable node, a controller that has stopped, two writers,
or a release or failover under way.
A waiting pod or a Windows node is only a warning. The command waits for one heartbeat from every proxy.

Exit codes: 0 safe, 1 not safe, 2 could not tell.`,
		Example: `  csi-fence check

  # After kubectl drain n1
  csi-fence check --drained n1 --wait 5m`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			if cmd.Flags().Changed("drained") && drained == "" {
				return couldNotTell(errors.New("--drained needs a node's name"))
			}
			op, err := o.connect(cmd)
			if err != nil {
				return couldNotTell(err)
			}
			check := op.Check
			if withoutController {
				check = op.CheckWithoutController
			}
			return runCheck(cmd, check, output, drained, wait)
		},
	}
	o.addFlags(cmd)
	output.addFlag(cmd)
	cmd.Flags().StringVar(&drained, "drained", "", "also require that this node holds nothing")
	cmd.Flags().DurationVar(&wait, "wait", 0, "keep checking for this long until it is safe, even if the store is unreachable")
	cmd.Flags().BoolVar(&withoutController, "without-controller", false, "only warn about a controller that has stopped, as it must during a restore of etcd")
	completeFlag(cmd, "drained", o.completeNames("nodes"))
	return answersByExitCode(cmd)
}

type checker func(ctx context.Context, drained string, wait time.Duration) (admin.Safety, error)

func runCheck(cmd *cobra.Command, check checker, output outputFormat, drained string, wait time.Duration) error {
	safety, err := check(cmd.Context(), drained, wait)
	if err != nil {
		return couldNotTell(err)
	}
	out := cmd.OutOrStdout()
	switch {
	case output.isData():
		err = output.writeData(out, safety)
	case safety.Safe:
		writeFindings(out, safety.Findings)
		_, err = fmt.Fprintln(out, green.paint(out, "Safe."))
	default:
		writeFindings(out, safety.Findings)
		_, err = fmt.Fprintln(out, red.paint(out, "Not safe."))
	}
	return answer(safety.Safe, err)
}
