package rig

import (
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/csi-fence/csi-fence/e2e/internal/plugin"
)

// Node is one machine: kubelet, proxy and driver, with all their files in one directory.
type Node struct {
	Name, Dir, StateDir string
	Kubelet             Kubelet
	Driver              *Driver
	// Proxy is the one that was started last.
	Proxy *Process
}

// NewNode lays out a machine in dir, which must be short enough for a socket. Nothing runs on it yet.
func NewNode(dir, name, driver string, storage *Storage) (*Node, error) {
	in := func(name string) string { return filepath.Join(dir, name) }
	n := &Node{
		Name: name, Dir: dir, StateDir: in("state"),
		Kubelet: Kubelet{Dir: in("kubelet"), Cgroups: in("cgroup"), Driver: driver, Socket: in("proxy.sock")},
		Driver:  &Driver{Identity: plugin.Identity{Name: driver, Node: dir}, Socket: in("driver.sock"), Storage: storage},
	}
	return n, errors.Join(
		os.MkdirAll(in("kubelet"), 0o750), os.MkdirAll(in("cgroup/kubepods"), 0o750), os.WriteFile(in("cgroup/cgroup.controllers"), nil, 0o600))
}

// Unfenced returns a kubelet that calls the driver with no proxy between.
func (n *Node) Unfenced() Kubelet {
	k := n.Kubelet
	k.Socket = n.Driver.Socket
	return k
}

// ProxyArgs returns the command line of this node's proxy. Later flags override earlier ones.
func (n *Node) ProxyArgs(flags ...string) []string {
	return slices.Concat([]string{
		"proxy", "--node-name", n.Name, "--endpoint", "unix://" + n.Kubelet.Socket, "--csi-address", "unix://" + n.Driver.Socket,
		"--state-dir", n.StateDir, "--kubelet-dir", n.Kubelet.Dir, "--cgroup-root", n.Kubelet.Cgroups, "--seal-dir", filepath.Join(n.Dir, "seals"),
	}, flags)
}

// LaunchProxy waits for nothing.
func (n *Node) LaunchProxy(binary string, flags ...string) (err error) {
	n.Proxy, err = Spawn(Command(binary, n.ProxyArgs(flags...)...), n.logFile())
	return err
}

// StartProxy returns once the proxy's socket answers.
func (n *Node) StartProxy(binary string, flags ...string) error {
	if err := n.LaunchProxy(binary, flags...); err != nil {
		return err
	}
	for deadline := time.Now().Add(time.Minute); !n.Proxy.Exited() && time.Now().Before(deadline); time.Sleep(10 * time.Millisecond) {
		if conn, err := net.Dial("unix", n.Kubelet.Socket); err == nil {
			return conn.Close()
		}
	}
	return fmt.Errorf("the proxy of %s did not start: %s", n.Name, n.Log())
}

func (n *Node) logFile() string { return filepath.Join(n.Dir, "proxy.log") }

// Log returns what every proxy of this node has printed.
func (n *Node) Log() string {
	log, _ := os.ReadFile(n.logFile()) // There is none before the first start.
	return string(log)
}

// Stop ends the proxy and the driver.
func (n *Node) Stop() {
	if n.Proxy != nil {
		n.Proxy.Kill()
	}
	n.Driver.Stop()
}
