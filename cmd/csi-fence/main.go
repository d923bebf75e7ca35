// Command csi-fence keeps a second writer off a volume. Installed as kubectl-fence, it is a kubectl plugin.
package main

import (
	"os"

	"github.com/csi-fence/csi-fence/cmd/internal/cli"
)

func main() {
	os.Exit(cli.Main())
}
