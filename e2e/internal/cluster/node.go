//go:build e2e

package cluster

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"
	core "k8s.io/api/core/v1"
	meta "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/csi-fence/csi-fence/e2e/internal/loop"
	"github.com/csi-fence/csi-fence/e2e/internal/sandbox"
	"github.com/csi-fence/csi-fence/e2e/internal/watchdog"
)

// Watchdog returns the path, on every node, of one of its watchdog devices.
func Watchdog(number int) string { return fmt.Sprint(watchdogDir, "/watchdog", number) }

// Node is one machine. Its /var/lib outlasts a loss of power.
type Node struct {
	Name    string
	cluster *Cluster
	index   int
	resets  atomic.Int32

	mu        sync.Mutex
	init      *daemon // nil while the power is off
	watchdogs *watchdog.Board
	// elsewhere is what `ip link set` is told of a node that is cut off.
	elsewhere string
	booted    time.Time
}

func (n *Node) path(elem ...string) string { return n.cluster.path(n.Name, filepath.Join(elem...)) }

func (n *Node) logs() string { return filepath.Join(n.cluster.logs, n.Name) }

// id names the node's link and cgroup.
func (n *Node) id() string { return n.cluster.name() + n.Name }

func (n *Node) address() string { return n.cluster.address(0, 128+n.index) }

// VarLib returns where the test sees a path under the node's /var/lib, without the mounts that the node has made there.
func (n *Node) VarLib(elem ...string) string { return n.path("lib", filepath.Join(elem...)) }

func (n *Node) podLogs() string { return filepath.Join(n.logs(), "log", "pods") }

func (n *Node) install(images []string) error {
	if err := ip("route add %s/24 via %s", n.cluster.address(n.index, 0), n.address()); err != nil {
		return err
	}
	if n.cluster.HasGuests() {
		n.cluster.SAN.Connect(n.Name) // for good: a guest loses its queues by itself
		return n.installGuest(images)
	}
	for _, dir := range []string{n.VarLib(), n.path("watchdog"), n.path("cni"), filepath.Join(n.logs(), "log")} {
		if err := os.MkdirAll(dir, 0o755); err != nil {
			return err
		}
	}
	if err := n.writeConfig(); err != nil {
		return err
	}
	if err := n.boot(); err != nil {
		return err
	}
	for _, image := range images {
		if err := n.ctr("images", "import", image); err != nil {
			return err
		}
	}
	return nil
}

// TagImage gives an image a second name.
func (n *Node) TagImage(t testing.TB, image, name string) {
	t.Helper()
	// containerd spells names in full.
	listed, err := exec.Command("ctr", n.ctrArgs("images", "list", "--quiet")...).Output()
	Must(t, err)
	for full := range strings.FieldsSeq(string(listed)) {
		if implied, ok := strings.CutSuffix(full, "/"+image); ok {
			Must(t, n.ctr("images", "tag", full, implied+"/"+name))
			return
		}
	}
	t.Fatalf("%s has no image %s among %s", n.Name, image, listed)
}

func (n *Node) ctr(args ...string) error {
	if err := poll(func() error { _, err := os.Stat(n.containerdSocket()); return err }); err != nil {
		return err
	}
	return sandbox.Command("ctr", n.ctrArgs(args...)...)
}

func (n *Node) ctrArgs(args ...string) []string {
	return append([]string{"--address", n.containerdSocket(), "--namespace", "k8s.io"}, args...)
}

func (n *Node) containerdSocket() string {
	return fmt.Sprintf("/proc/%d/root/run/containerd/containerd.sock", n.init.cmd.Process.Pid)
}

// Boot powers the node on. It does not wait for kubelet.
func (n *Node) Boot(t testing.TB) {
	t.Helper()
	Must(t, n.boot())
}

func (n *Node) boot() error {
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.init != nil {
		return fmt.Errorf("%s is already on", n.Name)
	} else if n.cluster.HasGuests() {
		return n.bootGuest()
	}
	config, err := json.Marshal(nodeConfig{Name: n.Name, Dir: n.path(), Logs: n.logs(), Address: n.address(), Gateway: n.cluster.Address()})
	if err != nil {
		return err
	}
	if n.watchdogs, err = watchdog.Mount(n.path("watchdog"), n.reset); err != nil {
		return err
	}
	defer unix.Unmount(n.path("watchdog"), unix.MNT_DETACH) //nolint:errcheck // the node has its own copy by then
	n.cluster.SAN.Connect(n.Name)

	cmd := exec.Command("/proc/self/exe")
	cmd.Args = []string{"init"}
	cmd.Env = append(os.Environ(), nodeEnv+"="+string(config))
	cmd.SysProcAttr = &syscall.SysProcAttr{
		Cloneflags:   unix.CLONE_NEWPID | unix.CLONE_NEWNET | unix.CLONE_NEWUTS | unix.CLONE_NEWIPC,
		Unshareflags: unix.CLONE_NEWNS,
	}
	wired, err := cmd.StdinPipe()
	if err != nil {
		return err
	}
	defer wired.Close()
	if n.init, err = spawn(cmd, filepath.Join(n.logs(), "init.log")); err != nil {
		return err
	}
	n.booted = time.Now()
	return errors.Join(
		sandbox.Cgroup(n.id()).Add(cmd.Process.Pid),
		ip("link add %s up type veth peer name eth0 address 02:00:00:00:01:%02x netns %d", n.id(), n.index, cmd.Process.Pid),
		n.plug())
}

// PowerOff ends every process and mount of the node at once. What it had not yet written to the SAN is lost.
func (n *Node) PowerOff(t testing.TB) {
	t.Helper()
	Must(t, n.powerOff())
}

func (n *Node) powerOff() error {
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.init == nil {
		return nil
	} else if n.cluster.HasGuests() {
		n.init.kill()
		n.init = nil
		return nil
	}
	n.watchdogs.PowerOff()
	images := n.cluster.ImageSuffix(n.Name)
	resetDisks := loop.Hold(loop.Find(images))
	// The order keeps a dying node from saying goodbye, and its pods from seeing an I/O error.
	err := ip("link set %s nomaster", n.id())
	_ = n.init.cmd.Process.Kill()
	n.cluster.SAN.Disconnect(n.Name)
	_ = ip("link del %s", n.id()) // or it has gone with the node's namespace
	<-n.init.exited
	n.init = nil
	return errors.Join(err, resetDisks(), sandbox.Detach(images), sandbox.Cgroup(n.id()).Remove())
}

// ShutDown is poweroff as systemd does it: SIGTERM for kubelet and the containers at once, and no power once command has ended.
func (n *Node) ShutDown(t testing.TB, command ...string) {
	t.Helper()
	n.orderKubelet(t, endKubelet, false)
	n.Signal(t, syscall.SIGTERM, command...)
	Eventually(t, fmt.Sprintf("%q to end", command), func() error {
		if pids := n.processes(strings.Join(command, "\x00")); len(pids) > 0 {
			return fmt.Errorf("%v run on", pids)
		}
		return nil
	})
	n.PowerOff(t)
}

// reset is what a watchdog does, except that the node stays off until the test boots it.
func (n *Node) reset() {
	n.resets.Add(1)
	n.cluster.t.Logf("%s: the watchdog of %s ran out", time.Now().Format(time.TimeOnly), n.Name)
	if err := n.powerOff(); err != nil {
		n.cluster.t.Error(err)
	}
}

// On reports whether the node has power.
func (n *Node) On() bool {
	n.mu.Lock()
	defer n.mu.Unlock()
	return n.init != nil
}

// Resets counts the times that a watchdog has powered the node off.
func (n *Node) Resets() int { return int(n.resets.Load()) + n.guestResets() }

// Partition drops all of the node's packets. Its pods run on, and still reach their storage.
func (n *Node) Partition(t testing.TB) {
	t.Helper()
	Must(t, n.connect("nomaster"))
}

// Heal ends a partition.
func (n *Node) Heal(t testing.TB) {
	t.Helper()
	Must(t, n.connect(""))
}

// PartitionTogether leaves nodes in touch with each other, and with nothing else. Call it once.
func (c *Cluster) PartitionTogether(t testing.TB, nodes ...*Node) {
	t.Helper()
	Must(t, ip("link add %[1]s-apart type bridge\nlink set %[1]s-apart up", c.name()))
	for _, n := range nodes {
		Must(t, n.connect("master "+c.name()+"-apart"))
	}
}

func (n *Node) connect(elsewhere string) error {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.elsewhere = elsewhere
	if n.init == nil {
		return nil
	}
	return n.plug()
}

func (n *Node) plug() error {
	return ip("link set %s %s", n.id(), cmp.Or(n.elsewhere, "master "+n.cluster.name()))
}

// Mounts returns the node's mount table.
func (n *Node) Mounts() (string, error) {
	if n.cluster.HasGuests() {
		return n.shell("cat /proc/1/mountinfo")
	}
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.init == nil {
		return "", nil
	}
	table, err := os.ReadFile(fmt.Sprintf("/proc/%d/mountinfo", n.init.cmd.Process.Pid))
	return string(table), err
}

// Unmount unmounts a path on the node, as someone at its shell would.
func (n *Node) Unmount(t testing.TB, path string) {
	t.Helper()
	n.mu.Lock()
	defer n.mu.Unlock()
	Must(t, sandbox.Command("nsenter", "--mount", "--pid", "--target", strconv.Itoa(n.init.cmd.Process.Pid), "umount", path))
}

// AwaitReady returns once the node has reported Ready since it last booted, and Kubernetes has lifted its own taints.
func (n *Node) AwaitReady(t testing.TB) {
	t.Helper()
	n.mu.Lock()
	booted := n.booted.Truncate(time.Second)
	n.mu.Unlock()
	n.Await(t, "to be Ready", func(node *core.Node) bool {
		for _, taint := range node.Spec.Taints {
			if taint.Key == core.TaintNodeNotReady || taint.Key == core.TaintNodeUnreachable {
				return false
			}
		}
		ready := readiness(node)
		return ready.Status == core.ConditionTrue && !ready.LastHeartbeatTime.Time.Before(booted)
	})
}

// AwaitUnreachable returns once Kubernetes has noticed that the node is silent.
func (n *Node) AwaitUnreachable(t testing.TB) {
	t.Helper()
	n.Await(t, "to be unreachable", func(node *core.Node) bool { return readiness(node).Status == core.ConditionUnknown })
}

// Await returns once the Node object is as wanted.
func (n *Node) Await(t testing.TB, what string, wanted func(*core.Node) bool) {
	t.Helper()
	Eventually(t, n.Name+" "+what, func() error {
		node, err := n.cluster.CoreV1().Nodes().Get(t.Context(), n.Name, meta.GetOptions{})
		if err == nil && !wanted(node) {
			err = fmt.Errorf("its Ready is %q, and the taints are %v", readiness(node).Status, node.Spec.Taints)
		}
		return err
	})
}

func readiness(node *core.Node) core.NodeCondition {
	for _, condition := range node.Status.Conditions {
		if condition.Type == core.NodeReady {
			return condition
		}
	}
	return core.NodeCondition{}
}

// Attached reports whether the node has a device for this disk of the SAN.
func (n *Node) Attached(disk string) bool {
	return len(loop.Find("/"+disk+n.cluster.ImageSuffix(n.Name))) > 0
}
