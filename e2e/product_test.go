//go:build e2e

package e2e

import (
	"encoding/json"
	"fmt"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	core "k8s.io/api/core/v1"
	meta "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/csi-fence/csi-fence/e2e/internal/cluster"
	"github.com/csi-fence/csi-fence/fencing"
	"github.com/csi-fence/csi-fence/fencing/admin"
	"github.com/csi-fence/csi-fence/lease"
)

const (
	// quickHeartbeat lets the controller and the commands tell a silent proxy in seconds.
	quickHeartbeat = "--heartbeat-interval=2s"
	controllerName = "csi-fence-controller"
)

var (
	proxyProcess = []string{"/csi-fence", "proxy"}
	quickPromise = lease.Promise{SelfFenceAfter: 4 * time.Second, WatchdogTimeout: 2 * time.Second}
)

// promising returns the flags of inject for a driver whose volumes may ask for auto failover.
func promising(promise lease.Promise, watchdog int) []string {
	return []string{
		"--watchdog=" + cluster.Watchdog(watchdog), "--proxy-arg=" + quickHeartbeat,
		"--self-fence-after=" + promise.SelfFenceAfter.String(), "--watchdog-timeout=" + promise.WatchdogTimeout.String(),
	}
}

var auto = policy("failover", "auto")

// helm installs or upgrades the chart with these values, each as for --set.
func (s *site) helm(t testing.TB, values ...string) {
	t.Helper()
	repository, tag, _ := strings.Cut(image, ":")
	values = append([]string{"image.repository=" + repository, "image.tag=" + tag, "proxy.args={" + quickHeartbeat + "}"}, values...)
	if s.etcd != nil {
		values = append(values, "store=etcd", "etcd.endpoints={"+s.etcd.URL+"}")
	}
	args := []string{"upgrade", "--install", "csi-fence", filepath.Join(checkout, "deploy", "chart"), "-n", fenceNamespace, "--create-namespace"}
	for _, value := range values {
		args = append(args, "--set", value)
	}
	s.Run(t, "", "helm", args...)
}

// installController installs the chart, with one controller, on a node that the test will spare.
func (s *site) installController(t testing.TB, node *cluster.Node, values ...string) {
	t.Helper()
	s.kubectl(t, "label", "node", node.Name, "controller=here")
	s.helm(t, append(values, "controller.replicas=1", "controller.nodeSelector.controller=here")...)
	s.awaitController(t)
}

func (s *site) awaitController(t testing.TB) {
	t.Helper()
	s.kubectl(t, "rollout", "status", "-n", fenceNamespace, "deployment/"+controllerName, "--timeout", cluster.Patience.String())
}

// wrappedByWebhook returns the chart's values that wrap the driver's pods.
func wrappedByWebhook(d driver) []string {
	return []string{"drivers[0].namespace=" + driverNamespace, "drivers[0].selector.app=" + d.Name, "drivers[0].serviceAccount=" + d.Name}
}

func (s *site) kubectl(t testing.TB, args ...string) string {
	t.Helper()
	return s.Run(t, "", "kubectl", args...)
}

// restartDriver replaces the driver's pods on all nodes at once.
func (s *site) restartDriver(t testing.TB, d driver) {
	t.Helper()
	s.kubectl(t, "rollout", "restart", "-n", driverNamespace, "daemonset/"+d.Name)
	s.awaitDrivers(t)
}

func (s *site) driverPods(t testing.TB, d driver) []core.Pod {
	t.Helper()
	pods, err := s.CoreV1().Pods(driverNamespace).List(t.Context(), meta.ListOptions{LabelSelector: "app=" + d.Name})
	must(t, err)
	return pods.Items
}

// awaitPromise returns once the volume's holder has promised, so that a fault from now on tests the promise.
func (v *volume) awaitPromise(t testing.TB) {
	t.Helper()
	record := v.awaitRecord(t, "to be held", func(r lease.Volume) bool { return r.Hold != nil })
	eventually(t, "the promise of "+record.Hold.Node, func() error {
		node, err := lease.Get[lease.Node](t.Context(), v.site.store, record.HolderKey().Name())
		if err == nil && node.Promise == nil {
			err = fmt.Errorf("it has none: %s", node.NoPromise)
		}
		return err
	})
}

func (s *site) wantNoReset(t testing.TB) {
	t.Helper()
	for _, node := range s.Nodes {
		if node.Resets() > 0 {
			t.Errorf("a watchdog reset %s", node.Name)
		}
	}
}

func taintedLost(node *core.Node) bool {
	return slices.ContainsFunc(node.Spec.Taints, func(taint core.Taint) bool { return taint.Key == fencing.LostTaint })
}

// awaitCleanNode returns once the node has unmounted the volumes and takes pods again.
func awaitCleanNode(t testing.TB, node *cluster.Node, volumes ...*volume) {
	t.Helper()
	node.AwaitReady(t)
	node.Await(t, "to lose its taint", func(n *core.Node) bool { return !taintedLost(n) })
	for _, v := range volumes {
		eventually(t, node.Name+" to unmount "+v.name, func() error {
			mounts, err := node.Mounts()
			if strings.Contains(mounts, "/"+v.name+"/") || node.Attached(v.name) {
				return fmt.Errorf("it has %s", mounts)
			}
			return err
		})
	}
}

const outOfService = core.TaintNodeOutOfService + "=nodeshutdown:NoExecute"

// awaitFinding repeats audit or explain until it has a finding of this kind that says all these things.
func (s *site) awaitFinding(t testing.TB, command []string, code admin.Code, phrases ...string) admin.Finding {
	t.Helper()
	var found admin.Finding
	eventually(t, fmt.Sprintf("%q to find %s, saying %q", command, code, phrases), func() error {
		result := s.Try(t, "", binary, slices.Concat(command, s.storeFlags(), []string{"-o", "json"})...)
		var report struct{ Findings []admin.Finding }
		if json.Unmarshal([]byte(result.Stdout), &report) == nil {
			for _, found = range report.Findings {
				if found.Code == code && containsAll(found.Message, phrases) {
					return nil
				}
			}
		}
		return fmt.Errorf("%s", result)
	})
	return found
}

// follow types a finding's commands into a shell, as its reader would.
func (s *site) follow(t testing.TB, steps ...admin.Step) {
	t.Helper()
	for _, step := range steps {
		if step.Command != "" {
			s.shell(t, step.Manifest, step.Command)
		}
	}
}

func (s *site) shell(t testing.TB, stdin, script string) {
	t.Helper()
	if result := s.tryShell(t, stdin, script); result.Code != 0 {
		t.Fatalf("%s: %s", script, result)
	}
}

func (s *site) tryShell(t testing.TB, stdin, script string) cluster.Result {
	t.Helper()
	return s.Try(t, stdin, "bash", "-euc", `PATH=$0:$PATH; cd "$1"; `+script, filepath.Dir(binary), s.Shared())
}
