// Package rigtest builds a rig for each test, on an etcd and an API server that the package's tests share.
package rigtest

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"runtime/debug"
	"slices"
	"strings"
	"sync"
	"testing"
)

// The tests mostly wait, so by default more run at once than there are cores.
const testsAtOnce = "8"

// Main is the whole of TestMain.
func Main(m *testing.M) {
	if err := flag.Lookup("test.parallel").Value.Set(testsAtOnce); err != nil {
		panic(err)
	}
	defer suite.end()
	m.Run()
}

// lifetime stands in for a test that lasts as long as all of them. Only the methods below may be called.
type lifetime struct {
	testing.TB
	mu       sync.Mutex
	cleanups []func()
}

var suite = new(lifetime)

func (*lifetime) Helper()                           {}
func (*lifetime) Context() context.Context          { return context.Background() }
func (*lifetime) Fatal(args ...any)                 { panic(fmt.Sprint(args...)) }
func (*lifetime) Fatalf(format string, args ...any) { panic(fmt.Sprintf(format, args...)) }
func (l *lifetime) TempDir() string                 { return shortTempDir(l) }

func (l *lifetime) Cleanup(cleanup func()) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.cleanups = append(l.cleanups, cleanup)
}

func (l *lifetime) end() {
	for _, cleanup := range slices.Backward(l.cleanups) {
		cleanup()
	}
}

// shared returns a function that starts something on first use. If that fails, so does each test that needs it.
func shared[T any](start func(testing.TB) T) func(testing.TB) T {
	once := sync.OnceValue(func() T { return start(suite) })
	return func(t testing.TB) T {
		t.Helper()
		defer func() {
			if failure := recover(); failure != nil {
				t.Fatal(failure)
			}
		}()
		return once()
	}
}

// Binary returns csi-fence, built from this tree. It has the race detector if the tests do.
var Binary = shared(func(t testing.TB) string {
	_, file, _, _ := runtime.Caller(0)
	root, _, _ := strings.Cut(file, "/e2e/internal/rig/")
	// go test caches a result until a file that the test has looked at changes.
	for _, dir := range []string{"cmd", "deploy", "fencing", "lease", "proxy"} {
		Must(t, filepath.WalkDir(filepath.Join(root, dir), func(_ string, _ fs.DirEntry, err error) error { return err }))
	}
	binary := filepath.Join(t.TempDir(), "csi-fence")
	info, _ := debug.ReadBuildInfo()
	flavour := "-tags=grpcnotrace" // As it ships.
	if slices.Contains(info.Settings, debug.BuildSetting{Key: "-race", Value: "true"}) {
		flavour = "-race"
	}
	build := exec.Command("go", "build", flavour, "-ldflags=-s -w", "-o", binary, "./cmd/csi-fence")
	build.Dir = root
	if output, err := build.CombinedOutput(); err != nil {
		t.Fatalf("go build: %v\n%s", err, output)
	}
	return binary
})

// shortTempDir leaves room for a socket's path, which testing's own does not.
func shortTempDir(t testing.TB) string {
	dir, err := os.MkdirTemp("", "rig")
	Must(t, err)
	t.Cleanup(func() { Must(t, os.RemoveAll(dir)) })
	return dir
}

// Must ends the test on any error.
func Must(t testing.TB, errs ...error) {
	t.Helper()
	if err := errors.Join(errs...); err != nil {
		t.Fatal(err)
	}
}
