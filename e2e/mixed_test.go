//go:build e2e

package e2e

import (
	"path/filepath"
	"slices"
	"testing"
	"time"

	"github.com/csi-fence/csi-fence/e2e/internal/testdriver"
	"github.com/csi-fence/csi-fence/lease"
)

// Two nodes are cut off together, and stay so while the controller is rolled back to the release and upgraded again.
func TestNodesAreLostWhileVersionsAreMixed(t *testing.T) {
	t.Parallel()
	s := newSite(t, 3, releaseTarball)
	n1, n2, survivor := s.Nodes[0], s.Nodes[1], s.Nodes[2]
	upgradeController := func(t *testing.T) {
		s.setImage(t, image, "upgrade", "csi-fence", filepath.Join(checkout, "deploy", "chart"), "--reuse-values", "--set", "controller.detachAfter="+quickDetach.String())
	}
	s.kubectl(t, "label", "node", survivor.Name, "controller=here")
	s.setImage(t, releaseImage, "install", "csi-fence", filepath.Join(releaseDir, "deploy", "chart"), "--create-namespace",
		"--set", "controller.replicas=1,controller.nodeSelector.controller=here")
	upgradeController(t)

	promise := lease.Promise{SelfFenceAfter: 12 * time.Second, WatchdogTimeout: 7 * time.Second}
	s.install(t,
		s.injected(t, staging, append(promising(promise, 0), witnessPort)...),
		s.injected(t, cutting, "--proxy-arg="+quickHeartbeat),
		s.Run(t, s.manifest(t, minimal), releaseBinary, slices.Concat([]string{"inject", "--image", releaseImage}, promising(promise, 1))...))

	underOldProxies, witnessed := &tenant{volume: s.newVolume(t, "old", minimal, ext4, auto)}, &tenant{volume: s.newVolume(t, "witnessed", staging, ext4, auto)}
	s.deployStateful(t, underOldProxies.writerPod(underOldProxies.name, preferring(n1, survivor)))
	s.deployStateful(t, witnessed.writerPod(witnessed.name, preferring(n2, survivor)))
	// Nothing replaces these two pods. Their volumes show when the release's controller has acted on a taint.
	trusting := []*volume{s.newVolume(t, "manual", staging, ext4), s.newVolume(t, "detach", cutting, ext4, byDetach)}
	for _, v := range trusting {
		s.create(t, v.writerPod(v.name, on(n2)))
	}
	halfDetached := s.startDetachTenant(t, "half-detached", ext4, n1, survivor)
	underOldProxies.awaitNext(t, n1)
	witnessed.awaitNext(t, n2)
	for _, v := range trusting {
		v.awaitWriter(t)
	}
	underOldProxies.awaitPromise(t)
	witnessed.awaitWitnesses(t)
	halfDetached.detachWith(t, testdriver.Hang)
	trusting[1].detachWith(t, testdriver.Hang)

	step(t, "the new controller moves an old proxy's volume, and begins a detach", func(t *testing.T) {
		s.PartitionTogether(t, n1, n2)
		underOldProxies.awaitNext(t, survivor)
		underOldProxies.wantEvidence(t, lease.EvidencePromiseRanOut)
		s.awaitAnswer(t, []string{"status", halfDetached.name}, 0, "not finished detaching")
	})
	step(t, "the old controller believes a wrong out-of-service taint, but not for a witnessed volume", func(t *testing.T) {
		s.Run(t, "", "helm", "rollback", "csi-fence", "1", "-n", fenceNamespace)
		s.awaitOnlyController(t, releaseImage)
		s.kubectl(t, "taint", "node", n2.Name, outOfService)
		for _, v := range trusting {
			v.awaitFree(t)
			v.wantEvidence(t, lease.EvidenceDeclaredDead)
		}
		time.Sleep(promise.RunsOutAfter()) // for a controller that would take the witnessed promise for a plain one
		witnessed.awaitHolder(t, witnessed.writers[0])
	})
	step(t, "the old command takes no volume from a node that may be on", func(t *testing.T) {
		for _, w := range []*tenant{witnessed, halfDetached} {
			token := w.awaitHolder(t, w.writers[0]).Token.String()
			result := s.Try(t, "", releaseBinary, "release", w.name, "--fencing-token", token, "--reason", "test", "--yes")
			if result.Code == 0 || !containsAll(result.Stdout+result.Stderr, []string{"--node-is-off"}) {
				t.Errorf("it did not refuse to release %s: %s", w.name, result)
			}
			w.awaitHolder(t, w.writers[0])
			w.awaitWriting(t, w.writers[0])
		}
	})
	step(t, "the new controller finishes the detach, and leaves the witnessed volume", func(t *testing.T) {
		upgradeController(t)
		halfDetached.detachWith(t, testdriver.None)
		halfDetached.awaitNext(t, survivor)
		halfDetached.wantEvidence(t, lease.EvidenceDetached)
		s.awaitAnswer(t, []string{"status", witnessed.name}, 0, "not moved", "dropped the node's witnesses")
	})
	step(t, "there were never two writers, and the witnessed one did not pause", func(t *testing.T) {
		witnessed.awaitWriting(t, witnessed.writers[0])
		witnessed.wantNoGap(t, witnessed.writers[0])
		for _, w := range []*tenant{underOldProxies, witnessed, halfDetached} {
			w.judge(t, w.writers...)
		}
		s.wantNoReset(t)
	})
}
