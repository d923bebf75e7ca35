package proxy

import (
	"context"
	"errors"
	"slices"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"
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

// through returns the decision on one call: the driver's error, a refusal as a status, or nil.
func (c gatedCall) through(gate fencing.Gate) unaryDecision {
	return func(ctx context.Context, data frame, forward fencing.Forward) error {
		request, err := c.decode(data)
		if err != nil {
			return status.Errorf(codes.InvalidArgument, "csi-fence: %v", err)
		}
		err = c.ask(gate, ctx, request, forward)
		if refusal, ok := errors.AsType[*fencing.Refusal](err); ok {
			return status.Error(codeOf(refusal.Reason), "csi-fence: "+refusal.Message)
		}
		return err
	}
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
