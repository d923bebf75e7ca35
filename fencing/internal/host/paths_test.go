package host

import (
	"path/filepath"
	"strings"
	"testing"

	"github.com/csi-fence/csi-fence/lease"
)

const (
	kubeletDir = "/var/lib/kubelet"
	testDriver = "disk.csi.test"

	podA lease.PodUID = "0b1c6f0e-8d0a-4c57-9a43-6d2f1e7b5a01"
	podB lease.PodUID = "7f3e2a94-51bd-4e08-b6c2-90a4d8c3e702"
)

func targetPath(root string, pod lease.PodUID, pv string) string {
	return root + "/pods/" + string(pod) + "/volumes/kubernetes.io~csi/" + pv + "/mount"
}

func stagingPath(root, hash string) string {
	return root + "/plugins/kubernetes.io/csi/" + testDriver + "/" + hash + "/globalmount"
}

func blockTargetPath(root string, pod lease.PodUID, pv string) string {
	return root + "/plugins/kubernetes.io/csi/volumeDevices/publish/" + pv + "/" + string(pod)
}

func blockStagingPath(root, pv string) string {
	return root + "/plugins/kubernetes.io/csi/volumeDevices/staging/" + pv
}

var kubeletsPaths = map[string]Path{
	targetPath(kubeletDir, podA, "pvc-1"):              {Root: kubeletDir, Pod: podA, PV: "pvc-1"},
	targetPath("/mnt/my disk/k8s", podA, "a.b"):        {Root: "/mnt/my disk/k8s", Pod: podA, PV: "a.b"},
	targetPath(kubeletDir, "9d3a1f0c77e2b4a6", "pv"):   {Root: kubeletDir, Pod: "9d3a1f0c77e2b4a6", PV: "pv"},
	blockTargetPath(kubeletDir, podA, "pvc-1"):         {Root: kubeletDir, Pod: podA, PV: "pvc-1", Block: true},
	blockTargetPath(kubeletDir, podA, "globalmount"):   {Root: kubeletDir, Pod: podA, PV: "globalmount", Block: true},
	stagingPath(kubeletDir, "5f2b"):                    {Root: kubeletDir},
	blockStagingPath(kubeletDir, "pvc-1"):              {Root: kubeletDir, PV: "pvc-1", Block: true},
	blockStagingPath(kubeletDir, "globalmount"):        {Root: kubeletDir, PV: "globalmount", Block: true},
	targetPath(targetPath("/k", podB, "x"), podA, "y"): {Root: targetPath("/k", podB, "x"), Pod: podA, PV: "y"},
}

var otherPaths = []string{
	"", "/", "/mnt/data", kubeletDir,
	targetPath("var/lib/kubelet", podA, "pv"),
	targetPath("", podA, "pv"),
	targetPath(kubeletDir, podA, "pv") + "/",
	targetPath(kubeletDir, podA, "pv") + "/below",
	targetPath(kubeletDir, podA, "pv") + "\n",
	targetPath(kubeletDir+"/..", podA, "pv"),
	targetPath(kubeletDir+"/\x1b[2J", podA, "pv"),
	targetPath(kubeletDir+"/\xff", podA, "pv"),
	targetPath(kubeletDir, "..", "pv"),
	targetPath(kubeletDir, "*", "pv"),
	targetPath(kubeletDir, "", "pv"),
	targetPath(kubeletDir, podA, ".."),
	targetPath("/"+strings.Repeat("k", maxPathBytes), podA, "pv"),
	strings.Replace(targetPath(kubeletDir, podA, "pv"), "~csi", "~nfs", 1),
	blockTargetPath(kubeletDir, "..", "pv"),
	filepath.Dir(stagingPath(kubeletDir, "5f2b")),
}

func TestKubeletsPathsGiveRootPodAndPV(t *testing.T) {
	for path, want := range kubeletsPaths {
		right, wrong := ParseTarget, ParseStaging
		if want.Pod == "" {
			right, wrong = wrong, right
		}
		if got, err := right(path); got != want || err != nil {
			t.Errorf("%s: got %+v, %v, want %+v", path, got, err, want)
		}
		if got, err := wrong(path); err == nil {
			t.Errorf("%s also passes for the other kind of path: %+v", path, got)
		}
	}
}

func TestOtherPathsAreRefusedInAShortPrintableMessage(t *testing.T) {
	for _, path := range otherPaths {
		got, err := parseEither(path)
		if err == nil {
			t.Errorf("%q passes as %+v", path, got)
		} else if message := err.Error(); len(message) > 400 || strings.ContainsAny(message, "\x1b\n") {
			t.Errorf("%.40q is refused with %q", path, message)
		}
	}
}

// The pod's UID becomes a cgroup's name and a marker's, so it must never lead out of their directories.
func FuzzAcceptedPathsAreUnambiguousAndSafeToBuildOn(f *testing.F) {
	for path := range kubeletsPaths {
		f.Add(path)
	}
	for _, path := range otherPaths {
		f.Add(path)
	}
	f.Fuzz(func(t *testing.T, path string) {
		target, targetErr := ParseTarget(path)
		staging, stagingErr := ParseStaging(path)
		parsed := target
		switch {
		case targetErr != nil && stagingErr != nil:
			return
		case targetErr == nil && stagingErr == nil:
			t.Fatalf("it is both %+v and %+v", target, staging)
		case stagingErr == nil:
			parsed = staging
		}
		if (parsed.Pod == "") != (stagingErr == nil) {
			t.Errorf("only a target has a pod, and it always does: %+v", parsed)
		}
		if !filepath.IsAbs(path) || !strings.HasPrefix(path, parsed.Root+"/") || strings.ToValidUTF8(path, "") != path {
			t.Errorf("it is not text, or not under its root: %+v", parsed)
		}
		for _, part := range []string{string(parsed.Pod), parsed.PV} {
			if part != "" && (strings.ContainsAny(part, `/*?[\`) || part[0] == '.' || !strings.Contains(path+"/", "/"+part+"/")) {
				t.Errorf("%q is not one plain component of it", part)
			}
		}
	})
}
