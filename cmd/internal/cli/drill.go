package cli

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"

	"github.com/csi-fence/csi-fence/cmd/internal/drill"
)

type drillOptions struct {
	operatorOptions
	config    drill.Config
	output    outputFormat
	size      resource.QuantityValue
	reportDir string
	yes       bool
}

func newDrillCommand() *cobra.Command {
	o := drillOptions{size: resource.QuantityValue{Quantity: resource.MustParse("1Gi")}}
	cmd := &cobra.Command{
		Use:   "drill --storage-class NAME",
		Short: "Prove the fence on your own storage, and say which failover policies it can have",
		Long: `Prove the fence on your own storage, and say which failover policies it can have.

It makes a scratch claim, and races two writers on one node and on two. It hands the volume over, force-deletes a writer,
and seals one. Then it reads what is on the volume. It touches no other volume, and removes its claim and pods, after Ctrl-C too.

A seal taints its node for some seconds. If the node runs other work, the drill asks first. It resets no node.

Exit codes: 0 passed, 1 failed, 2 could not tell.`,
		Example: `  csi-fence drill --storage-class standard

  # Before turning on failover: detach
  csi-fence drill --storage-class standard --detach --report-dir .`,
		Args: cobra.NoArgs,
		RunE: o.run,
	}
	o.addFlags(cmd)
	o.output.addFlag(cmd)
	flags := cmd.Flags()
	flags.StringVarP(&o.config.Namespace, "namespace", "n", "", "namespace of the scratch claim; by default that of csi-fence's Leases")
	flags.StringVar(&o.config.StorageClass, "storage-class", "", "the StorageClass to test")
	flags.BoolVar(&o.config.Detach, "detach", false, "also detach the volume under a running writer, and test that its writes stop")
	flags.Var(&o.size, "size", "size of the scratch claim")
	flags.StringVar(&o.config.Image, "image", "", "csi-fence's image; by default the controller's")
	flags.Int64Var(&o.config.User, "run-as-user", 65532, "user and fsGroup of the writers")
	flags.StringVar(&o.reportDir, "report-dir", "", "also write the report into this directory, as text and as JSON")
	flags.BoolVarP(&o.yes, "yes", "y", false, "do not ask before a seal")
	flags.DurationVar(&o.config.Patience, "timeout", 5*time.Minute, "how long to wait for each pod or node")
	return answersByExitCode(cmd)
}

func (o *drillOptions) run(cmd *cobra.Command, _ []string) error {
	if o.config.StorageClass == "" || o.config.Patience <= 0 {
		return couldNotTell(errors.New("--storage-class is needed, and --timeout must be positive"))
	}
	op, err := o.connect(cmd)
	if err == nil && op.Kube == nil {
		err = errors.New("a drill needs Kubernetes: pass --kubeconfig")
	}
	if err == nil && o.reportDir != "" {
		err = os.MkdirAll(o.reportDir, 0o755)
	}
	if err != nil {
		return couldNotTell(err)
	}
	config := o.config
	config.Admin, config.Version, config.Namespace = op.Client, buildVersion(), cmp.Or(config.Namespace, o.store.namespace)
	config.Size = corev1.ResourceList{corev1.ResourceStorage: o.size.Quantity}
	config.Confirm = func(question string) bool {
		cmd.PrintErrln(printable(question))
		return o.yes || confirmed(cmd.Context(), cmd.InOrStdin(), cmd.ErrOrStderr())
	}
	report, err := drill.Run(cmd.Context(), config)
	if report == nil {
		return couldNotTell(err)
	}
	err = errors.Join(err, writeDrill(cmd.OutOrStdout(), o.output, report), o.save(report))
	switch {
	case report.Outcome == drill.Failed:
		return exitError{code: exitNo, cause: err}
	case report.Outcome == drill.Unknown || err != nil:
		return exitError{code: exitCouldNotTell, cause: err}
	default:
		return nil
	}
}

func (o *drillOptions) save(report *drill.Report) (err error) {
	if o.reportDir == "" {
		return nil
	}
	for suffix, format := range map[string]outputFormat{".txt": "", ".json": outputJSON} {
		var text strings.Builder
		name := "csi-fence-drill-" + report.StorageClass + "-" + report.Date.Format(fileTime) + suffix
		err = errors.Join(err, writeDrill(&text, format, report), os.WriteFile(filepath.Join(o.reportDir, name), []byte(text.String()), 0o644))
	}
	return err
}

var outcomeColours = map[drill.Outcome]colour{drill.Passed: green, drill.Failed: red, drill.Unknown: yellow}

func writeDrill(w io.Writer, format outputFormat, r *drill.Report) error {
	if format.isData() {
		return format.writeData(w, r)
	}
	var kernels []string
	for _, node := range slices.Sorted(maps.Keys(r.Versions.Kernels)) {
		kernels = append(kernels, r.Versions.Kernels[node]+" on "+node)
	}
	for _, line := range [][2]string{
		{"Date", timestamp(r.Date)}, {"Class", r.StorageClass}, {"Driver", r.Driver}, {"Driver images", strings.Join(r.Versions.Driver, ", ")},
		{"Kubernetes", r.Versions.Kubernetes}, {"Kernel", strings.Join(kernels, ", ")}, {"csi-fence", r.Versions.CSIFence},
	} {
		fmt.Fprintf(w, "%-15s%s\n", line[0]+":", printable(cmp.Or(line[1], "unknown")))
	}
	fmt.Fprintln(w)
	stepsErr := newTable(
		column[drill.Step]{title: "STEP", text: func(s drill.Step) string { return string(s.Name) }},
		column[drill.Step]{title: "RESULT", text: func(s drill.Step) string { return string(s.Outcome) }, colour: func(s drill.Step) colour { return outcomeColours[s.Outcome] }},
		column[drill.Step]{title: "DETAIL", text: func(s drill.Step) string { return s.Detail }},
	).write(w, r.Steps)
	fmt.Fprintln(w)
	policiesErr := newTable(
		column[drill.Policy]{title: "FAILOVER", text: func(p drill.Policy) string { return string(p.Failover) }},
		column[drill.Policy]{title: "SHOWN", text: func(p drill.Policy) string { return map[bool]string{true: "yes", false: "no"}[p.Shown] }},
		column[drill.Policy]{title: "WHY", text: func(p drill.Policy) string { return p.Why }},
	).write(w, r.Policies)
	last := map[drill.Outcome]string{drill.Passed: "The drill passed.", drill.Failed: "The drill failed.", drill.Unknown: "The drill could not tell."}[r.Outcome]
	if skipped := slices.DeleteFunc(slices.Clone(r.Steps), func(s drill.Step) bool { return s.Outcome != drill.Skipped }); len(skipped) > 0 {
		last += " It skipped " + counted(len(skipped), "step") + "."
	}
	_, err := fmt.Fprintf(w, "\n%s\n", outcomeColours[r.Outcome].paint(w, last))
	return errors.Join(stepsErr, policiesErr, err)
}

// newDrillPodCommand is what the drill's pods run, since the image has no other program.
func newDrillPodCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "drill-pod", Hidden: true}
	cmd.AddCommand(
		&cobra.Command{Use: "write NAME", Args: cobra.ExactArgs(1), RunE: func(cmd *cobra.Command, args []string) error {
			return drill.Write(cmd.Context(), args[0], cmd.OutOrStdout())
		}},
		&cobra.Command{Use: "read", Args: cobra.NoArgs, RunE: func(cmd *cobra.Command, _ []string) error { return drill.Read(cmd.OutOrStdout()) }},
	)
	return cmd
}
