//go:build e2e

package cluster

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"
)

// StopKubelet kills kubelet. Containers and mounts stay.
func (n *Node) StopKubelet(t testing.TB) {
	t.Helper()
	n.orderKubelet(t, stopKubelet, false)
}

// StartKubelet undoes StopKubelet.
func (n *Node) StartKubelet(t testing.TB) {
	t.Helper()
	n.orderKubelet(t, startKubelet, true)
}

// RestartKubelet kills kubelet and starts it again.
func (n *Node) RestartKubelet(t testing.TB) {
	t.Helper()
	n.StopKubelet(t)
	n.StartKubelet(t)
}

func (n *Node) orderKubelet(t testing.TB, order os.Signal, wantRunning bool) {
	t.Helper()
	n.whileOn(t, "init to take the order", func() error {
		n.mu.Lock()
		defer n.mu.Unlock()
		if n.init == nil {
			return os.ErrProcessDone
		}
		return n.init.cmd.Process.Signal(order)
	})
	n.whileOn(t, "kubelet to obey", func() error {
		if running := len(n.processes("kubelet\x00--config")) > 0; running != wantRunning {
			return fmt.Errorf("running is %t", running)
		}
		return nil
	})
}

// Signal signals the node's processes whose command line starts with these words. It waits until there is one.
func (n *Node) Signal(t testing.TB, signal syscall.Signal, command ...string) {
	t.Helper()
	n.whileOn(t, fmt.Sprintf("%s to run %q", n.Name, command), func() error {
		pids := n.processes(strings.Join(command, "\x00"))
		if len(pids) == 0 {
			return errors.New("it does not")
		}
		var err error
		for _, pid := range pids {
			err = errors.Join(err, syscall.Kill(pid, signal))
		}
		return err
	})
}

// whileOn tries something until it works or the node has no power. The second fails a test that expects no resets.
func (n *Node) whileOn(t testing.TB, what string, try func() error) {
	t.Helper()
	off := false
	Eventually(t, what, func() error {
		err := try()
		if off = err != nil && !n.On(); off {
			return nil
		}
		return err
	})
	if off && !n.cluster.expectResets {
		t.Fatalf("waited for %s, but %s is off", what, n.Name)
	}
}

// processes looks at the sandbox's /proc, which shows nothing else on the machine.
func (n *Node) processes(prefix string) []int {
	var pids []int
	dirs, _ := filepath.Glob("/proc/[0-9]*")
	for _, dir := range dirs {
		if command, _ := os.ReadFile(dir + "/cmdline"); !strings.HasPrefix(string(command), prefix) {
			continue
		}
		cgroups, _ := os.ReadFile(dir + "/cgroup")
		if text := string(cgroups); strings.Contains(text, "/"+n.id()+"/") || strings.Contains(text, "/"+n.id()+"\n") {
			pid, _ := strconv.Atoi(filepath.Base(dir))
			pids = append(pids, pid)
		}
	}
	return pids
}
