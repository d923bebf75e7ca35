//go:build e2e

package host

import (
	"errors"
	"os"
	"testing"

	"golang.org/x/sys/unix"
)

func TestASealedPodGetsNoNewContainerEvenIfSystemdThawsIt(t *testing.T) {
	n := newNode(t)
	v := n.publish("pv", "")
	n.write(v.file)
	n.seal(v)
	must(t, os.WriteFile(n.cgroup()+"/cgroup.freeze", []byte("0"), 0))
	if err := os.Mkdir(n.cgroup()+"/restarted", 0o755); !errors.Is(err, unix.EAGAIN) {
		t.Fatalf("making a container's cgroup gives %v", err)
	}
	must(t, n.Unseal(v.Volume))
	must(t, os.Mkdir(n.cgroup()+"/restarted", 0o755))
}
