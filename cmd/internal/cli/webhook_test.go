package cli

import (
	"log/slog"
	"os"
	"path/filepath"
	"strings"
	"testing"
)

func TestWebhookRefusesAProxyFlagThatWouldCrashTheSidecar(t *testing.T) {
	const settings = `{version: 1, drivers: {nfs: {serviceAccount: nfs, sidecar: {image: fence, leaseNamespace: ns, proxyArgs: [--log-levl=debug]}}}}`
	o := webhookOptions{configFile: filepath.Join(t.TempDir(), "webhook.yaml"), address: "127.0.0.1:-1"}
	succeed(t, os.WriteFile(o.configFile, []byte(settings), 0o600))
	if err := o.run(t.Context(), nil, "csi-fence-system", slog.New(slog.DiscardHandler)); err == nil || !strings.Contains(err.Error(), "unknown flag: --log-levl") {
		t.Errorf("got %v, want the flag named", err)
	}
}
