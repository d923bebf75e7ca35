package host

import (
	"encoding/json"
	"errors"
	"io/fs"
	"iter"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/moby/sys/mountinfo"
)

const volumeDataFile = "vol_data.json"

// volumeData is what kubelet writes before a mount. It shows an attempt, not a mount.
type volumeData struct {
	Driver    string `json:"driverName"`
	VolumeID  string `json:"volumeHandle"`
	Lifecycle string `json:"volumeLifecycleMode"`
}

func (d volumeData) inline() bool { return d.Lifecycle == "Ephemeral" }

func readVolumeData(dir string) (data volumeData, err error) {
	raw, err := os.ReadFile(filepath.Join(dir, volumeDataFile))
	if err == nil {
		err = json.Unmarshal(raw, &data)
	}
	return data, err
}

// Inline reports whether a target belongs to a volume that lives and dies with its pod.
// The request's volume context says so too, but whoever writes a PV can forge that.
func (m *Machine) Inline(target string) bool {
	data, err := readVolumeData(filepath.Dir(target))
	return err == nil && data.inline()
}

// RemoveStaging removes an unmounted staging directory, as kubelet would. That ends the copies of its mount in other namespaces,
// which would keep the filesystem open. And a publish that bypasses the proxy then fails, where it would have got the node's own disk.
func (m *Machine) RemoveStaging(path string) error {
	if err := os.Remove(path); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return nil
}

// MakeStaging makes that directory again, as kubelet does before a stage.
func (m *Machine) MakeStaging(path string) error { return os.MkdirAll(path, 0o750) }

// Found is a mount that kubelet made.
type Found struct {
	VolumeID string
	Path     string
	Parsed   Path
	// Present is false for a staging path that shows no mount, while something is published from it.
	Present  bool
	ReadOnly bool
}

// Scan returns a driver's mounts in kubelet's directory, less the paths that are known already.
// What it could not read is in the error, and the rest is returned with it.
func (m *Machine) Scan(driver string, known func(path string) bool) ([]Found, error) {
	var found, bare []Found
	var problems []error
	for path, dataDir := range m.candidates() {
		parsed, err := parseEither(path)
		if err != nil || known(path) {
			continue
		}
		data, dataErr := readVolumeData(dataDir)
		if errors.Is(dataErr, fs.ErrNotExist) || dataErr == nil && (data.Driver != driver || data.inline()) {
			continue
		}
		present, err := m.Mounted(path)
		mount := Found{VolumeID: data.VolumeID, Path: path, Parsed: parsed, Present: present}
		switch {
		case err != nil:
			problems = append(problems, err)
		case present && dataErr != nil:
			problems = append(problems, &fs.PathError{Op: "read " + volumeDataFile + " of", Path: path, Err: dataErr})
		case present:
			mount.ReadOnly = parsed.Pod != "" && m.readOnly(path)
			found = append(found, mount)
		case parsed.Pod == "":
			bare = append(bare, mount)
		}
	}
	for _, staging := range bare {
		if slices.ContainsFunc(found, func(f Found) bool { return f.VolumeID == staging.VolumeID }) {
			found = append(found, staging)
		}
	}
	return found, errors.Join(problems...)
}

// candidates yields each path that kubelet may have mounted, with the directory of its volumeDataFile.
func (m *Machine) candidates() iter.Seq2[string, string] {
	root := os.DirFS(m.config.KubeletDir)
	in := func(pattern string) []string {
		matches, _ := fs.Glob(root, pattern) // The patterns are constants, and Glob has no other errors.
		for i, match := range matches {
			matches[i] = filepath.Join(m.config.KubeletDir, match)
		}
		return matches
	}
	const plugins = "plugins/kubernetes.io/csi"
	blockData := func(pv string) string {
		return filepath.Join(m.config.KubeletDir, plugins, "volumeDevices", filepath.Base(pv), "data")
	}
	return func(yield func(path, dataDir string) bool) {
		layouts := []struct {
			pattern string
			paths   func(match string) (path, dataDir string)
		}{
			{"pods/*/volumes/kubernetes.io~csi/*", func(dir string) (string, string) { return dir + "/mount", dir }},
			{plugins + "/*/*", func(dir string) (string, string) { return dir + "/globalmount", dir }},
			{plugins + "/volumeDevices/publish/*/*", func(path string) (string, string) { return path, blockData(filepath.Dir(path)) }},
			{plugins + "/volumeDevices/staging/*", func(path string) (string, string) { return path, blockData(path) }},
		}
		for _, layout := range layouts {
			for _, match := range in(layout.pattern) {
				if !yield(layout.paths(match)) {
					return
				}
			}
		}
	}
}

func (m *Machine) readOnly(path string) bool {
	mounts, err := m.mountsAt(path)
	return err == nil && len(mounts) > 0 && slices.Contains(strings.Split(mounts[len(mounts)-1].Options, ","), "ro")
}

// Forgotten reports whether kubelet has removed what it keeps beside a path, and so will not ask to undo it.
func (m *Machine) Forgotten(path string) bool {
	_, err := os.Lstat(filepath.Dir(path))
	return errors.Is(err, fs.ErrNotExist)
}

// Pinned reports whether kubelet has mounts of its own that keep a target's volume open: subPaths, or its map of a raw device.
// It removes them before it unpublishes, and nobody else can.
func (m *Machine) Pinned(target string) (bool, error) {
	p, err := ParseTarget(target)
	if err != nil {
		return false, err
	}
	if p.Block {
		mounts, err := m.mountsAt(filepath.Join(p.Root, "plugins/kubernetes.io/csi/volumeDevices", p.PV, "dev", string(p.Pod)))
		return len(mounts) > 0, err
	}
	mounts, err := m.mountsAt(filepath.Join(p.Root, p.subPathsDir()))
	return slices.ContainsFunc(mounts, func(mount *mountinfo.Info) bool { return p.hasSubPathAt(mount.Mountpoint) }), err
}
