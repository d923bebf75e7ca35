package host

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func writeFile(t *testing.T, path, content string) {
	t.Helper()
	must(t, os.MkdirAll(filepath.Dir(path), 0o755))
	must(t, os.WriteFile(path, []byte(content), 0o644))
}

// attempt leaves what kubelet writes before it calls the driver.
func attempt(t *testing.T, dataDir, driver, volumeID, lifecycle string) {
	t.Helper()
	writeFile(t, filepath.Join(dataDir, volumeDataFile),
		fmt.Sprintf(`{"attachmentID":"csi-1","driverName":%q,"volumeHandle":%q,"volumeLifecycleMode":%q}`+"\n", driver, volumeID, lifecycle))
}

// link mounts as a driver without root does.
func link(t *testing.T, path string) {
	t.Helper()
	must(t, os.MkdirAll(filepath.Dir(path), 0o755))
	must(t, os.Symlink("/nowhere", path))
}

func nothingKnown(string) bool { return false }

func TestScanFindsTheDriversMountsAndNothingElse(t *testing.T) {
	root := filepath.Join(t.TempDir(), "kube[let]")
	publish := func(pv, driver, lifecycle string) string {
		path := targetPath(root, podA, pv)
		attempt(t, filepath.Dir(path), driver, "id#"+pv, lifecycle)
		link(t, path)
		return path
	}
	target, known := publish("ours", testDriver, "Persistent"), publish("known", testDriver, "Persistent")
	publish("theirs", "other.csi.test", "Persistent")
	publish("inline", testDriver, "Ephemeral")
	attempt(t, filepath.Dir(targetPath(root, podB, "only-tried")), testDriver, "id#only-tried", "Persistent")
	must(t, os.Mkdir(targetPath(root, podB, "only-tried"), 0o755))

	staging := stagingPath(root, "1")
	attempt(t, filepath.Dir(staging), testDriver, "id#ours", "")
	link(t, staging)
	attempt(t, filepath.Dir(stagingPath(root, "2")), testDriver, "id#only-tried", "")

	device, prepared := blockTargetPath(root, podB, "raw"), blockStagingPath(root, "raw")
	attempt(t, root+"/plugins/kubernetes.io/csi/volumeDevices/raw/data", testDriver, "id#raw", "")
	link(t, device)
	must(t, os.MkdirAll(prepared, 0o755))

	got, err := New(Config{KubeletDir: root}).Scan(testDriver, func(path string) bool { return path == known })
	want := []Found{
		{VolumeID: "id#ours", Path: target, Parsed: Path{Root: root, Pod: podA, PV: "ours"}, Present: true},
		{VolumeID: "id#ours", Path: staging, Parsed: Path{Root: root}, Present: true},
		{VolumeID: "id#raw", Path: device, Parsed: Path{Root: root, Pod: podB, PV: "raw", Block: true}, Present: true},
		{VolumeID: "id#raw", Path: prepared, Parsed: Path{Root: root, PV: "raw", Block: true}},
	}
	if err != nil || !slices.Equal(got, want) {
		t.Errorf("got %+v, %v\nwant %+v", got, err, want)
	}
}

func TestScanNamesAMountWhoseDataIsTornAndReturnsTheRest(t *testing.T) {
	root := t.TempDir()
	torn, sound := targetPath(root, podA, "torn"), targetPath(root, podB, "sound")
	writeFile(t, filepath.Join(filepath.Dir(torn), volumeDataFile), `{"driverName":"di`)
	writeFile(t, filepath.Join(filepath.Dir(targetPath(root, podA, "unmounted")), volumeDataFile), "")
	attempt(t, filepath.Dir(sound), testDriver, "id", "Persistent")
	link(t, torn)
	link(t, sound)

	got, err := New(Config{KubeletDir: root}).Scan(testDriver, nothingKnown)
	if len(got) != 1 || got[0].Path != sound {
		t.Errorf("got %+v, want only %s", got, sound)
	}
	if err == nil || !strings.Contains(err.Error(), torn) || strings.Contains(err.Error(), "unmounted") {
		t.Errorf("got error %v, want one about %s alone", err, torn)
	}
}

func TestOnlyKubeletsOwnFileMakesAVolumeInline(t *testing.T) {
	root := t.TempDir()
	attempt(t, filepath.Dir(targetPath(root, podA, "inline")), testDriver, "id", "Ephemeral")
	attempt(t, filepath.Dir(targetPath(root, podA, "claimed")), testDriver, "id", "Persistent")
	for pv, want := range map[string]bool{"inline": true, "claimed": false, "no-file": false} {
		if got := New(Config{}).Inline(targetPath(root, podA, pv)); got != want {
			t.Errorf("%s: inline is %t", pv, got)
		}
	}
}

func TestAKubeletDirectoryOutOfSightIsUnknownAndNotUnmounted(t *testing.T) {
	root, m := t.TempDir(), New(Config{})
	if present, err := m.Mounted(targetPath(root, podA, "pv")); present || err != nil {
		t.Errorf("a target that is gone: %t, %v", present, err)
	}
	if _, err := m.Mounted(targetPath(root+"/elsewhere", podA, "pv")); err == nil {
		t.Error("a root that the proxy cannot see gives no error")
	}
}

func TestAPathIsForgottenOnceItsDirectoryIsGone(t *testing.T) {
	path, m := targetPath(t.TempDir(), podA, "pv"), New(Config{})
	attempt(t, filepath.Dir(path), testDriver, "id", "Persistent")
	if m.Forgotten(path) {
		t.Error("forgotten while kubelet keeps its directory")
	}
	must(t, os.RemoveAll(filepath.Dir(path)))
	if !m.Forgotten(path) {
		t.Error("not forgotten without its directory")
	}
}
