// Package alerts holds the tests of the Prometheus rules.
package alerts

import (
	"os"
	"os/exec"
	"regexp"
	"strings"
	"testing"
)

func TestAlertsFireWhenTheyShouldAndNoSooner(t *testing.T) {
	if output, err := exec.CommandContext(t.Context(), "promtool", "test", "rules", "testdata/cases.yaml").CombinedOutput(); err != nil {
		t.Fatalf("promtool, which `make test` installs: %v\n%s", err, output)
	}
}

func TestEveryAlertHasACaseAndARunbook(t *testing.T) {
	rules, cases, runbook := read(t, "rules.yaml"), read(t, "testdata/cases.yaml"), read(t, "../../docs/alerts.md")
	alerts := regexp.MustCompile(`alert: (\w+)`).FindAllStringSubmatch(rules, -1)
	if len(alerts) == 0 {
		t.Fatal("rules.yaml has no alert")
	}
	for _, match := range alerts {
		switch name := match[1]; {
		case !strings.Contains(cases, "alertname: "+name+"\n"):
			t.Errorf("%s has no case in which it fires", name)
		case !strings.Contains(rules, "runbook: docs/alerts.md#"+strings.ToLower(name)+"\n"):
			t.Errorf("%s does not link to its section", name)
		case !strings.Contains(runbook, "\n### "+name+"\n"):
			t.Errorf("docs/alerts.md has no section for %s", name)
		}
	}
}

// promtool would pass a rule on a metric that nothing exports.
func TestEveryMetricInARuleOrTheDocsIsExported(t *testing.T) {
	code := read(t, "../../fencing/agent/metrics.go") + read(t, "../../fencing/internal/control/metrics.go") +
		read(t, "../../fencing/internal/mirror/metrics.go")
	for _, metric := range regexp.MustCompile(`csi_fence_\w+`).FindAllString(read(t, "rules.yaml")+read(t, "../chart/files/dashboard.json")+read(t, "../../docs/alerts.md"), -1) {
		if !strings.Contains(code, `"`+metric+`"`) {
			t.Errorf("nothing exports %s", metric)
		}
	}
}

func read(t *testing.T, path string) string {
	t.Helper()
	text, err := os.ReadFile(path)
	if err != nil {
		t.Fatal(err)
	}
	return string(text)
}
