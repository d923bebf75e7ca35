//go:build e2e

package e2e

import (
	"bytes"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync"
	"testing"

	core "k8s.io/api/core/v1"
	storage "k8s.io/api/storage/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/resource"
	meta "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/watch"

	"github.com/csi-fence/csi-fence/e2e/internal/testdriver"
)

// matches reports whether each line of want is in a line of text, in order. In want, "..." is any text and a space is any spaces.
func matches(text, want string) bool {
	pattern := strings.NewReplacer(`\.\.\.`, `.*`, " ", " +", "\n", `(?s:.*)`).Replace(regexp.QuoteMeta(strings.TrimSpace(want)))
	return regexp.MustCompile(pattern).MatchString(text)
}

func (s *site) wantDrill(t testing.TB, code int, want string, flags ...string) {
	t.Helper()
	result := s.Try(t, "", binary, append([]string{"drill"}, flags...)...)
	if t.Log(result.Stdout); result.Code != code || !matches(result.Stdout+result.Stderr, want) {
		t.Errorf("got %s\nwant exit %d and\n%s", result, code, want)
	}
}

func TestDrill(t *testing.T) {
	t.Parallel()
	s := newSite(t, 2)
	s.installController(t, s.Nodes[1], "drill.storageClass=honest", "drill.args={--detach,--yes}")
	s.install(t, s.injected(t, cutting, "--proxy-arg="+quickHeartbeat), s.manifest(t, unfenced))
	s.newClass(t, "honest", cutting, testdriver.None)
	s.newClass(t, "lying", cutting, testdriver.Lie)
	s.newClass(t, "unwrapped", unfenced, testdriver.None)
	// Each node runs other work, which no drill may disturb.
	bystanders := map[*volume]string{}
	for _, node := range s.Nodes {
		v := s.newVolume(t, "bystander-"+node.Name, cutting, ext4)
		s.create(t, v.writerPod(v.name, on(node)))
		bystanders[v] = v.awaitWriter(t).UID
	}

	play := &script{t: t}
	alone := play.at("the other drills are over", func() {})
	play.run("it fails on an unwrapped driver", func(t *scenario) {
		dir := t.TempDir()
		s.wantDrill(t, 1, "race-on-one-node failed the volume shows that writer-2 wrote between two writes of writer-1\nmanual no\nThe drill failed",
			"--storage-class=unwrapped", "--report-dir", dir)
		if reports, _ := filepath.Glob(dir + "/csi-fence-drill-unwrapped-2*Z.*"); len(reports) != 2 {
			t.Errorf("the reports are %v", reports)
		}
	})
	play.run("it fails on a detach that lies, and taints no node unasked", func(t *scenario) {
		s.wantDrill(t, 1, "seal skipped it would taint node\ndetach failed ... after the driver had reported it as detached\nmanual yes\ndetach no\nauto no",
			"--storage-class=lying", "--detach")
	})
	play.run("it cleans up after Ctrl-C", func(t *scenario) {
		var output bytes.Buffer
		drill := exec.CommandContext(t.Context(), binary, "drill", "--storage-class=honest", "-n", namespace, "--kubeconfig", s.Kubeconfig)
		drill.Stdout, drill.Stderr = &output, &output
		must(t, drill.Start())
		eventually(t, "the second writer", func() error {
			if !strings.Contains(s.kubectl(t, "get", "pods", "-l", "csi-fence.io/drill"), "writer-2") {
				return os.ErrNotExist
			}
			return nil
		})
		must(t, drill.Process.Signal(os.Interrupt))
		if err := drill.Wait(); drill.ProcessState.ExitCode() != 2 || !strings.Contains(output.String(), "it was interrupted") {
			t.Errorf("%v:\n%s", err, &output)
		}
	})
	play.run("helm test passes on a detach that cuts the node off, though the first detach is undone", func(t *scenario) {
		t.await(alone)
		defer s.undoFirstDetach(t, "writer-5")()
		result := s.Try(t, "", "helm", "test", "csi-fence", "-n", fenceNamespace, "--timeout=10m")
		report := s.kubectl(t, "logs", "-n", fenceNamespace, "csi-fence-drill")
		if t.Log(report); result.Code != 0 || strings.Contains(report, "skipped") || !matches(report, "attached the volume again\nKubernetes: v1.\nKernel: ... on n1, ... on n2\nmanual yes\ndetach yes\nauto yes\nThe drill passed.") {
			t.Errorf("%s", result)
		}
	})
	play.play()

	for v, uid := range bystanders {
		if w := v.awaitWriter(t); w.UID != uid {
			t.Errorf("%s has another writer, %s", v.name, w)
		} else {
			v.wantUndisturbed(t, w)
		}
	}
	s.wantNothingLeftOfDrills(t)
	s.offerVolume(t, "spare", "honest", cutting)
	s.wantDrill(t, 2, "PV spare of class honest is free", "--storage-class=honest")
}

// undoFirstDetach attaches a drill's volume again when it is detached under that writer. Kubernetes does so too, but only once a minute.
func (s *site) undoFirstDetach(t testing.TB, writer string) (stop func()) {
	t.Helper()
	attachments := s.StorageV1().VolumeAttachments()
	changes, err := attachments.Watch(t.Context(), meta.ListOptions{ResourceVersion: "0"})
	must(t, err)
	var watching sync.WaitGroup
	watching.Go(func() {
		for change := range changes.ResultChan() {
			gone, ok := change.Object.(*storage.VolumeAttachment)
			if !ok || change.Type != watch.Deleted {
				continue
			}
			running, err := s.CoreV1().Pods(fenceNamespace).List(t.Context(), meta.ListOptions{FieldSelector: "status.phase=Running"})
			if err == nil && !slices.ContainsFunc(running.Items, func(pod core.Pod) bool { return strings.HasSuffix(pod.Name, writer) }) {
				continue
			}
			if err == nil {
				_, err = attachments.Create(t.Context(), &storage.VolumeAttachment{ObjectMeta: meta.ObjectMeta{Name: gone.Name}, Spec: gone.Spec}, meta.CreateOptions{})
			}
			if err != nil && !apierrors.IsAlreadyExists(err) {
				t.Error(err)
			}
			return
		}
	})
	return func() {
		changes.Stop()
		watching.Wait()
	}
}

// offerVolume makes a PV that no claim names. Clearing the claimRef of a bound one would not do: Kubernetes binds it again.
func (s *site) offerVolume(t testing.TB, name, class string, d driver) {
	t.Helper()
	_, err := s.CoreV1().PersistentVolumes().Create(t.Context(), &core.PersistentVolume{
		ObjectMeta: meta.ObjectMeta{Name: name},
		Spec: core.PersistentVolumeSpec{
			AccessModes:            []core.PersistentVolumeAccessMode{core.ReadWriteOnce},
			Capacity:               core.ResourceList{core.ResourceStorage: resource.MustParse("1Gi")},
			StorageClassName:       class,
			PersistentVolumeSource: core.PersistentVolumeSource{CSI: &core.CSIPersistentVolumeSource{Driver: d.Name, VolumeHandle: name}},
		},
	}, meta.CreateOptions{})
	must(t, err)
}

func (s *site) wantNothingLeftOfDrills(t testing.TB) {
	t.Helper()
	s.kubectl(t, "delete", "pod", "-n", fenceNamespace, "csi-fence-drill", "--ignore-not-found")
	if left := s.kubectl(t, "get", "pods", "-A", "-l", "csi-fence.io/drill", "-o", "name"); left != "" {
		t.Errorf("left behind: %s", left)
	}
	s.kubectl(t, "wait", "--for=delete", "pvc", "-A", "-l", "csi-fence.io/drill")
}
