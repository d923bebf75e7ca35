package cli

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/spf13/cobra"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/csi-fence/csi-fence/deploy/manifest"
	"github.com/csi-fence/csi-fence/fencing/admin"
)

type auditOptions struct {
	operatorOptions
	output    outputFormat
	files     []string
	recursive bool
}

func newAuditCommand() *cobra.Command {
	var o auditOptions
	cmd := &cobra.Command{
		Use:   "audit",
		Short: "Find what can get two writers, and what enforcing would block",
		Long: `Find what can get two writers, and what enforcing would block, in a cluster or in files.

It changes nothing, and needs nothing installed. With -f it contacts no cluster.

Exit codes: 0 clean, 1 findings, 2 could not tell.`,
		Example: `  csi-fence audit -A
  csi-fence audit -f mysql.yaml -f storage.yaml
  csi-fence audit -R -f manifests/
  helm template db ./chart | csi-fence audit -f - -n db`,
		Args: filesByFlag,
		RunE: o.run,
	}
	o.addFlags(cmd)
	o.addNamespaceFlag(cmd)
	o.addAllNamespacesFlag(cmd)
	o.output.addFlag(cmd)
	cmd.Flags().StringArrayVarP(&o.files, "filename", "f", nil, "YAML or JSON file to audit instead of the cluster, a directory of them, or - for standard input; can be repeated")
	cmd.Flags().BoolVarP(&o.recursive, "recursive", "R", false, "also read the directories inside one that -f names")
	return answersByExitCode(cmd)
}

func (o *auditOptions) run(cmd *cobra.Command, _ []string) error {
	inventory, err := o.inventory(cmd)
	if err != nil {
		return couldNotTell(err)
	}
	audit, err := inventory.Audit()
	if err != nil {
		return couldNotTell(err)
	}
	if o.output.isData() {
		return answer(audit.Clean, o.output.writeData(cmd.OutOrStdout(), audit))
	}
	return answer(audit.Clean, writeAudit(cmd.OutOrStdout(), audit))
}

func (o *auditOptions) inventory(cmd *cobra.Command) (*admin.Inventory, error) {
	if len(o.files) == 0 {
		op, err := o.connect(cmd)
		if err != nil {
			return nil, err
		}
		return op.Inventory(cmd.Context(), op.namespace)
	}
	var inventory admin.Inventory
	for _, name := range o.files {
		add := o.addFile
		if info, err := os.Stat(name); name != "-" && err == nil && info.IsDir() {
			add = o.addDirectory
		}
		if err := add(cmd, &inventory, name); err != nil {
			return nil, err
		}
	}
	return &inventory, nil
}

// addDirectory reads the files that kubectl would. One with no object does no harm among others.
func (o *auditOptions) addDirectory(cmd *cobra.Command, inventory *admin.Inventory, directory string) error {
	read, skipped := 0, 0
	err := fs.WalkDir(os.DirFS(directory), ".", func(name string, entry fs.DirEntry, err error) error {
		switch {
		case err != nil:
			return fmt.Errorf("%s: %w", directory, err)
		case entry.IsDir() && name != "." && !o.recursive:
			skipped++
			return fs.SkipDir
		case entry.IsDir() || !slices.Contains([]string{".json", ".yaml", ".yml"}, strings.ToLower(filepath.Ext(name))):
			return nil
		}
		if err = o.addFile(cmd, inventory, filepath.Join(directory, name)); errors.Is(err, manifest.ErrNoObject) {
			return nil
		}
		read++
		return err
	})
	if skipped > 0 {
		warn(cmd, fmt.Sprintf("the directories inside %s were not examined; -R reads them too", directory))
	}
	if err == nil && read == 0 {
		return fmt.Errorf("directory %s has no .yaml, .yml or .json file with a Kubernetes object", directory)
	}
	return err
}

func (o *auditOptions) addFile(cmd *cobra.Command, inventory *admin.Inventory, name string) error {
	input, err := openInput(cmd, name)
	if err != nil {
		return err
	}
	defer input.Close()
	if name == "-" {
		name = "standard input"
	}
	file, err := manifest.Read(input)
	if err != nil {
		return fmt.Errorf("%s: %w", name, err)
	}
	for _, object := range file.Objects() {
		var undecodable error
		err := inventory.Add(object.TypeMeta, cmp.Or(o.overrides.Context.Namespace, metav1.NamespaceDefault), func(into any) error {
			undecodable = object.Decode(into)
			return undecodable
		})
		switch {
		case undecodable != nil:
			return fmt.Errorf("%s: %w", name, undecodable)
		case err != nil:
			return fmt.Errorf("%s: %s: %w", name, object, err)
		}
	}
	return nil
}

func writeAudit(w io.Writer, audit admin.Audit) error {
	if writeFindings(w, audit.Findings); len(audit.Findings) > 0 {
		fmt.Fprintln(w)
	}
	counts := map[admin.Severity]int{}
	for _, finding := range audit.Findings {
		counts[finding.Severity]++
	}
	_, err := fmt.Fprintf(w, "%s and %s in %s and %s.\n", counted(counts[admin.Problem], "problem"), counted(counts[admin.Warning], "warning"),
		counted(audit.Workloads, "workload"), counted(audit.Claims, "claim"))
	return err
}
