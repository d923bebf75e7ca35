package host

import (
	"errors"
	"fmt"
	"os"
	"time"
)

// Watchdog is an armed device. Unless it is fed or disarmed, it resets the node, whatever becomes of this process.
type Watchdog interface {
	Feed() error
	Disarm() error
}

// HasWatchdog reports whether the proxy was given a device that exists.
func (m *Machine) HasWatchdog() bool { return m.config.Watchdog != "" && exists(m.config.Watchdog) }

// OpenWatchdog arms the device, which also feeds it. The error is syscall.EBUSY if another program has it.
func (m *Machine) OpenWatchdog(timeout time.Duration) (Watchdog, error) {
	if cannotDisarm(m.config.Watchdog) {
		return nil, fmt.Errorf("watchdog %s has nowayout set, so it could never be disarmed", m.config.Watchdog)
	}
	file, err := os.OpenFile(m.config.Watchdog, os.O_WRONLY, 0)
	if err != nil {
		return nil, err
	}
	device := watchdogDevice{file}
	if err := armWatchdog(file, timeout); errors.Is(err, errNoWatchdog) {
		// A file or a disk that was named by mistake must not be written to.
		return nil, errors.Join(fmt.Errorf("watchdog %s: %w", m.config.Watchdog, err), file.Close())
	} else if err != nil {
		return nil, errors.Join(fmt.Errorf("watchdog %s: %w", m.config.Watchdog, err), device.Disarm())
	}
	return device, nil
}

var errNoWatchdog = errors.New("it is no watchdog")

type watchdogDevice struct{ file *os.File }

func (d watchdogDevice) Feed() error {
	_, err := d.file.Write([]byte{0})
	return err
}

func (d watchdogDevice) Disarm() error {
	_, err := d.file.WriteString("V")
	return errors.Join(err, d.file.Close())
}
