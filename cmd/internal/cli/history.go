package cli

import (
	"cmp"
	"fmt"
	"io"
	"time"

	"github.com/spf13/cobra"

	"github.com/csi-fence/csi-fence/cmd/internal/history"
	"github.com/csi-fence/csi-fence/lease"
)

func newHistoryCommand() *cobra.Command {
	var o operatorOptions
	var output outputFormat
	cmd := &cobra.Command{
		Use:   "history [PVC]",
		Short: "Show who held each claim when, and why it moved",
		Long: `Show who held each claim when, and why it moved. Also show who changed the mode or opened a maintenance window.

A claim keeps its last release. Before that one, it keeps 6 ordinary handovers and 6 other releases, such as failovers.
The cluster keeps the last 16 changes of mode or maintenance. Times are in UTC.

Exit codes: 0 shown, 1 the claim has no record, 2 could not tell.`,
		Example:           "  csi-fence history data-pg -n db\n  csi-fence history -A -o json",
		Args:              cobra.MaximumNArgs(1),
		ValidArgsFunction: o.completeNames("persistentvolumeclaims"),
		RunE: func(cmd *cobra.Command, args []string) error {
			op, err := o.connect(cmd)
			if err != nil {
				return couldNotTell(err)
			}
			claim := lease.Ref{Namespace: op.namespace}
			if len(args) > 0 {
				claim = op.claimNamed(args[0])
			}
			report, err := history.Read(cmd.Context(), op.Store, claim)
			if err != nil {
				return couldNotTell(err)
			}
			warn(cmd, report.Warnings...)
			switch missing := claim.Name != "" && len(report.Volumes) == 0; {
			case missing && len(report.Warnings) > 0:
				return couldNotTell(fmt.Errorf("no readable record is for claim %q", claim.Name))
			case missing:
				return fmt.Errorf("claim %q has no record, so no proxy has mounted it; csi-fence status says whether it is fenced", claim.Name)
			case output.isData():
				return answer(true, output.writeData(cmd.OutOrStdout(), report))
			}
			return answer(true, writeHistory(cmd.OutOrStdout(), report))
		},
	}
	o.addFlags(cmd)
	o.addNamespaceFlag(cmd)
	o.addAllNamespacesFlag(cmd)
	output.addFlag(cmd)
	return answersByExitCode(cmd)
}

var endings = map[lease.Evidence]string{
	lease.EvidenceUnmounted:     "unmounted",
	lease.EvidenceSealed:        "sealed by its node",
	lease.EvidencePromiseRanOut: "failed over after the node's deadline",
	lease.EvidenceDeclaredDead:  "failed over on the out-of-service taint",
	lease.EvidenceNodeDeleted:   "failed over because the Node was deleted",
	lease.EvidenceOperator:      "released",
	lease.EvidenceDetached:      "failed over after a detach",
	lease.EvidenceScopeOff:      "fencing was turned off",
}

func ending(grounds *lease.Grounds) string {
	if grounds == nil {
		return "still held"
	}
	text := cmp.Or(endings[grounds.Evidence], string(grounds.Evidence))
	if grounds.By != "" {
		text += " by " + grounds.By
	}
	if grounds.Reason != "" {
		text += ": " + grounds.Reason
	}
	return text
}

func timestamp(t time.Time) string {
	if t.IsZero() {
		return ""
	}
	return t.UTC().Format(time.RFC3339)
}

func writeHistory(w io.Writer, report history.Report) error {
	type row struct {
		volume string
		history.Hold
	}
	var rows []row
	for _, v := range report.Volumes {
		for _, hold := range v.Holds {
			rows = append(rows, row{v.String(), hold})
		}
	}
	if len(rows) == 0 {
		fmt.Fprintln(w, "No volume has been held.")
	} else if err := newTable(
		column[row]{title: "CLAIM", text: func(r row) string { return r.volume }},
		column[row]{title: "FROM", text: func(r row) string { return timestamp(r.Since) }},
		column[row]{title: "UNTIL", text: func(r row) string { return timestamp(r.Until) }},
		column[row]{title: "NODE", text: func(r row) string { return r.Node }},
		column[row]{title: "PODS", text: func(r row) string {
			return r.Pods.List(func(pod lease.Pod) string { return cmp.Or(pod.Name, string(pod.UID)) })
		}},
		column[row]{title: "TOKEN", text: func(r row) string { return r.Token.String() }},
		column[row]{title: "ENDED", text: func(r row) string { return ending(r.Ended) }},
	).write(w, rows); err != nil {
		return err
	}
	if len(report.Orders) == 0 {
		return nil
	}
	fmt.Fprintln(w)
	return newTable(
		column[lease.Order]{title: "TIME", text: func(o lease.Order) string { return timestamp(o.At) }},
		column[lease.Order]{title: "ORDER", text: func(o lease.Order) string { return o.Command }},
		column[lease.Order]{title: "BY", text: func(o lease.Order) string { return o.By }},
		column[lease.Order]{title: "REASON", text: func(o lease.Order) string { return o.Reason }},
	).write(w, report.Orders)
}
