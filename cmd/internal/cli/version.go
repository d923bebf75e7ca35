package cli

import (
	"fmt"
	"runtime"
	"runtime/debug"

	"github.com/spf13/cobra"
	"golang.org/x/mod/module"
)

// version is set by the Makefile. `go install` leaves it empty and stamps the module's version instead.
var version string

func buildVersion() string {
	if info, ok := debug.ReadBuildInfo(); ok && version == "" {
		return info.Main.Version
	}
	return version
}

// commitOf returns the commit that Go stamped. go install of a module stamps none: the version is then a tag, or ends with the commit.
func commitOf(info *debug.BuildInfo) string {
	for _, setting := range info.Settings {
		if setting.Key == "vcs.revision" {
			return fmt.Sprintf("%.12s", setting.Value)
		}
	}
	commit, _ := module.PseudoVersionRev(info.Main.Version)
	return commit
}

// versionLine keeps the version as its second word, for scripts.
func versionLine() string {
	line := fmt.Sprintf("csi-fence %s (%s, %s/%s)", buildVersion(), runtime.Version(), runtime.GOOS, runtime.GOARCH)
	if info, ok := debug.ReadBuildInfo(); ok && commitOf(info) != "" {
		line += " commit " + commitOf(info)
	}
	return line
}

func newVersionCommand() *cobra.Command {
	return &cobra.Command{
		Use:     "version",
		Short:   "Print the build",
		Example: "  csi-fence version",
		Args:    cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			_, err := fmt.Fprintln(cmd.OutOrStdout(), versionLine())
			return err
		},
	}
}
