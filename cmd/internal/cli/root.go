// Package cli holds csi-fence's commands: flags, wiring and rendering. One file a command.
package cli

import (
	"context"
	"errors"
	"os"
	"os/signal"
	"path/filepath"
	"syscall"

	"github.com/spf13/cobra"
)

// Main runs the command line and returns the exit code.
func Main() int {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	return run(ctx, newRootCommand())
}

func run(ctx context.Context, root *cobra.Command) int {
	err := root.ExecuteContext(ctx)
	if err == nil {
		return 0
	}
	exit := exitError{code: 1, cause: err}
	errors.As(err, &exit)
	if exit.cause != nil {
		root.PrintErrln("error:", printableError(exit.cause))
	}
	return exit.code
}

func newRootCommand() *cobra.Command {
	root := &cobra.Command{
		Use:           "csi-fence",
		Short:         "Keep a second writer off a volume, under any CSI driver",
		SilenceUsage:  true,
		SilenceErrors: true,
	}
	if filepath.Base(os.Args[0]) == "kubectl-fence" {
		root.Annotations = map[string]string{cobra.CommandDisplayNameAnnotation: "kubectl fence"}
	}
	group := func(title string, commands ...*cobra.Command) {
		root.AddGroup(&cobra.Group{ID: title, Title: title})
		for _, cmd := range commands {
			cmd.GroupID = title
		}
		root.AddCommand(commands...)
	}
	group("Questions, which change nothing:",
		newStatusCommand(), newExplainCommand(), newHistoryCommand(), newAuditCommand(), newCheckCommand(), newVerifyCommand(),
		newDoctorCommand(), newSupportBundleCommand())
	group("A test, on a scratch claim:", newDrillCommand())
	group("Actions, which change the cluster:", newReleaseCommand(), newMaintenanceCommand(), newModeCommand(), newCleanupCommand(), newRestoreNamespaceCommand())
	group("Manifests:", newInjectCommand(), newUninjectCommand())
	group("Servers, which the chart and inject run:", newProxyCommand(), newControllerCommand(), newLocalDriverCommand())
	root.AddCommand(newVersionCommand(), newUninstallGuardCommand(), newDrillPodCommand())
	return root
}
