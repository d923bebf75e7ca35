package cli

import (
	"context"
	"fmt"
	"log/slog"
	"net"
	"os"

	"github.com/spf13/pflag"
	"k8s.io/client-go/kubernetes"

	"github.com/csi-fence/csi-fence/deploy/webhook"
)

// webhookOptions are the controller's flags for the webhook that wraps drivers' pods.
type webhookOptions struct {
	configFile string
	address    string
}

func (o *webhookOptions) addFlags(flags *pflag.FlagSet) {
	flags.StringVar(&o.configFile, "webhook-config", "", "file with the drivers to wrap, as the chart writes it (default no webhook)")
	flags.StringVar(&o.address, "webhook-endpoint", ":9443", "address of the webhook")
}

// run serves the webhook until ctx ends, and returns at once if there is none.
func (o *webhookOptions) run(ctx context.Context, client kubernetes.Interface, namespace string, log *slog.Logger) error {
	if o.configFile == "" {
		return nil
	}
	text, err := os.ReadFile(o.configFile)
	if err != nil {
		return fmt.Errorf("--webhook-config: %w", err)
	}
	server, err := webhook.New(text, checkProxyArgs, client, namespace, log)
	if err != nil {
		return fmt.Errorf("--webhook-config: %w", err)
	}
	listener, err := net.Listen("tcp", o.address)
	if err != nil {
		return fmt.Errorf("--webhook-endpoint: %w", err)
	}
	return server.Serve(ctx, listener)
}
