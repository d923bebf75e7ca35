package host

import (
	"errors"
	"path/filepath"
	"testing"
	"time"
)

func TestAFileNamedAsTheWatchdogIsRefusedAndNotWrittenTo(t *testing.T) {
	path := filepath.Join(t.TempDir(), "disk")
	m := New(Config{Watchdog: path})
	if m.HasWatchdog() {
		t.Error("a device that does not exist counts")
	}
	writeFile(t, path, "data")
	if _, err := m.OpenWatchdog(time.Second); !errors.Is(err, errNoWatchdog) || readFile(t, path) != "data" {
		t.Errorf("got %v, and the file holds %q", err, readFile(t, path))
	}
}
