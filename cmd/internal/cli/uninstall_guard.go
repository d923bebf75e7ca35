package cli

import (
	"context"
	"fmt"

	"github.com/spf13/cobra"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"

	"github.com/csi-fence/csi-fence/fencing"
)

// newUninstallGuardCommand is the chart's pre-delete hook, and for nobody else.
func newUninstallGuardCommand() *cobra.Command {
	return &cobra.Command{
		Use:    "uninstall-guard",
		Hidden: true,
		Args:   cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			client, err := new(daemonOptions).kubernetes()
			if err != nil {
				return err
			}
			return refuseWhileWrapped(cmd.Context(), client)
		},
	}
}

func refuseWhileWrapped(ctx context.Context, client kubernetes.Interface) error {
	pods, err := client.CoreV1().Pods(metav1.NamespaceAll).List(ctx, metav1.ListOptions{
		LabelSelector: fencing.WrappedLabel,
		FieldSelector: "status.phase!=Succeeded,status.phase!=Failed",
	})
	if err != nil {
		return fmt.Errorf("cannot tell whether any pod is still wrapped: %w", err)
	}
	if len(pods.Items) == 0 {
		return nil
	}
	first := pods.Items[0]
	return fmt.Errorf("pod %s/%s is still wrapped (%d in all), and its sidecar needs this chart to mount volumes. "+
		"Helm now refuses upgrades, until you `helm rollback` to the last revision in `helm history`. "+
		"Then unwrap: empty the chart's drivers, turn off localDriver, apply `csi-fence uninject` where you used inject, "+
		"and restart the drivers' pods. To list them: kubectl get pods -A -l %s",
		first.Namespace, first.Name, len(pods.Items), fencing.WrappedLabel)
}
