//go:build e2e

// Package sandbox runs a test binary where it cannot harm the machine, or leave anything on it.
//
// The tests run as process 1 of new PID, mount and network namespaces, on a disk that has no name.
// However they end, the kernel takes their processes, mounts, network and disk with them.
// A keeper in a session of its own removes the rest, even if the test's caller was killed.
package sandbox

import (
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"os/signal"
	"runtime"
	"syscall"
	"time"

	"github.com/gofrs/flock"
	"golang.org/x/sys/unix"

	"github.com/csi-fence/csi-fence/e2e/internal/loop"
)

const (
	// Disk is where the sandbox's own filesystem is mounted.
	Disk = "/var/tmp/csi-fence-e2e"
	// ImageSuffix ends the name of every file that a node attaches, so that the keeper knows its loop devices.
	ImageSuffix = ".csi-fence-e2e"

	lockPath = Disk + ".lock"
	roleEnv  = "CSI_FENCE_E2E_ROLE"
)

// Run calls prepare, then starts this program again and calls tests inside the sandbox. It returns the exit code.
func Run(prepare func() error, tests func() int) int {
	var err error
	switch os.Getenv(roleEnv) {
	case "":
		err = launch(prepare)
	case "keeper":
		err = keep()
	default:
		if err = furnish(); err == nil {
			return tests()
		}
	}
	if err == nil {
		return 0
	}
	if _, reported := err.(*exec.ExitError); !reported { //nolint:errorlint // a wrapped one is not a later stage's
		fmt.Fprintln(os.Stderr, "sandbox:", err)
	}
	return 1
}

func again(role string) *exec.Cmd {
	cmd := exec.Command("/proc/self/exe")
	cmd.Args = os.Args
	cmd.Env = append(os.Environ(), roleEnv+"="+role)
	cmd.Stdout, cmd.Stderr = os.Stdout, os.Stderr
	return cmd
}

func launch(prepare func() error) error {
	if os.Geteuid() != 0 {
		return errors.New("these tests run kubelets, and need root")
	}
	if err := prepare(); err != nil {
		return err
	}
	keeper := again("keeper")
	keeper.SysProcAttr = &syscall.SysProcAttr{Setsid: true}
	lifeline, err := keeper.StdinPipe()
	if err != nil {
		return err
	}
	interrupted := make(chan os.Signal, 1)
	signal.Notify(interrupted, unix.SIGINT, unix.SIGTERM, unix.SIGHUP)
	go func() {
		<-interrupted
		lifeline.Close()
	}()
	return keeper.Run()
}

func keep() error {
	runtime.LockOSThread() // Pdeathsig follows the thread
	signal.Notify(make(chan os.Signal, 1), unix.SIGPIPE)
	abandoned := make(chan struct{})
	go func() {
		_, _ = io.Copy(io.Discard, os.Stdin)
		close(abandoned)
	}()

	lock := flock.New(lockPath)
	defer lock.Close()
	if err := await(lock, abandoned); err != nil {
		return err
	}
	if err := errors.Join(sweep(), os.Mkdir(Disk, 0o755)); err != nil {
		return err
	}
	tests := again("tests")
	tests.SysProcAttr = &syscall.SysProcAttr{
		Cloneflags: unix.CLONE_NEWPID | unix.CLONE_NEWNET, Unshareflags: unix.CLONE_NEWNS, Pdeathsig: unix.SIGKILL,
	}
	err := tests.Start()
	if err == nil {
		go func() {
			<-abandoned
			_ = tests.Process.Kill()
		}()
		err = tests.Wait()
	}
	if sweepErr := sweep(); sweepErr != nil {
		return sweepErr
	}
	return err
}

func await(lock *flock.Flock, abandoned <-chan struct{}) error {
	for first := true; ; first = false {
		if locked, err := lock.TryLock(); locked || err != nil {
			return err
		}
		if first {
			fmt.Fprintln(os.Stderr, "Waiting for another run to release", lockPath)
		}
		select {
		case <-abandoned:
			return errors.New("interrupted")
		case <-time.After(time.Second):
		}
	}
}

// sweep removes what namespaces do not cover.
func sweep() error {
	err := errors.Join(Detach(ImageSuffix), Cgroup("").Remove())
	if removeErr := os.Remove(Disk); !errors.Is(removeErr, os.ErrNotExist) {
		err = errors.Join(err, removeErr)
	}
	return err
}

// Detach returns once no loop device is left whose image ends in suffix. Their users must have been killed.
func Detach(suffix string) error {
	return retry(func() error {
		devices := loop.Find(suffix)
		if len(devices) == 0 {
			return nil
		}
		loop.Unpin(devices)
		return fmt.Errorf("loop devices %v are still attached", devices)
	})
}

func retry(try func() error) error {
	for deadline := time.Now().Add(time.Minute); ; time.Sleep(50 * time.Millisecond) {
		if err := try(); err == nil || time.Now().After(deadline) {
			return err
		}
	}
}

// furnish gives the new namespaces their /proc, loopback, cgroup and disk.
func furnish() error {
	if err := unix.Mount("proc", "/proc", "proc", 0, ""); err != nil {
		return fmt.Errorf("mount /proc: %w", err)
	}
	if err := errors.Join(
		Command("ip", "link", "set", "lo", "up"),
		os.WriteFile("/proc/sys/net/ipv4/ip_forward", []byte("1"), 0),
		enterCgroup(),
	); err != nil {
		return err
	}
	// With a filesystem of their own, code that seals the wrong one cannot reach the machine's.
	image, err := os.OpenFile(Disk, os.O_RDWR|unix.O_TMPFILE, 0o600)
	if err != nil {
		return err
	}
	defer image.Close()
	if err := image.Truncate(30 << 30); err != nil {
		return err
	}
	device, err := loop.Attach(image)
	if err != nil {
		return err
	}
	defer device.Close()
	if err := Command("mkfs.ext4", "-q", "-O", "^has_journal", device.Name()); err != nil {
		return err
	}
	return unix.Mount(device.Name(), Disk, "ext4", unix.MS_NOATIME, "nobarrier,noinit_itable")
}

// Command runs a program, and puts its output in the error.
func Command(name string, args ...string) error {
	if output, err := exec.Command(name, args...).CombinedOutput(); err != nil {
		return fmt.Errorf("%s %v: %w: %s", name, args, err, output)
	}
	return nil
}
