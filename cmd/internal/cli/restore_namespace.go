package cli

import (
	"context"
	"fmt"
	"time"

	"github.com/spf13/cobra"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
)

const restoreNamespaceCommand = "restore-namespace"

func newRestoreNamespaceCommand() *cobra.Command {
	var o operatorOptions
	var limit time.Duration
	cmd := &cobra.Command{
		Use:   restoreNamespaceCommand,
		Short: "Bring back the lease namespace after it was deleted, with the records of held volumes",
		Long: `Bring back the lease namespace after it was deleted, with the records of held volumes.

Such a namespace stays Terminating, and nothing can be installed in it. This replaces it with a new one of the same
name, labels and annotations. No held volume is free at any moment. It is safe to repeat.`,
		Example: "  csi-fence restore-namespace",
		Args:    cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			op, err := o.connect(cmd)
			if err != nil {
				return err
			}
			restored, err := op.RestoreNamespace(cmd.Context(), o.store.namespace, limit)
			if err != nil {
				return err
			}
			report := "Namespace %s is not being deleted, so nothing was done.\n"
			if restored {
				report = `Namespace %s is back, with the records of held volumes. The proxies have no rights in it yet:
  - Install the chart again, with the values that it had. Sealed writers then resume by themselves.
  - If you used inject, also apply the wrapped manifests again.
  - Repeat any csi-fence mode or maintenance start that should be in force.
`
			}
			_, err = fmt.Fprintf(cmd.OutOrStdout(), report, o.store.namespace)
			return err
		},
	}
	o.addFlags(cmd)
	addTimeoutFlag(cmd, &limit, "finalizers that others have put on the namespace")
	return cmd
}

// warnIfTerminating names the cause of what every command finds in such a namespace: no proxy, and writes that are refused.
// It is only a hint, so it holds up no command for long, and fails none.
func warnIfTerminating(cmd *cobra.Command, kube kubernetes.Interface, name string) {
	ctx, cancel := context.WithTimeout(cmd.Context(), 2*time.Second)
	defer cancel()
	if namespace, err := kube.CoreV1().Namespaces().Get(ctx, name, metav1.GetOptions{}); err == nil && namespace.DeletionTimestamp != nil {
		warn(cmd, fmt.Sprintf("namespace %s is being deleted, so no proxy can write a record or receive a command. "+
			"To get it back: csi-fence %s --lease-namespace %[1]s. Remove no finalizer: a volume whose record is gone can get two writers.",
			name, restoreNamespaceCommand))
	}
}
