package cli

import (
	"errors"
	"fmt"
	"io"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/csi-fence/csi-fence/fencing/admin"
	"github.com/csi-fence/csi-fence/lease"
)

// noOverride is the argument that leaves the mode to each proxy's --mode.
const noOverride = "default"

func newModeCommand() *cobra.Command {
	var o operatorOptions
	var driver string
	var yes bool
	var limit time.Duration
	cmd := &cobra.Command{
		Use:   "mode enforce|observe|default",
		Short: "Switch the proxies between enforcing and only observing, with no restart",
		Long: `Switch the proxies between enforcing and only observing, with no restart.

In observe mode a proxy lets a second writer in, and stops no writer.
The mode overrides each proxy's --mode until "default" removes it.

Before any proxy stops enforcing, it lists the pods that would then mount beside a holder, and asks.`,
		Example: `  # The emergency exit: let every pod mount
  csi-fence mode observe --reason "incident 42"

  # Enforce for one driver
  csi-fence mode enforce --driver driver.longhorn.io

  # Change nothing
  csi-fence mode status`,
		Args:      cobra.ExactArgs(1),
		ValidArgs: []string{string(lease.ModeEnforce), string(lease.ModeObserve), noOverride},
		RunE: func(cmd *cobra.Command, args []string) error {
			mode, err := lease.ParseMode(args[0])
			if err != nil && !strings.EqualFold(args[0], noOverride) {
				return fmt.Errorf("%q is not one of %v", args[0], cmd.ValidArgs)
			}
			// An unset shell variable must not turn the fence off for every driver.
			if cmd.Flags().Changed("driver") && driver == "" {
				return errors.New("--driver needs a driver's name; for all drivers, leave it out")
			}
			op, err := o.connect(cmd)
			if err != nil {
				return err
			}
			if err := confirmMode(cmd, op, mode, driver, yes); err != nil {
				return err
			}
			if err := op.SetMode(cmd.Context(), mode, driver, limit); err != nil {
				return err
			}
			_, err = fmt.Fprintln(cmd.OutOrStdout(), modeReport(mode, driver))
			return err
		},
	}
	o.addFlags(cmd)
	o.reason.addFlag(cmd)
	cmd.AddCommand(newModeStatusCommand())
	cmd.Flags().StringVar(&driver, "driver", "", "only this CSI driver; without it, all drivers, whatever was set for one")
	cmd.Flags().BoolVarP(&yes, "yes", "y", false, "do not ask")
	addTimeoutFlag(cmd, &limit, "every proxy to report the mode")
	return cmd
}

func newModeStatusCommand() *cobra.Command {
	var o operatorOptions
	cmd := &cobra.Command{
		Use:     "status",
		Short:   "Show each driver's mode, and change nothing",
		Example: "  csi-fence mode status",
		Args:    cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			cluster, proxies, err := o.readSettings(cmd)
			if err != nil {
				return err
			}
			err = writeModes(cmd.OutOrStdout(), cluster, proxies)
			writeLastOrder(cmd.OutOrStdout(), cluster, "mode")
			return err
		},
	}
	o.addFlags(cmd)
	return cmd
}

func writeModes(w io.Writer, cluster lease.Cluster, proxies []admin.Proxy) error {
	// An unwrapped node has no mode.
	nodes := map[string]map[lease.Mode]int{}
	for _, p := range proxies {
		if nodes[p.Driver] == nil {
			nodes[p.Driver] = map[lease.Mode]int{}
		}
		if !p.Wrapped {
			p.Mode = ""
		}
		nodes[p.Driver][p.Mode]++
	}
	count := func(title string, mode lease.Mode) column[string] {
		return column[string]{title: title, text: func(driver string) string { return counted(nodes[driver][mode], "node") }}
	}
	return newTable(
		column[string]{title: "DRIVER", text: func(driver string) string { return driver }},
		column[string]{title: "OVERRIDE", text: func(driver string) string { return string(cluster.ModeFor(driver)) }},
		count("ENFORCING", lease.ModeEnforce), count("OBSERVING", lease.ModeObserve), count("NOT-WRAPPED", ""),
	).write(w, slices.Sorted(maps.Keys(nodes)))
}

// confirmMode warns of what would weaken the fence, and asks.
func confirmMode(cmd *cobra.Command, op *operator, mode lease.Mode, driver string, yes bool) error {
	plan, err := op.PlanMode(cmd.Context(), mode, driver)
	if err != nil {
		return err
	}
	for _, line := range plan.TwoWriters {
		warn(cmd, line+". No mode stops it: delete that pod, and then check the data.")
	}
	warn(cmd, plan.Observers...)
	for _, pod := range plan.Waiters {
		warn(cmd, pod+" waits for a volume, and will mount it beside its holder. That can corrupt it.")
	}
	warn(cmd, plan.Doubts...)
	// A script is stopped only for a second writer that it has not asked for. The emergency exit must not stick.
	ask := len(plan.Waiters) > 0 && mode != lease.ModeObserve ||
		len(plan.Observers)+len(plan.Waiters)+len(plan.Doubts) > 0 && isTerminal(cmd.InOrStdin())
	if ask && !yes && !confirmed(cmd.Context(), cmd.InOrStdin(), cmd.ErrOrStderr()) {
		return errors.New("the mode is unchanged; --yes skips the question")
	}
	return nil
}

func modeReport(mode lease.Mode, driver string) string {
	proxies := "Every proxy"
	if driver != "" {
		proxies += " of driver " + printable(driver)
	}
	switch mode {
	case lease.ModeEnforce:
		return proxies + " enforces."
	case lease.ModeObserve:
		return proxies + " only observes: a second writer is no longer kept out."
	default:
		return "The override is removed. csi-fence status --nodes shows each proxy's mode."
	}
}
