//go:build compat

// Package compat checks that what a release offered still works in this tree.
//
// No test holds a list of what was offered. Each asks the release and this tree the same questions,
// and fails if an answer of the release is missing or has changed. This tree may offer more.
// The only exceptions are the wrong results in corrected.
package compat

import (
	"bytes"
	"cmp"
	"fmt"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/csi-fence/csi-fence/e2e/internal/release"
	"github.com/csi-fence/csi-fence/e2e/internal/rig"
	"github.com/csi-fence/csi-fence/e2e/internal/rig/rigtest"
)

// A build is a source tree that `make build` has run in.
type build struct{ name, dir string }

func (b build) binary() string { return filepath.Join(b.dir, "bin", "csi-fence") }

var (
	checkout, _ = filepath.Abs("../..")
	current     = build{name: "this tree", dir: checkout}
	releases    []build

	must = rigtest.Must
)

func TestMain(m *testing.M) {
	if err := buildAll(); err != nil {
		fmt.Fprintln(os.Stderr, "compat:", err)
		os.Exit(1)
	}
	rigtest.Main(m)
}

func buildAll() error {
	for _, commit := range release.All {
		if err := commit.Extract(checkout); err != nil {
			return err
		}
		releases = append(releases, build{name: commit.Short(), dir: commit.Dir(checkout)})
	}
	for _, b := range append(releases, current) {
		if output, err := exec.Command("make", "-C", b.dir, "build", "VERSION=0.0").CombinedOutput(); err != nil {
			return fmt.Errorf("build %s: %w\n%s", b.name, err, output)
		}
	}
	return nil
}

func forEachRelease(t *testing.T, test func(t *testing.T, old build)) {
	t.Parallel()
	for _, old := range releases {
		t.Run(old.name, func(t *testing.T) { test(t, old) })
	}
}

// A surface is what a program can rely on: things by name, each with its shape or value.
type surface map[string]string

// wantKept compares what look finds in the release and in this tree. The landmarks show that look is not blind.
func wantKept(t *testing.T, old build, look func(build) surface, landmarks ...string) {
	t.Helper()
	before, after := look(old), look(current)
	for _, name := range landmarks {
		if _, found := before[name]; !found {
			t.Errorf("the test does not see %q in release %s", name, old.name)
		}
	}
	for _, name := range slices.Sorted(maps.Keys(before)) {
		want := cmp.Or(corrected[name], before[name])
		now, found := after[name]
		if !found {
			now = gone
		}
		if now != want {
			t.Errorf("%s: is %q, want %q", name, now, want)
		}
	}
	t.Logf("compared %d facts", len(before))
}

type result struct {
	stdout, stderr string
	code           int
}

func (b build) run(t *testing.T, stdin string, args ...string) result {
	t.Helper()
	cmd := rig.Command(b.binary(), args...)
	cmd.Stdin = strings.NewReader(stdin)
	return finish(t, cmd)
}

func finish(t *testing.T, cmd *exec.Cmd) result {
	t.Helper()
	var stdout, stderr bytes.Buffer
	cmd.Stdout, cmd.Stderr = &stdout, &stderr
	if err := cmd.Run(); cmd.ProcessState == nil {
		t.Fatal(err)
	}
	return result{stdout: stdout.String(), stderr: stderr.String(), code: cmd.ProcessState.ExitCode()}
}

func (r result) mustSucceed(t *testing.T) string {
	t.Helper()
	if r.code != 0 {
		t.Fatalf("exit code %d: %s", r.code, r.stderr)
	}
	return r.stdout
}

// files returns the build's files that match. There must be some.
func (b build) files(t *testing.T, pattern string) []string {
	t.Helper()
	paths, err := filepath.Glob(filepath.Join(b.dir, pattern))
	if must(t, err); len(paths) == 0 {
		t.Fatalf("%s has no %s", b.name, pattern)
	}
	return paths
}

func readFile(t *testing.T, path string) string {
	t.Helper()
	content, err := os.ReadFile(path)
	must(t, err)
	return string(content)
}
