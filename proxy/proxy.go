// Package proxy is a gRPC server that stands between kubelet and a CSI driver.
//
// It forwards bytes. The driver gets the same messages, metadata and deadlines as it would without the proxy,
// for any method, including those of CSI versions that this build has never heard of.
// Five calls pass a fencing.Gate first; they are decoded to be judged, and still forwarded as they came.
package proxy

import (
	"context"
	"math"
	"net"
	"time"

	"google.golang.org/grpc"

	"github.com/csi-fence/csi-fence/fencing"
)

const (
	// drainTimeout is inside the 30 s that a pod gets by default.
	drainTimeout = 20 * time.Second
	bufferSize   = 4 << 10
	// windowSize is HTTP/2's default.
	windowSize = 1<<16 - 1
)

type proxy struct {
	driver *grpc.ClientConn
	gate   fencing.Gate
}

// Serve answers on listener until ctx ends, and then lets open calls finish for a while.
func Serve(ctx context.Context, listener net.Listener, driver *grpc.ClientConn, gate fencing.Gate) error {
	p := proxy{driver: driver, gate: gate}
	server := grpc.NewServer(
		grpc.ForceServerCodecV2(rawCodec{}),
		grpc.UnknownServiceHandler(p.handle),
		grpc.MaxRecvMsgSize(math.MaxInt32), // The limits are kubelet's and the driver's to set.
		grpc.WaitForHandlers(true),
		// kubelet opens a connection for each small call, so big buffers and probing for bandwidth are all cost.
		grpc.ReadBufferSize(bufferSize), grpc.WriteBufferSize(bufferSize),
		grpc.StaticStreamWindowSize(windowSize), grpc.StaticConnWindowSize(windowSize),
	)
	served := make(chan error, 1)
	go func() { served <- server.Serve(listener) }()
	select {
	case err := <-served:
		server.Stop()
		return err
	case <-ctx.Done():
	}
	defer time.AfterFunc(drainTimeout, server.Stop).Stop()
	server.GracefulStop()
	return nil
}

func (p proxy) handle(_ any, stream grpc.ServerStream) error {
	method, _ := grpc.MethodFromServerStream(stream)
	if gated, ok := gatedCalls[method]; ok {
		return p.unary(stream, method, gated.through(p.gate))
	} else if unaryMethods[method] {
		return p.unary(stream, method, always)
	}
	return p.relay(stream, method)
}
