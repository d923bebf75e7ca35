//go:build e2e

// Package cluster runs a real Kubernetes cluster inside the sandbox: etcd, API server, controllers and scheduler,
// and for each node a kubelet and containerd in namespaces of their own.
package cluster

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/sys/unix"
	meta "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"

	"github.com/csi-fence/csi-fence/e2e/internal/san"
	"github.com/csi-fence/csi-fence/e2e/internal/sandbox"
)

// Patience is how long a test waits for something that should happen. Tests of guests raise it before they start.
var Patience = 2 * time.Minute

// Main runs the tests in the sandbox, and returns their exit code. Call it from TestMain.
// prepare runs first, outside the sandbox, where the network can be reached.
func Main(m *testing.M, prepare func() error) int {
	if config := os.Getenv(nodeEnv); config != "" {
		fmt.Fprintln(os.Stderr, "node:", runNode(config))
		return 1
	}
	return sandbox.Run(prepare, m.Run)
}

// Options say what cluster to start.
type Options struct {
	Nodes int
	// Servers is how many API servers and etcd members there are. Zero means one.
	Servers int
	// Guests is the directory that e2e/vm/build-node has filled. With it, the nodes are virtual machines.
	Guests string
	// DefaultHeartbeats leaves kubelet and the node controller at Kubernetes' own pace.
	DefaultHeartbeats bool
	// Images are tarballs that every node imports. One must hold BaseImage.
	Images []string
	// Artifacts is the directory under which logs stay if the test fails.
	Artifacts string
	// ExpectResets lets a watchdog reset a node at any moment. What the test was doing to its processes then counts as done.
	ExpectResets bool
}

// Cluster is a running cluster, with a client that may do anything.
type Cluster struct {
	kubernetes.Interface
	Config     *rest.Config
	Kubeconfig string
	// Nodes are named n1, n2 and so on.
	Nodes   []*Node
	Servers []*Server
	SAN     *san.SAN

	t                 testing.TB
	id                int32
	dir, logs         string
	defaultHeartbeats bool
	expectResets      bool
	// guestSystem is Options.Guests, and targets counts the guests' iSCSI targets.
	guestSystem string
	targets     atomic.Int32
	managers    []*daemon
	balancer    net.Listener
	mu          sync.Mutex
	daemons     []*daemon
}

var started atomic.Int32

// Start returns a cluster whose nodes are Ready. It ends with the test.
func Start(t testing.TB, options Options) *Cluster {
	t.Helper()
	c := &Cluster{t: t, id: started.Add(1), guestSystem: options.Guests, logs: filepath.Join(options.Artifacts, strings.ReplaceAll(t.Name(), "/", "-"))}
	c.dir, c.defaultHeartbeats = filepath.Join(sandbox.Disk, c.name()), options.DefaultHeartbeats
	c.expectResets = options.ExpectResets
	Must(t, os.RemoveAll(c.logs))
	for _, dir := range []string{c.logs, c.Shared(), c.SANPath(), c.path("images")} {
		Must(t, os.MkdirAll(dir, 0o755))
	}
	t.Cleanup(c.stop)

	var err error
	c.SAN, err = san.Mount(c.SANPath(), c.path("images"))
	Must(t, err)
	Must(t, ip("link add %[1]s address 02:00:00:00:00:01 type bridge\naddr add %[2]s/24 dev %[1]s\nlink set %[1]s up", c.name(), c.Address()))
	for i := range options.Nodes {
		c.Nodes = append(c.Nodes, &Node{Name: fmt.Sprint("n", i+1), cluster: c, index: i + 1})
	}
	c.startControlPlane(options.Servers)
	c.background(c.keepPodLogs)
	c.background(c.attach)

	errs := make([]error, len(c.Nodes))
	var booting sync.WaitGroup
	for i, node := range c.Nodes {
		booting.Go(func() { errs[i] = node.install(options.Images) })
	}
	booting.Wait()
	Must(t, errors.Join(errs...))
	for _, node := range c.Nodes {
		node.AwaitReady(t)
	}
	return c
}

// Address is the control plane's IP address. It is also that of the kubernetes Service, so pods need no kube-proxy.
func (c *Cluster) Address() string { return c.address(0, 1) }

// Shared returns a path in the directory that every node sees.
func (c *Cluster) Shared(elem ...string) string { return c.path("shared", filepath.Join(elem...)) }

// SANPath is where every node sees the SAN.
func (c *Cluster) SANPath() string { return c.path("san") }

// ImageSuffix is what follows a disk's name in SANPath, for one node.
func (c *Cluster) ImageSuffix(node string) string {
	return "@" + node + "." + c.name() + sandbox.ImageSuffix
}

func (c *Cluster) name() string { return fmt.Sprint("c", c.id) }

func (c *Cluster) path(elem ...string) string { return filepath.Join(c.dir, filepath.Join(elem...)) }

// address is on the nodes' network for subnet 0, and otherwise on that node's pod network.
func (c *Cluster) address(subnet, host int) string {
	return fmt.Sprintf("10.%d.%d.%d", c.id, subnet, host)
}

func (c *Cluster) background(run func(context.Context)) {
	ctx, cancel := context.WithCancel(context.Background())
	var running sync.WaitGroup
	running.Go(func() { run(ctx) })
	c.t.Cleanup(func() {
		cancel()
		running.Wait()
	})
}

func (c *Cluster) stop() {
	if c.t.Failed() {
		c.dumpObjects()
	}
	for _, node := range c.Nodes {
		if c.HasGuests() && c.t.Failed() {
			node.keepJournal()
		}
		if err := node.powerOff(); err != nil {
			c.t.Error(err)
		}
	}
	for _, d := range c.daemons {
		d.kill()
	}
	if c.balancer != nil {
		c.balancer.Close()
	}
	_ = unix.Unmount(c.SANPath(), unix.MNT_DETACH) // the sandbox's end takes whatever is left
	_ = os.RemoveAll(c.dir)
	if c.t.Failed() || os.Getenv("KEEP_LOGS") != "" {
		c.t.Log("logs are in", c.logs)
	} else if err := os.RemoveAll(c.logs); err != nil {
		c.t.Error(err)
	}
}

// Result is how a program ended.
type Result struct {
	Stdout, Stderr string
	Code           int
}

func (r Result) String() string { return fmt.Sprintf("exit %d\n%s%s", r.Code, r.Stdout, r.Stderr) }

// Try runs a program as the cluster's admin, whatever its exit code.
func (c *Cluster) Try(t testing.TB, stdin, program string, args ...string) Result {
	t.Helper()
	ctx, cancel := context.WithTimeout(context.Background(), 2*Patience)
	defer cancel()
	var stdout, stderr bytes.Buffer
	cmd := exec.CommandContext(ctx, program, args...)
	cmd.Env = append(os.Environ(), "KUBECONFIG="+c.Kubeconfig, "HOME="+c.dir)
	cmd.Stdin, cmd.Stdout, cmd.Stderr = strings.NewReader(stdin), &stdout, &stderr
	if err := cmd.Run(); cmd.ProcessState == nil {
		t.Fatal(err)
	}
	return Result{Stdout: stdout.String(), Stderr: stderr.String(), Code: cmd.ProcessState.ExitCode()}
}

// Run runs a program that must succeed, and returns its output.
func (c *Cluster) Run(t testing.TB, stdin, program string, args ...string) string {
	t.Helper()
	result := c.Try(t, stdin, program, args...)
	if result.Code != 0 {
		t.Fatalf("%s %s: %s", filepath.Base(program), strings.Join(args, " "), result)
	}
	return result.Stdout
}

// Apply applies a manifest with kubectl.
func (c *Cluster) Apply(t testing.TB, manifest string) {
	t.Helper()
	c.Run(t, manifest, "kubectl", "apply", "--validate=false", "-f", "-")
}

// AwaitNamespace returns once pods can be created in the namespace.
func (c *Cluster) AwaitNamespace(t testing.TB, namespace string) {
	t.Helper()
	Eventually(t, "the default service account", func() error {
		_, err := c.CoreV1().ServiceAccounts(namespace).Get(t.Context(), "default", meta.GetOptions{})
		return err
	})
}

// Must ends the test on an error.
func Must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// Eventually polls until check returns nil, and ends the test with its last error if Patience runs out.
func Eventually(t testing.TB, what string, check func() error) {
	t.Helper()
	if err := poll(check); err != nil {
		t.Fatalf("%s: waited %s for %s: %v", time.Now().Format(time.TimeOnly), Patience, what, err)
	}
}

func poll(check func() error) error {
	for deadline := time.Now().Add(Patience); ; time.Sleep(200 * time.Millisecond) {
		if err := check(); err == nil || time.Now().After(deadline) {
			return err
		}
	}
}

// ip runs the commands of ip(8), one a line.
func ip(format string, args ...any) error {
	commands := fmt.Sprintf(format, args...)
	cmd := exec.Command("ip", "-batch", "-")
	cmd.Stdin = strings.NewReader(commands + "\n")
	if output, err := cmd.CombinedOutput(); err != nil {
		return fmt.Errorf("ip %q: %w: %s", commands, err, output)
	}
	return nil
}
