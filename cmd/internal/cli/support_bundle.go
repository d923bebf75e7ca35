package cli

import (
	"cmp"
	"errors"
	"fmt"
	"os"

	"github.com/spf13/cobra"

	"github.com/csi-fence/csi-fence/cmd/internal/bundle"
)

// fileTime is a time in a file's name.
const fileTime = "20060102T150405Z"

func newSupportBundleCommand() *cobra.Command {
	var o operatorOptions
	var path string
	cmd := &cobra.Command{
		Use:   "support-bundle",
		Short: "Write one archive with the records, status, findings, Events, logs and versions",
		Long: `Write one archive with the records, status, findings, Events, logs and versions.

It has no Secret, environment value, mount flag or volume context, and no log of a driver.
It does have the names of nodes, pods, claims and operators, and the volumes' IDs.
A part that cannot be read is left out, with a warning.`,
		Example: "  csi-fence support-bundle\n  csi-fence support-bundle -f incident.tar.gz",
		Args:    cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			op, err := o.connect(cmd)
			if err != nil {
				return err
			}
			path := cmp.Or(path, "csi-fence-support-"+wallClock().UTC().Format(fileTime)+".tar.gz")
			file, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
			if err != nil {
				return err
			}
			missing, err := bundle.Write(cmd.Context(), file, op.Client, versionLine())
			if err = errors.Join(err, file.Close()); err != nil {
				return errors.Join(err, os.Remove(path))
			}
			warn(cmd, missing...)
			_, err = fmt.Fprintln(cmd.OutOrStdout(), "Wrote", printable(path))
			return err
		},
	}
	o.addFlags(cmd)
	cmd.Flags().StringVarP(&path, "filename", "f", "", "the archive, which must not exist; by default csi-fence-support-TIME.tar.gz")
	return cmd
}
