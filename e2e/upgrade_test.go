//go:build e2e

package e2e

import (
	"fmt"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"testing"

	core "k8s.io/api/core/v1"

	"github.com/csi-fence/csi-fence/e2e/internal/cluster"
	"github.com/csi-fence/csi-fence/e2e/internal/release"
	"github.com/csi-fence/csi-fence/e2e/internal/sandbox"
	"github.com/csi-fence/csi-fence/e2e/internal/writelog"
	"github.com/csi-fence/csi-fence/lease"
)

var (
	releaseDir     = release.Latest().Dir(checkout)
	releaseImage   = "csi-fence:" + release.Latest().Short()
	releaseBinary  = filepath.Join(releaseDir, "dist", "linux-"+runtime.GOARCH, "csi-fence")
	releaseTarball = filepath.Join(releaseDir, "dist", filepath.Base(imageTarball))
)

func buildRelease() error {
	if err := release.Latest().Extract(checkout); err != nil {
		return err
	}
	return sandbox.Command("make", "-C", releaseDir, "image", "IMAGE="+releaseImage, "ARCHES="+runtime.GOARCH, "VERSION="+release.Latest().Short())
}

// An upgrade has a writer on each node that must never pause, and one volume that goes back and forth.
type upgrade struct {
	*site
	steady        []*volume
	steadyWriters []writelog.Writer
	moving        *volume
	turns         []writelog.Writer
}

// Only n1's proxy is upgraded, so that old and new meet on every path.
func TestUpgradeFromTheReleaseAndRollBack(t *testing.T) {
	t.Parallel()
	u := installRelease(t)
	n1, n2 := u.Nodes[0], u.Nodes[1]

	step(t, "the new chart takes the release's values, and the new proxy its journal", func(t *testing.T) {
		u.setImage(t, image, "upgrade", "csi-fence", filepath.Join(checkout, "deploy", "chart"), "--reuse-values")
		u.replaceProxy(t, n1, image)
		u.wantCommandsToWork(t)
	})
	step(t, "a volume goes from the new proxy to the old, and back", func(t *testing.T) {
		u.handOver(t, n2, u.stopWriter)
		u.handOver(t, n1, u.stopWriter)
	})
	step(t, "the old command has the new proxy seal", func(t *testing.T) { u.handOver(t, n2, u.releaseWith(releaseBinary)) })
	step(t, "under the old controller again, the new command has the old proxy seal", func(t *testing.T) {
		u.Run(t, "", "helm", "rollback", "csi-fence", "1", "-n", fenceNamespace)
		u.awaitOnlyController(t, releaseImage)
		u.handOver(t, n1, u.releaseWith(binary))
		u.wantCommandsToWork(t)
	})
	step(t, "the old proxy takes the new one's journal", func(t *testing.T) {
		u.replaceProxy(t, n1, releaseImage)
		u.handOver(t, n2, u.stopWriter)
	})
	step(t, "there were never two writers, and no other writer paused", func(t *testing.T) {
		u.moving.judge(t, u.turns...)
		for _, writer := range u.turns {
			u.moving.wantNoGap(t, writer)
		}
		for i, v := range u.steady {
			v.awaitPromise(t)
			v.wantUndisturbed(t, u.steadyWriters[i])
		}
		u.wantNoReset(t)
	})
}

func installRelease(t *testing.T) *upgrade {
	u := &upgrade{site: newSite(t, 2, releaseTarball)}
	values := append(wrappedByWebhook(staging), "controller.replicas=1", "proxy.args={"+quickHeartbeat+"}", "proxy.watchdog="+cluster.Watchdog(0))
	u.setImage(t, releaseImage, "install", "csi-fence", filepath.Join(releaseDir, "deploy", "chart"), "--create-namespace", "--set", strings.Join(values, ","))
	u.install(t, u.manifest(t, staging))
	u.wantSidecars(t, releaseImage)

	u.moving = u.newVolume(t, "moving", staging, ext4)
	u.create(t, u.moving.writerPod("turn-0", on(u.Nodes[0])))
	for _, node := range u.Nodes {
		v := u.newVolume(t, "steady-"+node.Name, staging, ext4, auto)
		u.create(t, v.writerPod(v.name, on(node)))
		u.steady = append(u.steady, v)
	}
	u.turns = append(u.turns, u.moving.awaitWriter(t))
	for _, v := range u.steady {
		u.steadyWriters = append(u.steadyWriters, v.awaitWriter(t))
		v.awaitPromise(t)
	}
	return u
}

func (s *site) setImage(t *testing.T, image string, helm ...string) {
	t.Helper()
	repository, tag, _ := strings.Cut(image, ":")
	s.Run(t, "", "helm", append(helm, "-n", fenceNamespace, "--set-string", "image.repository="+repository+",image.tag="+tag)...)
	s.awaitOnlyController(t, image)
}

// awaitOnlyController returns once no other version could lead, or answer for the webhook.
func (s *site) awaitOnlyController(t *testing.T, image string) {
	t.Helper()
	s.awaitController(t)
	eventually(t, "a controller of "+image+" alone", func() error {
		if images := s.kubectl(t, "get", "pods", "-n", fenceNamespace, "-o", "jsonpath={.items[*].spec.containers[*].image}"); images != image {
			return fmt.Errorf("there are %s", images)
		}
		return nil
	})
}

func (u *upgrade) replaceProxy(t *testing.T, node *cluster.Node, image string) {
	t.Helper()
	u.kubectl(t, "delete", "pods", "-n", driverNamespace, "--field-selector", "spec.nodeName="+node.Name)
	u.awaitPod(t, staging.Name, "to run "+image+" on "+node.Name, func(pod core.Pod) bool {
		return pod.Spec.NodeName == node.Name && pod.Status.Phase == core.PodRunning &&
			slices.ContainsFunc(pod.Spec.Containers, func(c core.Container) bool { return c.Image == image })
	})
	u.awaitDrivers(t)
}

func (u *upgrade) writer() writelog.Writer { return u.turns[len(u.turns)-1] }

// handOver starts the next writer, sees it refused, and then frees the volume.
func (u *upgrade) handOver(t *testing.T, to *cluster.Node, free func(*testing.T)) {
	t.Helper()
	next := fmt.Sprint("turn-", len(u.turns))
	u.create(t, u.moving.writerPod(next, on(to)))
	u.awaitWaiter(t, next, u.writer().Pod)
	u.moving.awaitWriting(t, u.writer())
	free(t)
	u.turns = append(u.turns, u.moving.awaitWriter(t, u.turns...))
	u.moving.awaitHolder(t, u.writer())
}

func (u *upgrade) stopWriter(t *testing.T) {
	u.wantNoRestart(t, u.writer().Pod)
	u.delete(t, u.writer().Pod)
}

func (u *upgrade) releaseWith(binary string) func(*testing.T) {
	return func(t *testing.T) {
		record := u.moving.record(t)
		u.Run(t, "", binary, "release", u.moving.name, "--fencing-token", record.Token.String(), "--reason", "test", "--yes")
		u.moving.wantEvidence(t, lease.EvidenceOperator)
		awaitCleanNode(t, u.Nodes[slices.IndexFunc(u.Nodes, func(n *cluster.Node) bool { return n.Name == record.Hold.Node })], u.moving)
	}
}

// wantCommandsToWork has each version read the other's records, and end what the other began.
func (u *upgrade) wantCommandsToWork(t *testing.T) {
	t.Helper()
	for one, other := range map[string]string{binary: releaseBinary, releaseBinary: binary} {
		u.Run(t, "", one, "check", "--wait=1m")
		u.Run(t, "", one, "verify", u.moving.name, "--fencing-token", u.moving.record(t).Token.String())
		if status := u.Run(t, "", one, "status", "-o", "json"); strings.Count(status, `"verdict": "protected"`) != len(u.steady)+1 {
			t.Errorf("%s does not call every claim protected:\n%s", one, status)
		}
		u.Run(t, "", one, "maintenance", "start", "--for=1h")
		u.Run(t, "", other, "maintenance", "stop")
	}
	for _, v := range u.steady {
		v.awaitPromise(t)
	}
}
