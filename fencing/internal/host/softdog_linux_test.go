//go:build e2e && vm

package host

import (
	"errors"
	"os"
	"syscall"
	"testing"
	"time"
)

// armSoftdog feeds a real device for longer than its timeout. It fails anywhere but in the guest of make test-vm.
func armSoftdog(t *testing.T) (Watchdog, time.Duration) {
	timeout, err := time.ParseDuration(os.Getenv("watchdog_timeout"))
	if err != nil || readFile(t, "/sys/class/watchdog/watchdog0/identity") != "Software Watchdog\n" {
		t.Fatal("this test resets the machine: run it with make test-vm")
	}
	m := New(Config{Watchdog: "/dev/watchdog", SealDir: t.TempDir()})
	device, err := m.OpenWatchdog("journal", timeout)
	must(t, err)
	if _, err := m.OpenWatchdog("journal", timeout); !errors.Is(err, syscall.EBUSY) {
		t.Fatalf("a second open gives %v", err)
	}
	for range 16 {
		time.Sleep(timeout / 8)
		must(t, device.Feed())
	}
	return device, timeout
}

func TestAWatchdogThatIsFedAndThenDisarmedResetsNothing(t *testing.T) {
	device, timeout := armSoftdog(t)
	must(t, device.Disarm())
	time.Sleep(2 * timeout)
	if state := readFile(t, "/sys/class/watchdog/watchdog0/state"); state != "inactive\n" {
		t.Errorf("the device is %s", state)
	}
}

// dieArmed never returns. e2e/vm/run reads in the kernel's log how soon the reset came.
func dieArmed(t *testing.T, how syscall.Signal) {
	device, timeout := armSoftdog(t)
	must(t, os.WriteFile("/dev/kmsg", []byte("<2>guest: last feed\n"), 0))
	must(t, syscall.Kill(os.Getpid(), how))
	time.Sleep(2 * timeout)
	t.Error("the process lives on", device.Disarm())
}

func TestLastWordsBeforeACrash(t *testing.T) { dieArmed(t, syscall.SIGKILL) }
func TestLastWordsBeforeAHang(t *testing.T)  { dieArmed(t, syscall.SIGSTOP) }
