package rig

import (
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"github.com/google/renameio/v2"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"

	"github.com/csi-fence/csi-fence/lease"
)

// Secret is in the secrets, mount flags and contexts of every mount. It must turn up nowhere else.
const Secret = "hunter2-do-not-leak"

// Volume is a volume as kubelet knows it.
type Volume struct {
	ID, PV string
	// Mode is SINGLE_NODE_WRITER unless set.
	Mode  csi.VolumeCapability_AccessMode_Mode
	Block bool
	// Unstaged is for the drivers that only publish.
	Unstaged bool
	// Inline is declared in a pod's spec.
	Inline bool
}

// Mount is one pod's use of a volume.
type Mount struct {
	Volume
	Pod      lease.PodUID
	ReadOnly bool
}

// Kubelet makes kubelet's calls, directories and cgroups, and leaves their order to its caller.
type Kubelet struct {
	Dir, Cgroups, Driver string
	// Socket is the proxy's, or the driver's own.
	Socket string
}

const csiDir = "plugins/kubernetes.io/csi"

// StagingPath is empty for a volume that is not staged.
func (k Kubelet) StagingPath(v Volume) string {
	switch {
	case v.Unstaged:
		return ""
	case v.Block:
		return filepath.Join(k.Dir, csiDir, "volumeDevices/staging", v.PV)
	default:
		return filepath.Join(k.Dir, csiDir, k.Driver, fmt.Sprintf("%x", sha256.Sum256([]byte(v.ID))), "globalmount")
	}
}

// TargetPath is where the pod finds the volume.
func (k Kubelet) TargetPath(m Mount) string {
	if m.Block {
		return filepath.Join(k.Dir, csiDir, "volumeDevices/publish", m.PV, string(m.Pod))
	}
	return filepath.Join(k.Dir, "pods", string(m.Pod), "volumes/kubernetes.io~csi", m.PV, "mount")
}

// Call makes one call on a connection of its own, as kubelet does.
func (k Kubelet) Call(call func(csi.NodeClient) error) error {
	conn, err := grpc.NewClient("unix://"+k.Socket, grpc.WithTransportCredentials(insecure.NewCredentials()))
	if err != nil {
		return err
	}
	defer conn.Close()
	return call(csi.NewNodeClient(conn))
}

// Mount stages and publishes.
func (k Kubelet) Mount(ctx context.Context, m Mount) error {
	if err := k.Stage(ctx, m.Volume); err != nil {
		return err
	}
	return k.Publish(ctx, m)
}

// Unmount unpublishes and unstages.
func (k Kubelet) Unmount(ctx context.Context, m Mount) error {
	if err := k.Unpublish(ctx, m); err != nil {
		return err
	}
	return k.Unstage(ctx, m.Volume)
}

// Stage does nothing for a volume that is not staged.
func (k Kubelet) Stage(ctx context.Context, v Volume) error {
	path := k.StagingPath(v)
	if path == "" {
		return nil
	}
	if err := errors.Join(os.MkdirAll(path, 0o750), k.recordAttempt(v, path)); err != nil {
		return err
	}
	return k.Call(func(node csi.NodeClient) error {
		_, err := node.NodeStageVolume(ctx, &csi.NodeStageVolumeRequest{
			VolumeId: v.ID, StagingTargetPath: path, VolumeCapability: v.Capability(), Secrets: private, VolumeContext: private, PublishContext: private,
		})
		return err
	})
}

// Publish mounts a volume for a pod.
func (k Kubelet) Publish(ctx context.Context, m Mount) error {
	path := k.TargetPath(m)
	if err := errors.Join(os.MkdirAll(filepath.Dir(path), 0o750), k.recordAttempt(m.Volume, path)); err != nil {
		return err
	}
	return k.Call(func(node csi.NodeClient) error {
		_, err := node.NodePublishVolume(ctx, &csi.NodePublishVolumeRequest{
			VolumeId: m.ID, TargetPath: path, StagingTargetPath: k.StagingPath(m.Volume), VolumeCapability: m.Capability(), Readonly: m.ReadOnly,
			Secrets: private, VolumeContext: private, PublishContext: private,
		})
		return err
	})
}

// Unpublish undoes Publish.
func (k Kubelet) Unpublish(ctx context.Context, m Mount) error {
	path := k.TargetPath(m)
	err := k.Call(func(node csi.NodeClient) error {
		_, err := node.NodeUnpublishVolume(ctx, &csi.NodeUnpublishVolumeRequest{VolumeId: m.ID, TargetPath: path})
		return err
	})
	if err != nil || m.Block {
		return err
	}
	return os.RemoveAll(filepath.Dir(path))
}

// Unstage undoes Stage.
func (k Kubelet) Unstage(ctx context.Context, v Volume) error {
	path := k.StagingPath(v)
	if path == "" {
		return nil
	}
	err := k.Call(func(node csi.NodeClient) error {
		_, err := node.NodeUnstageVolume(ctx, &csi.NodeUnstageVolumeRequest{VolumeId: v.ID, StagingTargetPath: path})
		return err
	})
	if err != nil || v.Block {
		return err
	}
	return os.RemoveAll(filepath.Dir(path))
}

var private = map[string]string{"password": Secret}

// Capability is how kubelet describes the volume to a driver.
func (v Volume) Capability() *csi.VolumeCapability {
	capability := &csi.VolumeCapability{
		AccessMode: &csi.VolumeCapability_AccessMode{Mode: cmp.Or(v.Mode, csi.VolumeCapability_AccessMode_SINGLE_NODE_WRITER)},
		AccessType: &csi.VolumeCapability_Mount{Mount: &csi.VolumeCapability_MountVolume{MountFlags: []string{"password=" + Secret}}},
	}
	if v.Block {
		capability.AccessType = &csi.VolumeCapability_Block{Block: &csi.VolumeCapability_BlockVolume{}}
	}
	return capability
}

func (k Kubelet) recordAttempt(v Volume, path string) error {
	dir, lifecycle := filepath.Dir(path), "Persistent"
	if v.Block {
		dir = filepath.Join(k.Dir, csiDir, "volumeDevices", v.PV, "data")
	}
	if v.Inline {
		lifecycle = "Ephemeral"
	}
	data, err := json.Marshal(map[string]string{"driverName": k.Driver, "volumeHandle": v.ID, "specVolID": v.PV, "volumeLifecycleMode": lifecycle})
	return errors.Join(err, os.MkdirAll(dir, 0o750), os.WriteFile(filepath.Join(dir, "vol_data.json"), data, 0o600))
}

func (k Kubelet) cgroup(pod lease.PodUID) string {
	return filepath.Join(k.Cgroups, "kubepods", "pod"+string(pod))
}

// SetRunning gives a pod a cgroup, with processes in it or none.
func (k Kubelet) SetRunning(pod lease.PodUID, running bool) error {
	events := "populated 0\nfrozen 0\n"
	if running {
		events = "populated 1\nfrozen 0\n"
	}
	dir := k.cgroup(pod)
	return errors.Join(os.MkdirAll(dir, 0o750), renameio.WriteFile(filepath.Join(dir, "cgroup.events"), []byte(events), 0o600, renameio.WithTempDir(dir)))
}

// RemoveCgroup is what kubelet does for a pod that has stopped.
func (k Kubelet) RemoveCgroup(pod lease.PodUID) error { return os.RemoveAll(k.cgroup(pod)) }

// RemoveDirectory is the last that kubelet does for a pod.
func (k Kubelet) RemoveDirectory(pod lease.PodUID) error {
	return os.RemoveAll(filepath.Join(k.Dir, "pods", string(pod)))
}
