package host

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

// armWatchdog sets an open device to reset the node at most timeout after its last feed.
func armWatchdog(device *os.File, timeout time.Duration) error {
	fd := int(device.Fd())
	info, err := unix.IoctlGetWatchdogInfo(fd)
	if err != nil {
		return fmt.Errorf("%w: %w", errNoWatchdog, err)
	}
	if info.Options&unix.WDIOF_MAGICCLOSE == 0 {
		return errors.New("it has no magic close, so a crash would disarm it")
	}
	if err := unix.IoctlSetPointerInt(fd, unix.WDIOC_SETTIMEOUT, int(timeout/time.Second)); err != nil {
		return fmt.Errorf("set its timeout to %s: %w", timeout, err)
	}
	seconds, err := unix.IoctlGetUint32(fd, unix.WDIOC_GETTIMEOUT)
	if actual := time.Duration(seconds) * time.Second; err == nil && actual > timeout {
		return fmt.Errorf("it rounds the timeout up: set --watchdog-timeout to %s", actual)
	}
	return err
}

// cannotDisarm reports whether the kernel was told never to stop the device. Every proxy restart would reset the node.
func cannotDisarm(path string) bool {
	var stat unix.Stat_t
	if unix.Stat(path, &stat) != nil {
		return false
	}
	class := fmt.Sprintf("/sys/dev/char/%d:%d", unix.Major(stat.Rdev), unix.Minor(stat.Rdev))
	if stat.Rdev == unix.Mkdev(10, 130) { // /dev/watchdog is the first device's old name.
		class = "/sys/class/watchdog/watchdog0"
	}
	setting, err := os.ReadFile(filepath.Join(class, "nowayout"))
	return err == nil && strings.TrimSpace(string(setting)) == "1"
}
