package localdriver

import (
	"context"
	"log/slog"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	registration "k8s.io/kubelet/pkg/apis/pluginregistration/v1"

	"github.com/csi-fence/csi-fence/lease/leasetest"
	"github.com/csi-fence/csi-fence/proxy"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// node is a running driver. Its root has the directory db, and beside the root is the directory outside.
type node struct {
	csi.NodeClient
	dir, root, target string
}

func dial(t *testing.T, socket string) *grpc.ClientConn {
	leasetest.Eventually(t, socket+" exists", func() bool { _, err := os.Stat(socket); return err == nil })
	conn, err := proxy.Dial(socket)
	must(t, err)
	t.Cleanup(func() { conn.Close() })
	return conn
}

func start(t *testing.T) node {
	// Shorter than t.TempDir, which a socket's path might not fit in.
	dir, err := os.MkdirTemp("", "local")
	must(t, err)
	t.Cleanup(func() { must(t, os.RemoveAll(dir)) })
	n := node{dir: dir, root: dir + "/root", target: dir + "/target"}
	must(t, os.MkdirAll(n.root+"/db", 0o750))
	must(t, os.MkdirAll(dir+"/outside/db", 0o750))
	ctx, stop := context.WithCancel(t.Context())
	done := make(chan error)
	go func() {
		done <- Run(ctx, Config{
			Socket: dir + "/csi.sock", Node: "n1", Root: n.root + "/", RegisterAs: "/proxy.sock", RegistryDir: dir, Log: slog.New(slog.DiscardHandler),
		})
	}()
	t.Cleanup(func() { stop(); must(t, <-done) })
	n.NodeClient = csi.NewNodeClient(dial(t, dir+"/csi.sock"))
	return n
}

func (n node) request(path string, attributes ...string) *csi.NodePublishVolumeRequest {
	request := &csi.NodePublishVolumeRequest{
		VolumeId: "volume", TargetPath: n.target, VolumeContext: map[string]string{"path": path, "csi.storage.k8s.io/pod.name": "db"},
		VolumeCapability: &csi.VolumeCapability{AccessType: &csi.VolumeCapability_Mount{Mount: &csi.VolumeCapability_MountVolume{}}},
	}
	for _, attribute := range attributes {
		key, value, _ := strings.Cut(attribute, "=")
		request.VolumeContext[key] = value
	}
	return request
}

func (n node) refuses(t *testing.T, request *csi.NodePublishVolumeRequest, code codes.Code, cause string) {
	t.Helper()
	_, err := n.NodePublishVolume(t.Context(), request, grpc.WaitForReady(true))
	if status.Code(err) != code || !strings.Contains(err.Error(), cause) {
		t.Errorf("%.80q: got %.300v, want %v with %q", request.GetVolumeContext()["path"], err, code, cause)
	}
}

func TestNoPathOrSymlinkLeavesTheRoot(t *testing.T) {
	n := start(t)
	for _, path := range []string{"/", ".", n.root, n.root + "/", "../outside", "db/../../outside", n.dir + "/outside", n.root + "-sibling/db"} {
		n.refuses(t, n.request(path), codes.InvalidArgument, "not a path below")
	}
	for link, to := range map[string]string{"absolute": n.dir + "/outside", "relative": "../outside", "alias": "db"} {
		must(t, os.Symlink(to, filepath.Join(n.root, link)))
		n.refuses(t, n.request(link), codes.FailedPrecondition, "symlink")
		n.refuses(t, n.request(link+"/db"), codes.FailedPrecondition, "symlink")
	}
	if _, err := os.Lstat(n.target); err == nil {
		t.Error("a refused volume left a target behind")
	}
}

func TestABadVolumeNamesTheCause(t *testing.T) {
	n := start(t)
	n.refuses(t, n.request(""), codes.InvalidArgument, "no volumeAttributes.path")
	n.refuses(t, n.request("missing"), codes.NotFound, n.root+"/missing")
	n.refuses(t, n.request("db", "requireMountpoint=True"), codes.FailedPrecondition, "not a mount point")
	n.refuses(t, n.request("db", "requireMountpoint=maybe"), codes.InvalidArgument, "neither true nor false")
	n.refuses(t, n.request("db", "requireMountPoint=true"), codes.InvalidArgument, "knows only")
	n.refuses(t, n.request("db", "csi.storage.k8s.io/ephemeral=true"), codes.InvalidArgument, "inline")
	block, flagged, relative := n.request("db"), n.request("db"), n.request("db")
	block.VolumeCapability.AccessType = &csi.VolumeCapability_Block{Block: &csi.VolumeCapability_BlockVolume{}}
	flagged.VolumeCapability.GetMount().MountFlags = []string{"sync"}
	relative.TargetPath = "target"
	n.refuses(t, block, codes.InvalidArgument, "volumeMode Filesystem")
	n.refuses(t, flagged, codes.InvalidArgument, "mountOptions")
	n.refuses(t, relative, codes.InvalidArgument, "absolute target")
}

func TestUnpublishDeletesNoData(t *testing.T) {
	n := start(t)
	must(t, os.MkdirAll(n.target+"/data", 0o750))
	if _, err := n.NodeUnpublishVolume(t.Context(), &csi.NodeUnpublishVolumeRequest{VolumeId: "volume", TargetPath: n.target}, grpc.WaitForReady(true)); err == nil {
		t.Error("unpublished a target that has files in it")
	}
	_, err := os.Stat(n.target + "/data")
	must(t, err)
}

func TestARefusedRegistrationIsOfferedAgainOnANewSocket(t *testing.T) {
	socket := filepath.Join(start(t).dir, driverName+"-reg.sock")
	kubelet := registration.NewRegistrationClient(dial(t, socket))
	first, err := os.Stat(socket)
	must(t, err)
	_, err = kubelet.NotifyRegistrationStatus(t.Context(), &registration.RegistrationStatus{Error: "no proxy yet"}, grpc.WaitForReady(true))
	must(t, err)
	// kubelet, too, tells sockets apart by their time.
	leasetest.Eventually(t, "there is a new socket", func() bool {
		second, err := os.Stat(socket)
		return err == nil && second.ModTime().After(first.ModTime())
	})
	info, err := kubelet.GetInfo(t.Context(), &registration.InfoRequest{}, grpc.WaitForReady(true))
	must(t, err)
	if info.GetName() != driverName || info.GetEndpoint() != "/proxy.sock" {
		t.Errorf("registered %v, want the proxy's socket", info)
	}
}
