package gate

import (
	"encoding/json"
	"fmt"
	"io"
	"io/fs"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/csi-fence/csi-fence/e2e/internal/rig"
	"github.com/csi-fence/csi-fence/e2e/internal/rig/rigtest"
	"github.com/csi-fence/csi-fence/lease"
	"github.com/csi-fence/csi-fence/lease/leasetest"
)

func TestASecondProxyExitsWithTheReasonAndLeavesTheFirstAlone(t *testing.T) {
	c := on(t, rigtest.Etcd)
	n := c.Node("n1")
	rigtest.MustSay(t, n.FailToStart(), "another proxy is running on state directory "+n.StateDir)
	rigtest.MustSay(t, n.FailToStart("--state-dir", t.TempDir()), "another process is serving "+n.Kubelet.Socket)
	n.Pod("db", c.Volume("data")).Start().AwaitToken()
}

func TestTheProxyReplacesAStaleSocketAndNoOtherFile(t *testing.T) {
	c := on(t, rigtest.Etcd)
	n := c.Node("n1")
	n.Proxy.Kill()
	_, err := os.Stat(n.Kubelet.Socket)
	rigtest.Must(t, err)
	n.Start()
	n.Pod("db", c.Volume("data")).Start()

	n.Proxy.Kill()
	rigtest.Must(t, os.Remove(n.Kubelet.Socket), os.WriteFile(n.Kubelet.Socket, []byte("precious"), 0o600))
	rigtest.MustSay(t, n.FailToStart(), "is not a socket")
	rigtest.MustSay(t, readFile(t, n.Kubelet.Socket), "precious")
}

func TestFlagsThatCannotWorkAreNamed(t *testing.T) {
	n := on(t, rigtest.Etcd).Machine("n1")
	for _, test := range []struct{ flag, value, phrase string }{
		{"--endpoint", "tcp://127.0.0.1:1", "not a unix socket"},
		{"--csi-address", n.Kubelet.Socket, "the same socket"},
		{"--mode", "audit", "enforce observe"},
		{"--heartbeat-interval", "0s", "must be positive"},
		{"--watchdog-timeout", "1500ms", "whole number of seconds"},
		{"--state-dir", filepath.Join(n.Kubelet.Cgroups, "cgroup.controllers"), "not a directory"},
	} {
		rigtest.MustSay(t, n.FailToStart(test.flag, test.value), test.phrase)
	}
}

func TestSIGTERMFinishesOpenCallsAndReleasesNothing(t *testing.T) {
	onBothStores(t, func(t *testing.T, c *rigtest.Cluster) {
		n1, n2, pause := c.Node("n1"), c.Node("n2"), c.Pause()
		kept, slow, taken := c.Volume("kept"), c.Volume("slow"), c.Volume("taken")
		held := n1.Pod("writer", kept).Start().AwaitToken()
		n2.Pod("holder", taken).Start()
		waiting := n1.Pod("waiter", taken).Begin(rigtest.Mount)
		n1.AwaitNote(taken, lease.NoteWaiting)
		n1.Driver.Set(slow.Call(rig.Publish), pause.Before)
		latecomer := n1.Pod("latecomer", slow)
		mounting := latecomer.Begin(rigtest.Mount)
		c.Eventually("the driver is at work", pause.Reached)

		rigtest.Must(t, n1.Proxy.Signal(syscall.SIGTERM))
		if err := waiting(); status.Code(err) != codes.Aborted {
			t.Fatalf("the waiting call got %v, want Aborted", err)
		}
		n1.Await("says that it stopped", func(r lease.Node) bool { return r.Stopped })
		pause.Resume()
		rigtest.Must(t, mounting(), n1.Proxy.Wait())
		kept.MustBeUnchanged(held)
		latecomer.AwaitToken()
	})
}

func TestSIGTERMEndsTheProxyWithNoStoreOrNoDriver(t *testing.T) {
	c := on(t, rigtest.Etcd)
	cutOff, driverless := c.Node("cut-off"), c.Machine("driverless")
	cutOff.Pod("db", c.Volume("data")).Start()
	cutOff.Tap.Partition()
	driverless.StartAlone()
	for _, n := range []*rigtest.Node{cutOff, driverless} {
		rigtest.Must(t, n.Proxy.Signal(syscall.SIGTERM))
		c.Eventually("the proxy exits", n.Proxy.Exited)
		rigtest.Must(t, n.Proxy.Wait())
	}
}

// At a power-off the container runtime's shim, which reads the log, gets SIGTERM together with the proxy.
func TestTheProxyOutlivesTheReaderOfItsLog(t *testing.T) {
	c := on(t, rigtest.Etcd)
	n := c.Machine("n1")
	reader, log, err := os.Pipe()
	rigtest.Must(t, err, n.Driver.Start())
	proxy := rig.Command(rigtest.Binary(t), n.ProxyArgs(n.Flags...)...)
	proxy.Stderr = log
	rigtest.Must(t, reader.Close(), proxy.Start(), log.Close())
	defer proxy.Process.Kill() //nolint:errcheck // It has exited, unless the test failed.
	n.Record()
	rigtest.Must(t, proxy.Process.Signal(syscall.SIGTERM), proxy.Wait())
}

func TestSecretsReachOnlyTheDriver(t *testing.T) {
	c := on(t, rigtest.Kube)
	n1, n2, v, failing := c.Node("n1"), c.Node("n2"), c.Volume("data"), c.Add(rigtest.Volume{Claim: "failing", Volume: unstaged})
	n1.Pod("writer", v).Start()
	n2.KnownPod("rival", v).Refused(rigtest.Mount, codes.Aborted)
	c.AwaitEvent("rival", "FenceRefused")

	// Drivers quote their mount command in errors, also to the proxy's own calls.
	for _, method := range []rig.Method{rig.Publish, rig.Unpublish} {
		n1.Driver.Set(failing.Call(method), rig.Fail(status.Error(codes.Internal, "mount -o password="+rig.Secret)))
	}
	victim := n1.Pod("victim", failing)
	victim.Refused(rigtest.Mount, codes.Internal, rig.Secret)
	victim.Delete()
	c.Eventually("the proxy logs its own failed call", func() bool { return strings.Contains(n1.Log(), "cannot undo") })
	n1.AwaitNote(failing, lease.NoteReleasing)

	leases, err := c.Kube.CoordinationV1().Leases(c.Name).List(t.Context(), metav1.ListOptions{})
	rigtest.Must(t, err)
	kept := map[string]string{"the log": n1.Log() + n2.Log(), "the Leases": leases.String(), "the Events": fmt.Sprint(c.Events())}
	n1.Proxy.Kill()
	rigtest.Must(t, filepath.WalkDir(n1.StateDir, func(path string, entry fs.DirEntry, err error) error {
		if err == nil && !entry.IsDir() {
			kept["the journal"] += readFile(t, path)
		}
		return err
	}))
	for place, text := range kept {
		if rigtest.MustSay(t, text, "data"); strings.Contains(text, rig.Secret) {
			t.Errorf("the secret is in %s:\n%s", place, text)
		}
	}
	for line := range strings.Lines(kept["the log"]) {
		if !json.Valid([]byte(line)) {
			t.Errorf("a line of the log is not JSON: %s", line)
		}
	}
}

func TestMetricsCountAndHealthIgnoresTheStore(t *testing.T) {
	c := on(t, rigtest.Etcd)
	n, v := c.Machine("n1"), c.Volume("data")
	address := leasetest.ReserveAddress(t)
	n.Flags = append(n.Flags, "--http-endpoint", address)
	n.StartAlone()
	await := func(path string, code int, lines ...string) {
		t.Helper()
		c.Eventually(fmt.Sprintf("%s answers %d with %q", path, code, lines), func() bool {
			reply, err := http.Get("http://" + address + path)
			rigtest.Must(t, err)
			defer reply.Body.Close()
			body, err := io.ReadAll(reply.Body)
			rigtest.Must(t, err)
			for _, line := range lines {
				if !strings.Contains(string(body), "\n"+line+"\n") {
					return false
				}
			}
			return reply.StatusCode == code
		})
	}
	await("/healthz", http.StatusOK)
	await("/readyz", http.StatusServiceUnavailable)
	rigtest.Must(t, n.Driver.Start())
	await("/readyz", http.StatusOK)

	writer, rival := n.Pod("writer", v), n.Pod("rival", v)
	writer.Do(rigtest.Mount)
	if err := rival.Begin(rigtest.Publish)(); status.Code(err) != codes.Aborted {
		t.Fatalf("got %v, want Aborted", err)
	}
	await("/metrics", http.StatusOK, "csi_fence_grants_total 2", "csi_fence_volumes_held 1", "csi_fence_enforcing 1",
		`csi_fence_refusals_total{reason="held"} 1`, `csi_fence_notes{kind="waiting"} 1`, `csi_fence_driver_seconds_count{call="publish"} 1`)
	rival.Do(rigtest.Unpublish)
	writer.Stop()
	await("/metrics", http.StatusOK, "csi_fence_volumes_held 0", `csi_fence_releases_total{evidence="unmounted"} 1`, `csi_fence_notes{kind="waiting"} 0`)

	n.Tap.Partition()
	n.Restart()
	await("/healthz", http.StatusOK)
	await("/readyz", http.StatusOK)
}

func TestASignalEndsACommandThatIsReadingItsInput(t *testing.T) {
	t.Parallel()
	for _, args := range [][]string{{"inject", "--image", "csi-fence:dev"}, {"uninject"}, {"audit"}} {
		command := rig.Command(rigtest.Binary(t), append(args, "-f", "-")...)
		input, err := command.StdinPipe()
		rigtest.Must(t, err, command.Start())
		// More than a pipe holds, so the command is reading when this returns.
		_, err = input.Write(make([]byte, 1<<20))
		rigtest.Must(t, err, command.Process.Signal(syscall.SIGINT))
		giveUp := time.AfterFunc(time.Minute, func() { _ = command.Process.Kill() })
		if err := command.Wait(); !giveUp.Stop() || !strings.Contains(fmt.Sprint(err), "interrupt") {
			t.Errorf("%s ended with %v", args[0], err)
		}
	}
}
