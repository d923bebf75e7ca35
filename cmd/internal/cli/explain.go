package cli

import (
	"fmt"
	"io"
	"slices"
	"strings"

	"github.com/spf13/cobra"
	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/csi-fence/csi-fence/fencing/admin"
	"github.com/csi-fence/csi-fence/lease"
)

// mostExplained keeps the answer for a large workload readable.
const mostExplained = 10

type explainOptions struct {
	operatorOptions
	output outputFormat
}

func newExplainCommand() *cobra.Command {
	var o explainOptions
	cmd := &cobra.Command{
		Use:   "explain POD",
		Short: "Say why a pod does not start or does not finish terminating, and what to do next",
		Example: `  csi-fence explain pg-1 -n db

  # Each pod of a workload, or each that uses a claim
  csi-fence explain deploy/web
  csi-fence explain pvc/data`,
		Args:              cobra.ExactArgs(1),
		ValidArgsFunction: o.completeNames("pods"),
		RunE:              o.run,
	}
	o.addFlags(cmd)
	o.addNamespaceFlag(cmd)
	o.output.addFlag(cmd)
	return answersByExitCode(cmd)
}

func (o *explainOptions) run(cmd *cobra.Command, args []string) error {
	op, err := o.connect(cmd)
	if err != nil {
		return couldNotTell(err)
	}
	kind, name := kindIn(args[0])
	pod := op.named(args[0], kindPod)
	if kind == "" || kind == kindPod {
		if err = o.explain(cmd, op, pod); apierrors.IsNotFound(err) {
			return fmt.Errorf("there is no pod %q%s; if it still holds a volume, csi-fence status shows it", pod.Name, where(admin.Selection{Namespace: pod.Namespace}))
		} else if err != nil {
			return couldNotTell(err)
		}
		return nil
	}
	pods, err := op.PodsOf(cmd.Context(), kind, lease.Ref{Namespace: op.namespace, Name: name})
	if len(pods) == 0 {
		// A namespace may be called as a kind is.
		if o.explain(cmd, op, pod) == nil {
			return nil
		} else if err == nil {
			return fmt.Errorf("no pod belongs to %s %q%s; explain takes a pod, a workload or a claim", kind, name, where(admin.Selection{Namespace: op.namespace}))
		}
	}
	for i := 0; i < min(len(pods), mostExplained) && (err == nil || apierrors.IsNotFound(err)); i++ {
		if i > 0 && !o.output.isData() {
			fmt.Fprintln(cmd.OutOrStdout())
		}
		err = o.explain(cmd, op, pods[i])
	}
	if len(pods) > mostExplained {
		warn(cmd, counted(len(pods)-mostExplained, "more pod")+" not shown")
	}
	if err != nil && !apierrors.IsNotFound(err) {
		return couldNotTell(err)
	}
	return nil
}

func (o *explainOptions) explain(cmd *cobra.Command, op *operator, pod lease.Ref) error {
	records := admin.RecordPlace{LeaseNamespace: o.store.namespace}
	if o.store.kind == etcdStore {
		records = admin.RecordPlace{EtcdPrefix: o.store.etcd.Prefix}
	}
	explanation, err := op.Explain(cmd.Context(), pod, records)
	switch {
	case err != nil:
		return err
	case o.output.isData():
		return o.output.writeData(cmd.OutOrStdout(), explanation)
	}
	writeExplanation(cmd.OutOrStdout(), explanation)
	return nil
}

func writeExplanation(w io.Writer, e admin.Explanation) {
	headline := fmt.Sprintf("Pod %s is %s%s.", e.Pod, e.State, where(admin.Selection{Node: e.Node}))
	if len(e.Unseen) == 0 && !slices.ContainsFunc(e.Findings, func(f admin.Finding) bool { return f.Severity == admin.Problem }) {
		headline += " Nothing was found in its way."
	}
	fmt.Fprintln(w, printable(headline))
	if len(e.Findings) > 0 {
		fmt.Fprintln(w)
		writeFindings(w, e.Findings)
	}
	if len(e.Unseen) > 0 {
		fmt.Fprintf(w, "\nYou may not read %s. An admin may see more.\n", printable(strings.Join(e.Unseen, ", ")))
	}
}
