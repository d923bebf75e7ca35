// Package host is the agent's view of Linux: kubelet's paths, mounts, cgroups, the seal and the watchdog.
package host

import (
	"fmt"
	"path/filepath"
	"regexp"
	"unicode/utf8"

	"github.com/csi-fence/csi-fence/lease"
)

const maxPathBytes = 4095

// Path is a staging or target path in one of kubelet's layouts, under any root.
type Path struct {
	// Root is kubelet's directory.
	Root string
	// Pod is empty for a staging path. It is the only word on the pod that a tenant cannot forge.
	Pod lease.PodUID
	// PV is empty for a filesystem's staging path. For an inline volume it is the name in the pod's spec.
	PV    string
	Block bool
}

const (
	rootPattern = `^(?P<root>/[^\pC]+)`
	podPattern  = `(?P<pod>[A-Za-z0-9][\w.-]{0,127})`
	pvPattern   = `(?P<pv>[A-Za-z0-9][\w.-]{0,252})`
	csiPattern  = `/plugins/kubernetes\.io/csi`
)

var (
	filesystemTarget  = regexp.MustCompile(rootPattern + `/pods/` + podPattern + `/volumes/kubernetes\.io~csi/` + pvPattern + `/[\w.-]+$`)
	filesystemStaging = regexp.MustCompile(rootPattern + csiPattern + `/[^/\pC]+/[^/\pC]+/globalmount$`)
	blockTarget       = regexp.MustCompile(rootPattern + csiPattern + `/volumeDevices/publish/` + pvPattern + `/` + podPattern + `$`)
	blockStaging      = regexp.MustCompile(rootPattern + csiPattern + `/volumeDevices/staging/` + pvPattern + `$`)
)

// ParseTarget reads the target path of a publish.
func ParseTarget(path string) (Path, error) {
	return parse(path, filesystemTarget, blockTarget, "target", "pods/UID/volumes/kubernetes.io~csi/PV/mount")
}

// ParseStaging reads a staging path.
func ParseStaging(path string) (Path, error) {
	return parse(path, filesystemStaging, blockStaging, "staging", "plugins/kubernetes.io/csi/DRIVER/HASH/globalmount")
}

func parseEither(path string) (Path, error) {
	if staging, err := ParseStaging(path); err == nil {
		return staging, nil
	}
	return ParseTarget(path)
}

func parse(path string, filesystem, block *regexp.Regexp, kind, example string) (Path, error) {
	if len(path) <= maxPathBytes && utf8.ValidString(path) && path == filepath.Clean(path) {
		for _, layout := range []*regexp.Regexp{block, filesystem} {
			match := layout.FindStringSubmatch(path)
			if match == nil {
				continue
			}
			part := func(name string) string {
				if i := layout.SubexpIndex(name); i > 0 {
					return match[i]
				}
				return ""
			}
			return Path{Root: part("root"), Pod: lease.PodUID(part("pod")), PV: part("pv"), Block: layout == block}, nil
		}
	}
	return Path{}, fmt.Errorf("%s path %.200q is not one that kubelet makes, such as KUBELET_DIR/%s", kind, path, example)
}
