package proxy

import (
	"cmp"
	"context"
	"slices"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"
	"google.golang.org/protobuf/proto"

	"github.com/csi-fence/csi-fence/fencing"
)

// unaryMethods are those that kubelet calls all day. Knowing their shape saves a goroutine and two writes over a relay.
var unaryMethods = func() map[string]bool {
	methods := map[string]bool{}
	for _, service := range []*grpc.ServiceDesc{&csi.Identity_ServiceDesc, &csi.Node_ServiceDesc} {
		for _, method := range service.Methods {
			methods["/"+service.ServiceName+"/"+method.MethodName] = true
		}
	}
	return methods
}()

// unaryDecision forwards a request, or does not.
type unaryDecision func(context.Context, frame, fencing.Forward) error

func always(ctx context.Context, _ frame, forward fencing.Forward) error { return forward(ctx) }

func (p proxy) unary(caller grpc.ServerStream, method string, decide unaryDecision) error {
	// An empty reply is also the OK for an unmount that the gate answers by itself.
	var request, reply frame
	if err := caller.RecvMsg(&request); err != nil {
		return err
	}
	var header, trailer metadata.MD
	err := decide(p.withReplay(caller.Context(), method, request), request, func(ctx context.Context) error {
		options := append(slices.Clip(rawCall), grpc.Header(&header), grpc.Trailer(&trailer))
		return p.driver.Invoke(p.outgoing(ctx), method, &request, &reply, options...)
	})
	caller.SetTrailer(trailer)
	if err := cmp.Or(err, caller.SetHeader(header)); err != nil {
		return err
	}
	return caller.SendMsg(&reply)
}

// withReplay offers the gate a stage to repeat. One with a publish context is not offered:
// that describes an attachment, and after a new attachment it could lead to another disk.
func (p proxy) withReplay(ctx context.Context, method string, request frame) context.Context {
	var stage csi.NodeStageVolumeRequest
	if method != csi.Node_NodeStageVolume_FullMethodName || proto.Unmarshal(request, &stage) != nil || len(stage.GetPublishContext()) > 0 {
		return ctx
	}
	return fencing.WithReplay(ctx, func(ctx context.Context) error {
		return p.driver.Invoke(p.outgoing(ctx), method, &request, new(frame), rawCall...)
	})
}
