//go:build e2e

package e2e

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"testing"

	"github.com/csi-fence/csi-fence/e2e/internal/cluster"
	"github.com/csi-fence/csi-fence/e2e/internal/testdriver"
)

// tutorialStep is a block of commands, and the output that the tutorial shows after it, if any.
var tutorialStep = regexp.MustCompile("```sh\n([^`]*)```(?:\n\n```text\n([^`]*)```)?")

func TestTheTutorialWorksAsWritten(t *testing.T) {
	t.Parallel()
	// On one node, the writer that follows the drill's seal has to start where the sealed one was.
	s := newSite(t, 1)
	s.install(t, s.manifest(t, staging))
	s.newClass(t, "standard", staging, testdriver.None)
	s.Nodes[0].TagImage(t, cluster.BaseImage, "busybox:1.37")
	must(t, os.Symlink(filepath.Join(checkout, "deploy"), s.Shared("deploy")))
	tutorial, err := os.ReadFile(filepath.Join(checkout, "docs", "tutorial.md"))
	must(t, err)
	steps := tutorialStep.FindAllStringSubmatch(string(tutorial), -1)
	if len(steps) < 10 {
		t.Fatalf("the tutorial has %d blocks of commands", len(steps))
	}
	variables := fmt.Sprintf("CLASS=standard DRIVER_NAMESPACE=%s DRIVER=%s\n", driverNamespace, staging.Name)
	for _, step := range steps {
		commands, shown := variables+step[1], step[2]
		if shown == "" {
			s.shell(t, "", commands)
			continue
		}
		// A reader takes a moment between two steps, and would ask again.
		eventually(t, step[1], func() error {
			result := s.tryShell(t, "", commands)
			if !matches(result.Stdout, shown) {
				return fmt.Errorf("%s\nThe tutorial shows:\n%s", result, shown)
			}
			t.Logf("$ %s%s", step[1], result.Stdout)
			return nil
		})
	}
}
