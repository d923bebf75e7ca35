//go:build e2e

package cluster

import (
	"archive/tar"
	"bytes"
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"

	"github.com/google/go-containerregistry/pkg/name"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/empty"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/static"
	"github.com/google/go-containerregistry/pkg/v1/tarball"
	"github.com/google/go-containerregistry/pkg/v1/types"
)

// BaseImage has busybox, and sleeps. A pod that mounts the machine's /usr in it can run any installed program.
const BaseImage = "csi-fence-e2e:dev"

// WriteBaseImage writes BaseImage as a tarball, with these static programs at its root.
func WriteBaseImage(file string, programs ...string) error {
	layer, err := baseLayer(programs)
	if err != nil {
		return err
	}
	image, err := mutate.ConfigFile(empty.Image, &v1.ConfigFile{
		OS: "linux", Architecture: runtime.GOARCH, RootFS: v1.RootFS{Type: "layers"},
		Config: v1.Config{Entrypoint: []string{"/busybox/sleep", "inf"}, Env: []string{"PATH=/usr/sbin:/usr/bin:/busybox"}},
	})
	if err != nil {
		return err
	}
	if image, err = mutate.AppendLayers(image, static.NewLayer(layer, types.DockerUncompressedLayer)); err != nil {
		return err
	}
	return tarball.WriteToFile(file, name.MustParseReference(BaseImage), image)
}

func baseLayer(programs []string) ([]byte, error) {
	busybox, err := exec.LookPath("busybox")
	if err != nil {
		return nil, err
	}
	applets, err := exec.Command(busybox, "--list").Output()
	if err != nil {
		return nil, err
	}
	var layer bytes.Buffer
	archive := tar.NewWriter(&layer)
	add := func(header tar.Header, content []byte) {
		header.Size = int64(len(content))
		headerErr := archive.WriteHeader(&header)
		_, writeErr := archive.Write(content)
		err = errors.Join(err, headerErr, writeErr)
	}
	addProgram := func(path, source string) {
		content, readErr := os.ReadFile(source)
		err = errors.Join(err, readErr)
		add(tar.Header{Name: path, Mode: 0o755}, content)
	}

	add(tar.Header{Name: "tmp/", Mode: 0o1777}, nil)
	add(tar.Header{Name: "etc/passwd", Mode: 0o644}, []byte("root:x:0:0::/:/busybox/sh\ndb:x:999:999::/tmp:/busybox/sh\n"))
	for _, dir := range []string{"bin", "sbin", "lib", "lib64"} {
		add(tar.Header{Name: dir, Typeflag: tar.TypeSymlink, Linkname: "usr/" + dir}, nil)
	}
	addProgram("busybox/busybox", busybox)
	for _, applet := range strings.Fields(string(applets)) {
		if applet != "busybox" {
			add(tar.Header{Name: "busybox/" + applet, Typeflag: tar.TypeSymlink, Linkname: "busybox"}, nil)
		}
	}
	for _, program := range programs {
		addProgram(filepath.Base(program), program)
	}
	err = errors.Join(err, archive.Close())
	return layer.Bytes(), err
}
