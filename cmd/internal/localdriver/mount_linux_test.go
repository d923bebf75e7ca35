//go:build e2e

package localdriver

import (
	"errors"
	"os"
	"sync"
	"testing"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"golang.org/x/sys/unix"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

func (n node) publish(t *testing.T, request *csi.NodePublishVolumeRequest) {
	t.Helper()
	_, err := n.NodePublishVolume(t.Context(), request)
	must(t, err)
	t.Cleanup(func() { _ = unix.Unmount(n.target, unix.MNT_DETACH) })
}

func (n node) unpublish(t *testing.T) {
	t.Helper()
	_, err := n.NodeUnpublishVolume(t.Context(), &csi.NodeUnpublishVolumeRequest{VolumeId: "volume", TargetPath: n.target})
	must(t, err)
}

func mountDisk(t *testing.T, dir string) {
	must(t, os.MkdirAll(dir, 0o750))
	must(t, unix.Mount("disk", dir, "tmpfs", 0, ""))
	t.Cleanup(func() { _ = unix.Unmount(dir, unix.MNT_DETACH) })
}

func TestWritesReachTheDirectoryAndRepeatsAreHarmless(t *testing.T) {
	n := start(t)
	n.publish(t, n.request(n.root+"/db"))
	n.publish(t, n.request("db/"))
	must(t, os.WriteFile(n.target+"/row", nil, 0o600))
	must(t, os.Mkdir(n.root+"/other", 0o750))
	n.refuses(t, n.request("other"), codes.AlreadyExists, "already mounted")
	n.unpublish(t)
	if _, err := os.Stat(n.target); err == nil {
		t.Error("the target is still there")
	}
	n.unpublish(t)
	_, err := os.Stat(n.root + "/db/row")
	must(t, err)
}

func TestAReadOnlyTargetLeavesTheDirectoryWritable(t *testing.T) {
	n := start(t)
	request := n.request("db")
	request.Readonly = true
	n.publish(t, request)
	if err := os.WriteFile(n.target+"/row", nil, 0o600); !errors.Is(err, unix.EROFS) {
		t.Errorf("writing gave %v, want EROFS", err)
	}
	must(t, os.WriteFile(n.root+"/db/row", nil, 0o600))
}

func TestRequireMountpointFollowsTheDisk(t *testing.T) {
	n := start(t)
	mountDisk(t, n.root+"/db")
	request := n.request("db", "requireMountpoint=true")
	n.publish(t, request)
	must(t, unix.Unmount(n.root+"/db", 0))
	// A pod that has the disk keeps it.
	n.publish(t, request)
	n.unpublish(t)
	n.refuses(t, request, codes.FailedPrecondition, "not a mount point")
}

func TestADiskInsideTheDirectoryIsNotSilentlyHidden(t *testing.T) {
	n := start(t)
	mountDisk(t, n.root+"/db/wal")
	n.refuses(t, n.request("db"), codes.FailedPrecondition, "mounted inside")
}

func TestASymlinkSwappedInDuringAMountLeadsNowhere(t *testing.T) {
	n := start(t)
	must(t, os.WriteFile(n.root+"/db/inside", nil, 0o600))
	must(t, os.Symlink(n.dir+"/outside", n.root+"/link"))
	var swapper sync.WaitGroup
	stop := make(chan struct{})
	swapper.Go(func() {
		for {
			select {
			case <-stop:
				return
			default:
				_ = unix.Renameat2(unix.AT_FDCWD, n.root+"/db", unix.AT_FDCWD, n.root+"/link", unix.RENAME_EXCHANGE)
			}
		}
	})
	defer swapper.Wait()
	defer close(stop)
	t.Cleanup(func() { _ = unix.Unmount(n.target, unix.MNT_DETACH) })
	for mounted, refused := 0, 0; mounted < 100 || refused < 100; {
		_, err := n.NodePublishVolume(t.Context(), n.request("db"))
		if status.Code(err) == codes.FailedPrecondition {
			refused++
			continue
		}
		must(t, err)
		mounted++
		if _, err := os.Stat(n.target + "/inside"); err != nil {
			t.Fatalf("mounted a directory outside the root: %v", err)
		}
		n.unpublish(t)
	}
}
