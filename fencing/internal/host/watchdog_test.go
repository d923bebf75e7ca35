package host

import (
	"errors"
	"os"
	"path/filepath"
	"syscall"
	"testing"
	"time"
)

func TestAFileNamedAsTheWatchdogIsRefusedAndNotWrittenTo(t *testing.T) {
	path := filepath.Join(t.TempDir(), "disk")
	m := New(Config{Watchdog: path, SealDir: t.TempDir()})
	if m.HasWatchdog() {
		t.Error("a device that does not exist counts")
	}
	writeFile(t, path, "data")
	if _, err := m.OpenWatchdog("j1", time.Second); !errors.Is(err, errNoWatchdog) || readFile(t, path) != "data" {
		t.Errorf("got %v, and the file holds %q", err, readFile(t, path))
	}
}

func TestADeadProxysWatchdogStaysItsOwn(t *testing.T) {
	dev, sealDir := t.TempDir(), t.TempDir()
	machine := func(name string) *Machine {
		if err := os.WriteFile(filepath.Join(dev, name), nil, 0o600); err != nil {
			t.Fatal(err)
		}
		return New(Config{Watchdog: filepath.Join(dev, name), SealDir: sealDir})
	}
	dead, other := machine("watchdog"), machine("watchdog0")
	if _, _, err := dead.claimWatchdog("dead"); err != nil {
		t.Fatal(err)
	}
	if !dead.WatchdogArmedBy("dead") || other.WatchdogArmedBy("other") {
		t.Error("the claim does not tell whose it is")
	}
	// Its successor gets as far as the device, and failing there does not give the claim up.
	if _, err := dead.OpenWatchdog("dead", time.Second); !errors.Is(err, errNoWatchdog) {
		t.Fatalf("its successor got %v", err)
	}
	if _, err := other.OpenWatchdog("other", time.Second); !errors.Is(err, syscall.EBUSY) {
		t.Fatalf("another driver's proxy got %v", err)
	}
}
