package cli

import (
	"fmt"
	"slices"

	"github.com/spf13/cobra"

	"github.com/csi-fence/csi-fence/fencing/admin"
)

type diagnosis struct {
	Sound    bool            `json:"sound"`
	Findings []admin.Finding `json:"findings"`
}

func newDoctorCommand() *cobra.Command {
	var o operatorOptions
	var output outputFormat
	var printValues bool
	cmd := &cobra.Command{
		Use:   "doctor",
		Short: "Check the installation, and give the remedy for each finding",
		Long: `Check the installation, and give the remedy for each finding.

It checks the chart's selectors, the drivers' pods and their rights, the controller, the admission policies,
watchdogs, witnesses and the store. It needs the right to read the whole cluster.

Exit codes: 0 sound, 1 a problem or a warning, 2 could not tell.`,
		Example: `  csi-fence doctor

  # Before installing: find the drivers, and print the chart's values for them
  csi-fence doctor --print-values > values.yaml`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			op, err := o.connect(cmd)
			switch {
			case err != nil:
				return couldNotTell(err)
			case printValues:
				return printDriverValues(cmd, op)
			default:
				return diagnose(cmd, op, output)
			}
		},
	}
	o.addFlags(cmd)
	output.addFlag(cmd)
	cmd.Flags().BoolVar(&printValues, "print-values", false, "check nothing, and print the chart's drivers: entries for this cluster")
	cmd.MarkFlagsMutuallyExclusive("print-values", "output")
	return answersByExitCode(cmd)
}

func printDriverValues(cmd *cobra.Command, op *operator) error {
	values, leftOut, err := op.DriverValues(cmd.Context())
	if err != nil {
		return couldNotTell(err)
	}
	warn(cmd, leftOut...)
	_, err = cmd.OutOrStdout().Write(values)
	return answer(true, err)
}

func diagnose(cmd *cobra.Command, op *operator, output outputFormat) error {
	findings, err := op.Doctor(cmd.Context())
	if err != nil {
		return couldNotTell(err)
	}
	out, sound := cmd.OutOrStdout(), !slices.ContainsFunc(findings, func(f admin.Finding) bool { return f.Severity != admin.Info })
	if output.isData() {
		return answer(sound, output.writeData(out, diagnosis{Sound: sound, Findings: findings}))
	}
	writeFindings(out, findings)
	if sound {
		_, err = fmt.Fprintln(out, green.paint(out, "The installation is sound."))
	}
	return answer(sound, err)
}
