// Package localdriver is a CSI driver that bind-mounts directories which already exist on the node.
// hostPath and local PVs bypass CSI, so this is how their data is fenced without moving it.
// It never creates, changes or removes anything under its root.
package localdriver

import (
	"context"
	"errors"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"k8s.io/utils/keymutex"
)

// driverName is the driver's name in a PersistentVolume.
const driverName = "local.csi-fence.io"

const (
	pathAttribute       = "path"
	mountpointAttribute = "requireMountpoint"
)

// driver is the CSI Identity and Node service. The mount table is all of its state.
type driver struct {
	csi.UnimplementedIdentityServer
	csi.UnimplementedNodeServer
	Config
	targets keymutex.KeyMutex
}

func (d *driver) GetPluginInfo(context.Context, *csi.GetPluginInfoRequest) (*csi.GetPluginInfoResponse, error) {
	return &csi.GetPluginInfoResponse{Name: driverName, VendorVersion: d.Version}, nil
}

func (*driver) GetPluginCapabilities(context.Context, *csi.GetPluginCapabilitiesRequest) (*csi.GetPluginCapabilitiesResponse, error) {
	return &csi.GetPluginCapabilitiesResponse{}, nil
}

func (*driver) Probe(context.Context, *csi.ProbeRequest) (*csi.ProbeResponse, error) {
	return &csi.ProbeResponse{}, nil
}

func (d *driver) NodeGetInfo(context.Context, *csi.NodeGetInfoRequest) (*csi.NodeGetInfoResponse, error) {
	return &csi.NodeGetInfoResponse{NodeId: d.Node}, nil
}

func (*driver) NodeGetCapabilities(context.Context, *csi.NodeGetCapabilitiesRequest) (*csi.NodeGetCapabilitiesResponse, error) {
	return &csi.NodeGetCapabilitiesResponse{}, nil
}

func (d *driver) NodePublishVolume(_ context.Context, request *csi.NodePublishVolumeRequest) (*csi.NodePublishVolumeResponse, error) {
	b, err := parseBinding(d.Root, request)
	if err != nil {
		return nil, err
	}
	defer d.lock(b.target)()
	if err := b.mount(); err != nil {
		return nil, withCode(err)
	}
	return &csi.NodePublishVolumeResponse{}, nil
}

func (d *driver) NodeUnpublishVolume(_ context.Context, request *csi.NodeUnpublishVolumeRequest) (*csi.NodeUnpublishVolumeResponse, error) {
	target, err := parseTarget(request.GetVolumeId(), request.GetTargetPath())
	if err != nil {
		return nil, err
	}
	defer d.lock(target)()
	if err := unmount(target); err != nil {
		return nil, withCode(err)
	}
	// Never RemoveAll: were anything still mounted here, that would delete the user's data.
	if err := os.Remove(target); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, withCode(err)
	}
	return &csi.NodeUnpublishVolumeResponse{}, nil
}

func (d *driver) lock(target string) (unlock func()) {
	d.targets.LockKey(target)
	return func() { _ = d.targets.UnlockKey(target) }
}

func withCode(err error) error {
	if _, ok := status.FromError(err); ok {
		return err
	}
	return status.Error(codes.Internal, err.Error())
}

// binding is a directory to be shown at a target.
type binding struct {
	root string
	// steps lead from the root to the directory. None is empty, "." or "..".
	steps             []string
	requireMountpoint bool
	target            string
	options           []mountOption
}

type mountOption string

const (
	readOnly mountOption = "ro"
	noDev    mountOption = "nodev"
	noExec   mountOption = "noexec"
	noSUID   mountOption = "nosuid"
)

func (b binding) path() string { return filepath.Join(b.root, filepath.Join(b.steps...)) }

func invalid(format string, args ...any) error {
	return status.Errorf(codes.InvalidArgument, format, args...)
}

func parseTarget(volumeID, target string) (string, error) {
	if volumeID == "" || !filepath.IsAbs(target) {
		return "", invalid("a volume ID and an absolute target path are required")
	}
	return filepath.Clean(target), nil
}

func parseBinding(root string, request *csi.NodePublishVolumeRequest) (b binding, err error) {
	b.root = root
	if b.target, err = parseTarget(request.GetVolumeId(), request.GetTargetPath()); err != nil {
		return b, err
	}
	if b.options, err = parseOptions(request); err != nil {
		return b, err
	}
	attributes := request.GetVolumeContext()
	if attributes["csi.storage.k8s.io/ephemeral"] == "true" {
		return b, invalid("an inline volume would let any pod name any directory: use a PersistentVolume")
	}
	for _, key := range slices.Sorted(maps.Keys(attributes)) {
		// Keys with a slash are Kubernetes' own. A misspelt requireMountpoint must not pass for none.
		if key != pathAttribute && key != mountpointAttribute && !strings.Contains(key, "/") {
			return b, invalid("the PV's volumeAttributes have %.64q; this driver knows only %s and %s", key, pathAttribute, mountpointAttribute)
		}
	}
	if text, ok := attributes[mountpointAttribute]; ok {
		if b.requireMountpoint, err = strconv.ParseBool(strings.ToLower(strings.TrimSpace(text))); err != nil {
			return b, invalid("the PV's volumeAttributes.%s is neither true nor false", mountpointAttribute)
		}
	}
	b.steps, err = parsePath(root, attributes[pathAttribute])
	return b, err
}

// parsePath takes a path on the node, or one relative to the root.
func parsePath(root, path string) ([]string, error) {
	if path == "" {
		return nil, invalid("the PV has no volumeAttributes.%s", pathAttribute)
	}
	absolute := filepath.Clean(path)
	if !filepath.IsAbs(path) {
		absolute = filepath.Join(root, path)
	}
	// The root itself is no volume: it holds the others, and inside a container it always looks like a mount point.
	relative, ok := strings.CutPrefix(absolute, strings.TrimSuffix(root, "/")+"/")
	if !ok || relative == "" || slices.Contains(strings.Split(path, "/"), "..") {
		return nil, invalid("%.256q is not a path below the driver's root %s: correct the PV, or the chart's localDriver.root", path, root)
	}
	return strings.Split(relative, "/"), nil
}

func parseOptions(request *csi.NodePublishVolumeRequest) ([]mountOption, error) {
	capability := request.GetVolumeCapability()
	if capability.GetMount() == nil {
		return nil, invalid("a directory needs volumeMode Filesystem")
	}
	var options []mountOption
	if request.GetReadonly() {
		options = append(options, readOnly)
	}
	for _, flag := range capability.GetMount().GetMountFlags() {
		if !slices.Contains([]mountOption{readOnly, noDev, noExec, noSUID}, mountOption(flag)) {
			return nil, invalid("the PV's mountOptions may be only ro, nodev, noexec and nosuid")
		}
		options = append(options, mountOption(flag))
	}
	return options, nil
}
