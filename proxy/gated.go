package proxy

import (
	"cmp"
	"context"
	"errors"
	"slices"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/csi-fence/csi-fence/fencing"
)

type gatedCall struct {
	decode func(frame) (fencing.Request, error)
	ask    func(fencing.Gate, context.Context, fencing.Request, fencing.Forward) error
}

var gatedCalls = map[string]gatedCall{
	csi.Node_NodeStageVolume_FullMethodName: {func(data frame) (fencing.Request, error) {
		var r csi.NodeStageVolumeRequest
		err := proto.Unmarshal(data, &r)
		return mountRequest(fencing.Request{VolumeID: r.GetVolumeId(), Path: r.GetStagingTargetPath()}, r.GetVolumeCapability(), err)
	}, fencing.Gate.Stage},

	csi.Node_NodePublishVolume_FullMethodName: {func(data frame) (fencing.Request, error) {
		var r csi.NodePublishVolumeRequest
		err := proto.Unmarshal(data, &r)
		request := fencing.Request{VolumeID: r.GetVolumeId(), Path: r.GetTargetPath(), StagingPath: r.GetStagingTargetPath(), ReadOnly: r.GetReadonly()}
		return mountRequest(request, r.GetVolumeCapability(), err)
	}, fencing.Gate.Publish},

	csi.Node_NodeUnpublishVolume_FullMethodName: {func(data frame) (fencing.Request, error) {
		var r csi.NodeUnpublishVolumeRequest
		err := proto.Unmarshal(data, &r)
		return fencing.Request{VolumeID: r.GetVolumeId(), Path: r.GetTargetPath()}, err
	}, fencing.Gate.Unpublish},

	csi.Node_NodeUnstageVolume_FullMethodName: {func(data frame) (fencing.Request, error) {
		var r csi.NodeUnstageVolumeRequest
		err := proto.Unmarshal(data, &r)
		return fencing.Request{VolumeID: r.GetVolumeId(), Path: r.GetStagingTargetPath()}, err
	}, fencing.Gate.Unstage},

	csi.Node_NodeExpandVolume_FullMethodName: {func(data frame) (fencing.Request, error) {
		var r csi.NodeExpandVolumeRequest
		err := proto.Unmarshal(data, &r)
		return fencing.Request{VolumeID: r.GetVolumeId(), Path: r.GetVolumePath()}, err
	}, fencing.Gate.Expand},
}

var multiNode = []csi.VolumeCapability_AccessMode_Mode{
	csi.VolumeCapability_AccessMode_MULTI_NODE_READER_ONLY,
	csi.VolumeCapability_AccessMode_MULTI_NODE_SINGLE_WRITER,
	csi.VolumeCapability_AccessMode_MULTI_NODE_MULTI_WRITER,
}

func mountRequest(request fencing.Request, capability *csi.VolumeCapability, err error) (fencing.Request, error) {
	switch mode := capability.GetAccessMode().GetMode(); {
	case err == nil && capability == nil:
		err = errors.New("the volume capability is missing")
	case mode == csi.VolumeCapability_AccessMode_SINGLE_NODE_SINGLE_WRITER:
		request.Access = fencing.SingleWriter
	case slices.Contains(multiNode, mode):
		request.Access = fencing.MultiNode
	}
	return request, err
}

func (p proxy) handleGated(caller grpc.ServerStream, method string, call gatedCall) error {
	var data frame
	if err := caller.RecvMsg(&data); err != nil {
		return err
	}
	request, err := call.decode(data)
	if err != nil {
		return status.Errorf(codes.InvalidArgument, "csi-fence: %v", err)
	}

	// An empty reply is also the OK for an unmount that the gate answers by itself.
	var reply frame
	var header, trailer metadata.MD
	err = call.ask(p.gate, caller.Context(), request, func(ctx context.Context) error {
		options := append(slices.Clip(rawCall), grpc.Header(&header), grpc.Trailer(&trailer))
		return p.driver.Invoke(p.outgoing(ctx), method, &data, &reply, options...)
	})
	if refusal, ok := errors.AsType[*fencing.Refusal](err); ok {
		return status.Error(codeOf(refusal.Reason), "csi-fence: "+refusal.Message)
	}
	caller.SetTrailer(trailer)
	if headerErr := caller.SetHeader(header); err != nil || headerErr != nil {
		return cmp.Or(err, headerErr)
	}
	return caller.SendMsg(&reply)
}

// codeOf keeps to codes after which kubelet retries and cleans up. After any other it forgets the mount,
// which is right only where the CSI spec asks for it, or where kubelet cannot have been the caller.
func codeOf(reason fencing.Reason) codes.Code {
	switch reason {
	case fencing.Invalid:
		return codes.InvalidArgument
	case fencing.SecondTarget:
		return codes.FailedPrecondition
	case fencing.Unavailable:
		return codes.Unavailable
	default:
		return codes.Aborted
	}
}
