package rig

import (
	"context"
	"net"
	"path"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/emptypb"

	"github.com/csi-fence/csi-fence/e2e/internal/plugin"
)

// Method is a call that names a volume.
type Method string

// The methods that pass the gate.
const (
	Stage     Method = "NodeStageVolume"
	Publish   Method = "NodePublishVolume"
	Unpublish Method = "NodeUnpublishVolume"
	Unstage   Method = "NodeUnstageVolume"
	Expand    Method = "NodeExpandVolume"
)

// Call is one method for one volume.
type Call struct {
	Method   Method
	VolumeID string
}

// Driver is one node's CSI driver, in this process.
type Driver struct {
	plugin.Identity
	Script[Call]

	Socket  string
	Storage *Storage

	server *grpc.Server
}

// Start answers on the socket until Stop.
func (d *Driver) Start() error {
	listener, err := net.Listen("unix", d.Socket)
	if err != nil {
		return err
	}
	d.server = grpc.NewServer(grpc.UnaryInterceptor(d.intercept))
	csi.RegisterIdentityServer(d.server, d)
	csi.RegisterNodeServer(d.server, d)
	go d.server.Serve(listener) //nolint:errcheck // It ends with Stop.
	return nil
}

// Stop drops every connection. What is mounted stays.
func (d *Driver) Stop() {
	if d.server != nil {
		d.server.Stop()
	}
}

func (d *Driver) intercept(ctx context.Context, request any, info *grpc.UnaryServerInfo, handle grpc.UnaryHandler) (any, error) {
	named, ok := request.(interface{ GetVolumeId() string })
	if !ok {
		return handle(ctx, request)
	}
	var reply any = &emptypb.Empty{} // On the wire, this is an OK to any call.
	err := d.Play(Call{Method(path.Base(info.FullMethod)), named.GetVolumeId()}, func() (err error) {
		reply, err = handle(ctx, request)
		return err
	})
	return reply, err
}

// NodeGetCapabilities implements csi.NodeServer.
func (d *Driver) NodeGetCapabilities(context.Context, *csi.NodeGetCapabilitiesRequest) (*csi.NodeGetCapabilitiesResponse, error) {
	return plugin.Capabilities(csi.NodeServiceCapability_RPC_STAGE_UNSTAGE_VOLUME), nil
}

var errMissing = status.Error(codes.InvalidArgument, "a required field is missing")

// NodeStageVolume implements csi.NodeServer. Like most drivers, it puts nothing at a raw block volume's staging path.
func (d *Driver) NodeStageVolume(_ context.Context, r *csi.NodeStageVolumeRequest) (*csi.NodeStageVolumeResponse, error) {
	u := use{node: d.Node, path: r.GetStagingTargetPath(), staging: true}
	switch {
	case r.GetVolumeId() == "" || u.path == "" || r.GetVolumeCapability() == nil:
		return nil, errMissing
	case r.GetVolumeCapability().GetBlock() != nil:
		d.Storage.begin(r.GetVolumeId(), u)
		return &csi.NodeStageVolumeResponse{}, nil
	}
	return &csi.NodeStageVolumeResponse{}, d.Storage.link(r.GetVolumeId(), u)
}

// NodePublishVolume implements csi.NodeServer.
func (d *Driver) NodePublishVolume(_ context.Context, r *csi.NodePublishVolumeRequest) (*csi.NodePublishVolumeResponse, error) {
	if r.GetVolumeId() == "" || r.GetTargetPath() == "" || r.GetVolumeCapability() == nil {
		return nil, errMissing
	}
	return &csi.NodePublishVolumeResponse{}, d.Storage.link(r.GetVolumeId(), use{node: d.Node, path: r.GetTargetPath(), reading: r.GetReadonly()})
}

// NodeUnpublishVolume implements csi.NodeServer.
func (d *Driver) NodeUnpublishVolume(_ context.Context, r *csi.NodeUnpublishVolumeRequest) (*csi.NodeUnpublishVolumeResponse, error) {
	if r.GetVolumeId() == "" || r.GetTargetPath() == "" {
		return nil, errMissing
	}
	return &csi.NodeUnpublishVolumeResponse{}, d.Storage.unlink(r.GetVolumeId(), r.GetTargetPath())
}

// NodeUnstageVolume implements csi.NodeServer.
func (d *Driver) NodeUnstageVolume(_ context.Context, r *csi.NodeUnstageVolumeRequest) (*csi.NodeUnstageVolumeResponse, error) {
	if r.GetVolumeId() == "" || r.GetStagingTargetPath() == "" {
		return nil, errMissing
	}
	return &csi.NodeUnstageVolumeResponse{}, d.Storage.unlink(r.GetVolumeId(), r.GetStagingTargetPath())
}

// NodeExpandVolume implements csi.NodeServer.
func (d *Driver) NodeExpandVolume(context.Context, *csi.NodeExpandVolumeRequest) (*csi.NodeExpandVolumeResponse, error) {
	return &csi.NodeExpandVolumeResponse{}, nil
}
