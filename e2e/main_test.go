//go:build e2e

// Package e2e tests the shipped image, chart and commands on real kubelets.
package e2e

import (
	"errors"
	"flag"
	"os"
	"path/filepath"
	"runtime"
	"testing"

	"github.com/csi-fence/csi-fence/e2e/internal/cluster"
	"github.com/csi-fence/csi-fence/e2e/internal/sandbox"
)

const image = "csi-fence:dev"

var (
	checkout, _  = filepath.Abs("..")
	binary       = filepath.Join(checkout, "dist", "linux-"+runtime.GOARCH, "csi-fence")
	imageTarball = filepath.Join(checkout, "dist", "csi-fence-image-"+runtime.GOARCH+".tar")
	baseTarball  = filepath.Join(checkout, "bin", "e2e-image.tar")

	must       = cluster.Must
	eventually = cluster.Eventually
)

func TestMain(m *testing.M) {
	flag.DurationVar(&cluster.Patience, "patience", cluster.Patience, "how long to wait for something that should happen")
	os.Exit(cluster.Main(m, build))
}

func build() error {
	testpod := filepath.Join(checkout, "bin", "testpod")
	if err := errors.Join(
		os.Setenv("CGO_ENABLED", "0"),
		sandbox.Command("make", "-C", checkout, "image", "IMAGE="+image, "ARCHES="+runtime.GOARCH),
		buildRelease(),
		sandbox.Command("go", "build", "-ldflags=-s -w", "-o", testpod, "./internal/testpod"),
	); err != nil {
		return err
	}
	return cluster.WriteBaseImage(baseTarball, testpod)
}
