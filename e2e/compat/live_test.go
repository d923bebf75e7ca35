//go:build compat

package compat

import (
	"strings"
	"syscall"
	"testing"

	"google.golang.org/grpc/codes"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/csi-fence/csi-fence/e2e/internal/rig/rigtest"
	"github.com/csi-fence/csi-fence/lease"
)

// Each build lives through the same story, with its own proxies, controller and commands.
func TestLiveCluster(t *testing.T) {
	forEachRelease(t, func(t *testing.T, old build) {
		wantKept(t, old, func(b build) (found surface) {
			if !t.Run(b.name, func(t *testing.T) { found = newScene(t, b).play() }) {
				t.FailNow()
			}
			return found
		},
			"held, status -n NS -o json: .claims[data].verdict = protected",
			"held, status -n NS -o yaml: .claims[data].notes[waiting].pod.name = waiter",
			"silent, check -o json: .findings[stranded].severity = problem",
			"released, status -n NS -o json: .claims[data].lastRelease.evidence = operator",
			"proxy metric csi_fence_refusals_total reason=held",
			"controller metric csi_fence_stranded_volumes",
			"pods have token.csi-fence.io/data",
			"nodes have csi-fence.io/lost",
			"annotation csi-fence.io/status: .holder.token is a number",
		)
	})
}

func (s *scene) play() surface {
	defer s.end()
	t, core := s.t, s.Kube.CoreV1()
	s.ask("empty", "", "status -n NS -o json", "check -o json", "mode observe", "maintenance start --for 1h", "cleanup")

	n1, n2 := s.addNode("n1"), s.addNode("n2", s.serveMetrics("proxy")...)
	controller := s.startController()
	data := s.Volume("data")
	n2.Pod("done", s.Volume("free")).Start().Stop()
	holder, waiter := n1.Pod("holder", data).Start(), n2.KnownPod("waiter", data)
	token := holder.AwaitToken().Token.String()
	s.ask("no waiter", token,
		"mode observe", "status --nodes -o json", "mode enforce --driver NS.csi.test", "mode enforce", "mode default", "mode off", "mode enforce --driver none",
		"maintenance start --for 1h", "status -n NS -o json", "maintenance stop", "maintenance start")

	waiter.Refused(rigtest.Mount, codes.Aborted)
	n2.AwaitNote(data, lease.NoteWaiting)
	s.AwaitEvent("waiter", "FenceRefused")
	s.ask("held", token,
		"status -n NS -o json", "status -n NS -o yaml", "status NS/data -o wide", "status --node NS-n1 -o json", "status --nodes -o json",
		"status NS/none", "status -o xml", "status -n NS --as nobody",
		"explain NS/waiter -o json", "explain NS/holder -o json", "explain NS/none", "explain",
		"audit -n NS -o json", "audit -n NS --as nobody",
		"check -o json", "check --drained NS-n1 -o json", "check --drained none", "check --wait soon",
		"verify NS/data --fencing-token TOKEN", "verify NS/data --fencing-token 1", "verify NS/data --fencing-token TOKEN0", "verify NS/data",
		"release NS/data --fencing-token TOKEN --reason test --dry-run", "release NS/data --fencing-token 1 --reason test --yes",
		"release NS/data --fencing-token TOKEN --reason test --node-is-off --yes", "release --node none --reason test --yes", "cleanup")

	claim := awaitAnnotation(s, "waiter", func() (*corev1.PersistentVolumeClaim, error) {
		return core.PersistentVolumeClaims(s.Name).Get(t.Context(), "data", metav1.GetOptions{})
	})
	for key, value := range claim.Annotations {
		s.found.addDocument(t, "annotation "+key+": ", strings.ReplaceAll(value, s.Name+"-", ""))
	}
	awaitAnnotation(s, token, func() (*corev1.Pod, error) { return core.Pods(s.Name).Get(t.Context(), "holder", metav1.GetOptions{}) })
	s.addNames()

	n1.Proxy.Kill()
	s.ask("silent", token,
		"check -o json", "status -n NS -o json", "explain NS/waiter -o json", "release NS/data --fencing-token TOKEN --reason test --yes",
		"release NS/data --fencing-token TOKEN --reason test --node-is-off --yes")
	s.ask("released", token, "status -n NS -o json", "verify NS/data --fencing-token TOKEN")
	s.AwaitEvent("data", "FenceReleased")
	s.addNames()
	s.addMetrics()

	must(t, controller.Signal(syscall.SIGTERM), n2.Proxy.Signal(syscall.SIGTERM), controller.Wait(), n2.Proxy.Wait())
	s.ask("stopped", token, "status --nodes -o json", "cleanup")
	return s.found
}
