package proxy

import (
	"context"
	"errors"
	"io"
	"math"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/connectivity"
	"google.golang.org/grpc/mem"
	"google.golang.org/grpc/metadata"
)

// driverPatience is how long a call waits for a driver that is restarting.
// kubelet takes a failed NodeGetCapabilities as final, and can forget a mount over it.
const driverPatience = 5 * time.Second

// frame is one message, not decoded.
type frame []byte

// rawCodec is named proto so that both peers see the content type that they expect.
type rawCodec struct{}

func (rawCodec) Name() string { return "proto" }

func (rawCodec) Marshal(message any) (mem.BufferSlice, error) {
	return mem.BufferSlice{mem.SliceBuffer(*message.(*frame))}, nil
}

func (rawCodec) Unmarshal(data mem.BufferSlice, message any) error {
	*message.(*frame) = data.Materialize()
	return nil
}

var rawCall = []grpc.CallOption{grpc.ForceCodecV2(rawCodec{}), grpc.MaxCallRecvMsgSize(math.MaxInt32)}

// AwaitDriver returns once the driver is connected, or after a few seconds.
func AwaitDriver(ctx context.Context, driver *grpc.ClientConn) {
	if state := driver.GetState(); state != connectivity.Ready {
		patience, cancel := context.WithTimeout(ctx, driverPatience)
		defer cancel()
		for driver.Connect(); state != connectivity.Ready && driver.WaitForStateChange(patience, state); driver.Connect() {
			state = driver.GetState()
		}
	}
}

// outgoing waits briefly for the driver, and returns a context with the caller's metadata and deadline.
func (p proxy) outgoing(ctx context.Context) context.Context {
	AwaitDriver(ctx, p.driver)
	incoming, _ := metadata.FromIncomingContext(ctx)
	return metadata.NewOutgoingContext(ctx, incoming)
}

// relay forwards a call of any shape, since a unary call is a stream of one message each way.
func (p proxy) relay(caller grpc.ServerStream, method string) error {
	ctx, cancel := context.WithCancel(p.outgoing(caller.Context()))
	defer cancel()
	driver, err := p.driver.NewStream(ctx, &grpc.StreamDesc{ServerStreams: true, ClientStreams: true}, method, rawCall...)
	if err != nil {
		return err
	}
	go func() {
		for {
			var request frame
			switch err := caller.RecvMsg(&request); {
			case errors.Is(err, io.EOF):
				_ = driver.CloseSend() // It always returns nil.
				return
			case err != nil:
				cancel()
				return
			case driver.SendMsg(&request) != nil:
				return // The driver has answered; RecvMsg tells how.
			}
		}
	}()

	if header, err := driver.Header(); err == nil && header != nil {
		if err := caller.SendHeader(header); err != nil {
			return err
		}
	}
	for {
		var reply frame
		if err := driver.RecvMsg(&reply); err != nil {
			caller.SetTrailer(driver.Trailer())
			if errors.Is(err, io.EOF) {
				return nil
			}
			return err
		}
		if err := caller.SendMsg(&reply); err != nil {
			return err
		}
	}
}
