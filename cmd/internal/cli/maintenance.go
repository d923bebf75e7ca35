package cli

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"time"

	"github.com/spf13/cobra"
	"k8s.io/apimachinery/pkg/util/duration"
)

func newMaintenanceCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "maintenance",
		Short: "Open or close a window in which nothing is sealed or failed over by itself",
		Long: `Open or close a window in which nothing is sealed or failed over by itself.

Open one before the API server or a kubelet is restarted. A second writer is still kept out during the window.`,
		Example: "  csi-fence maintenance start --for 1h --reason upgrade\n  csi-fence maintenance status\n  csi-fence maintenance stop",
		Args:    cobra.NoArgs,
		// Without this, a runbook with a mistyped verb would print the help and carry on.
		RunE: func(*cobra.Command, []string) error { return errors.New("say start --for DURATION, stop or status") },
	}
	cmd.AddCommand(newMaintenanceStartCommand(), newMaintenanceStopCommand(), newMaintenanceStatusCommand())
	return cmd
}

func newMaintenanceStartCommand() *cobra.Command {
	var o operatorOptions
	var length, limit time.Duration
	var check bool
	cmd := &cobra.Command{
		Use:   "start --for DURATION",
		Short: "Open a window, and wait until no node would stop its writers in an outage",
		Example: `  csi-fence maintenance start --for 1h

  # As one step, where only one command can run
  csi-fence maintenance start --for 30m --check --timeout 10m`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			if length <= 0 {
				return errors.New("say how long the window lasts, such as --for 1h")
			}
			op, err := o.connect(cmd)
			if err != nil {
				return err
			}
			if check {
				if err := runCheck(cmd, op.Check, "", "", cmp.Or(limit, math.MaxInt64)); err != nil {
					return err
				}
			}
			if err := op.StartMaintenance(cmd.Context(), length, limit); err != nil {
				return err
			}
			_, err = fmt.Fprintf(cmd.OutOrStdout(), "The maintenance window is open for %s, and no node has a promise.\n", duration.HumanDuration(length))
			return err
		},
	}
	o.addFlags(cmd)
	o.reason.addFlag(cmd)
	cmd.Flags().DurationVar(&length, "for", 0, "how long from now the window stays open; it replaces any open window")
	cmd.Flags().BoolVar(&check, "check", false, "first wait until csi-fence check says safe")
	addTimeoutFlag(cmd, &limit, "the check, and then for the nodes")
	return cmd
}

func newMaintenanceStopCommand() *cobra.Command {
	var o operatorOptions
	cmd := &cobra.Command{
		Use:     "stop",
		Short:   "Close the window",
		Example: "  csi-fence maintenance stop",
		Args:    cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			op, err := o.connect(cmd)
			if err != nil {
				return err
			}
			wasOpen, err := op.StopMaintenance(cmd.Context())
			if err != nil {
				return err
			}
			report := "No maintenance window was open."
			if wasOpen {
				report = "The maintenance window is closed."
			}
			_, err = fmt.Fprintln(cmd.OutOrStdout(), report)
			return err
		},
	}
	o.addFlags(cmd)
	o.reason.addFlag(cmd)
	return cmd
}

func newMaintenanceStatusCommand() *cobra.Command {
	var o operatorOptions
	cmd := &cobra.Command{
		Use:     "status",
		Short:   "Show whether a window is open, and change nothing",
		Example: "  csi-fence maintenance status",
		Args:    cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			cluster, _, err := o.readSettings(cmd)
			if err != nil {
				return err
			}
			out := cmd.OutOrStdout()
			if window := cluster.Maintenance; window != nil {
				fmt.Fprintf(out, "A maintenance window is open since %s. The controller closes it at %s, or later if it restarts.\n",
					timestamp(window.Since), timestamp(window.Since.Add(window.For)))
			} else {
				fmt.Fprintln(out, "No maintenance window is open.")
			}
			writeLastOrder(out, cluster, "maintenance")
			return nil
		},
	}
	o.addFlags(cmd)
	return cmd
}
