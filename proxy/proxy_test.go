package proxy

import (
	"bytes"
	"context"
	"errors"
	"io"
	"math"
	"net"
	"os"
	"path/filepath"
	"slices"
	"testing"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/wrapperspb"

	"github.com/csi-fence/csi-fence/fencing"
)

const futureMethod = "/csi.v9.Future/Teleport"

// gateFunc is a Gate with one answer for all five calls.
type gateFunc func(context.Context, fencing.Request, fencing.Forward) error

func (g gateFunc) Stage(ctx context.Context, r fencing.Request, f fencing.Forward) error {
	return g(ctx, r, f)
}
func (g gateFunc) Publish(ctx context.Context, r fencing.Request, f fencing.Forward) error {
	return g(ctx, r, f)
}
func (g gateFunc) Unpublish(ctx context.Context, r fencing.Request, f fencing.Forward) error {
	return g(ctx, r, f)
}
func (g gateFunc) Unstage(ctx context.Context, r fencing.Request, f fencing.Forward) error {
	return g(ctx, r, f)
}
func (g gateFunc) Expand(ctx context.Context, r fencing.Request, f fencing.Forward) error {
	return g(ctx, r, f)
}

func open(ctx context.Context, _ fencing.Request, forward fencing.Forward) error { return forward(ctx) }

func must(t *testing.T, errs ...error) {
	t.Helper()
	if err := errors.Join(errs...); err != nil {
		t.Fatal(err)
	}
}

type bench struct {
	driverSocket string
	kubelet      *grpc.ClientConn
}

// startProxy serves with no driver behind it yet.
func startProxy(t *testing.T, gate gateFunc) bench {
	dir, err := os.MkdirTemp("", "proxy") // t.TempDir is too long for a socket.
	must(t, err)
	b, socket := bench{driverSocket: filepath.Join(dir, "driver.sock")}, filepath.Join(dir, "proxy.sock")
	listener, listenErr := Listen(socket)
	driver, dialErr := Dial(b.driverSocket)
	b.kubelet, err = grpc.NewClient("unix://"+socket, grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithUserAgent("kubelet"), grpc.WithDefaultCallOptions(rawCall...))
	must(t, listenErr, dialErr, err)
	served := make(chan error, 1)
	go func() { served <- Serve(t.Context(), listener, driver, gate) }()
	t.Cleanup(func() { must(t, b.kubelet.Close(), <-served, driver.Close(), os.RemoveAll(dir)) })
	return b
}

func (b bench) startDriver(t *testing.T, handle func(grpc.ServerStream) error) bench {
	listener, err := net.Listen("unix", b.driverSocket)
	must(t, err)
	server := grpc.NewServer(grpc.ForceServerCodecV2(rawCodec{}), grpc.MaxRecvMsgSize(math.MaxInt32),
		grpc.UnknownServiceHandler(func(_ any, stream grpc.ServerStream) error { return handle(stream) }))
	go server.Serve(listener) //nolint:errcheck // It ends with Stop.
	t.Cleanup(server.Stop)
	return b
}

func echo(stream grpc.ServerStream) error {
	for {
		var message frame
		if err := stream.RecvMsg(&message); errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return err
		}
		if err := stream.SendMsg(&message); err != nil {
			return err
		}
	}
}

func encode(t *testing.T, message proto.Message) frame {
	data, err := proto.Marshal(message)
	must(t, err)
	return data
}

func capability(mode csi.VolumeCapability_AccessMode_Mode) *csi.VolumeCapability {
	return &csi.VolumeCapability{AccessMode: &csi.VolumeCapability_AccessMode{Mode: mode}}
}

// forEachCall runs a test for every gated call, for one that is relayed, and for one that no CSI version has.
func forEachCall(t *testing.T, test func(t *testing.T, method string, request frame)) {
	writer := capability(csi.VolumeCapability_AccessMode_SINGLE_NODE_WRITER)
	for method, request := range map[string]proto.Message{
		csi.Node_NodeStageVolume_FullMethodName:     &csi.NodeStageVolumeRequest{VolumeId: "v", VolumeCapability: writer},
		csi.Node_NodePublishVolume_FullMethodName:   &csi.NodePublishVolumeRequest{VolumeId: "v", VolumeCapability: writer},
		csi.Node_NodeUnpublishVolume_FullMethodName: &csi.NodeUnpublishVolumeRequest{VolumeId: "v"},
		csi.Node_NodeUnstageVolume_FullMethodName:   &csi.NodeUnstageVolumeRequest{VolumeId: "v"},
		csi.Node_NodeExpandVolume_FullMethodName:    &csi.NodeExpandVolumeRequest{VolumeId: "v"},
		csi.Node_NodeGetInfo_FullMethodName:         &csi.NodeGetInfoRequest{},
		futureMethod:                                wrapperspb.String("v"),
	} {
		t.Run(filepath.Base(method), func(t *testing.T) { test(t, method, encode(t, request)) })
	}
}

func TestBytesArriveAsTheyWereSent(t *testing.T) {
	forEachCall(t, func(t *testing.T, method string, known frame) {
		// An unknown field comes first, where encoding again would not put it, and is over gRPC's default limit.
		request := frame(slices.Concat(protowire.AppendBytes(protowire.AppendTag(nil, 999, protowire.BytesType), make([]byte, 5<<20)), []byte(known)))
		b := startProxy(t, open).startDriver(t, func(stream grpc.ServerStream) error {
			if got, _ := grpc.MethodFromServerStream(stream); got != method {
				t.Errorf("the driver got %s", got)
			}
			return echo(stream)
		})
		var reply frame
		if must(t, b.kubelet.Invoke(t.Context(), method, &request, &reply)); !bytes.Equal(reply, request) {
			t.Fatalf("%d bytes came back, and are not the %d that were sent", len(reply), len(request))
		}
	})
}

func TestMetadataAndErrorsPassBothWays(t *testing.T) {
	failure, err := status.New(codes.ResourceExhausted, "no more 卷\n").WithDetails(wrapperspb.String("detail"))
	must(t, err)
	sent := metadata.Pairs("trace", "a", "trace", "b", "key-bin", "\x00\xff")
	mustHave := func(t *testing.T, what string, got metadata.MD) {
		for key, want := range sent {
			if !slices.Equal(got[key], want) {
				t.Errorf("%s has %s %q, want %q", what, key, got[key], want)
			}
		}
	}
	forEachCall(t, func(t *testing.T, method string, request frame) {
		for _, answer := range []error{nil, failure.Err()} {
			b := startProxy(t, open).startDriver(t, func(stream grpc.ServerStream) error {
				incoming, _ := metadata.FromIncomingContext(stream.Context())
				mustHave(t, "the request", incoming)
				stream.SetTrailer(sent)
				if err := stream.SendHeader(sent); err != nil || answer != nil {
					return answer
				}
				return echo(stream)
			})
			var header, trailer metadata.MD
			err := b.kubelet.Invoke(metadata.NewOutgoingContext(t.Context(), sent), method, &request, new(frame), grpc.Header(&header), grpc.Trailer(&trailer))
			if !proto.Equal(status.Convert(err).Proto(), status.Convert(answer).Proto()) {
				t.Errorf("got %v, want %v with its details", err, answer)
			}
			mustHave(t, "the header", header)
			mustHave(t, "the trailer", trailer)
			if types := header["content-type"]; len(types) != 1 {
				t.Errorf("the header has the content types %q", types)
			}
		}
	})
}

func TestTheDriverGetsTheDeadlineAndTheCancellation(t *testing.T) {
	forEachCall(t, func(t *testing.T, method string, request frame) {
		deadline := time.Now().Add(time.Hour)
		ctx, cancel := context.WithDeadline(t.Context(), deadline)
		defer cancel()
		cancelled := make(chan struct{})
		b := startProxy(t, open).startDriver(t, func(stream grpc.ServerStream) error {
			// A deadline travels as time left, so each hop adds its own delay.
			if got, _ := stream.Context().Deadline(); got.Sub(deadline).Abs() > time.Minute {
				t.Errorf("the driver's deadline is %s, want %s", got, deadline)
			}
			cancel()
			<-stream.Context().Done()
			close(cancelled)
			return nil
		})
		if err := b.kubelet.Invoke(ctx, method, &request, new(frame)); status.Code(err) != codes.Canceled {
			t.Errorf("got %v, want Canceled", err)
		}
		select {
		case <-cancelled:
		case <-time.After(time.Minute):
			t.Fatal("the driver's call goes on")
		}
	})
}

func TestAStreamFlowsBothWaysMessageByMessage(t *testing.T) {
	b := startProxy(t, nil).startDriver(t, func(stream grpc.ServerStream) error {
		return errors.Join(stream.SendMsg(new(frame("hello"))), echo(stream), stream.SendMsg(new(frame("goodbye"))))
	})
	stream, err := b.kubelet.NewStream(t.Context(), &grpc.StreamDesc{ServerStreams: true, ClientStreams: true}, futureMethod)
	must(t, err)
	expect := func(want string) {
		t.Helper()
		var got frame
		if must(t, stream.RecvMsg(&got)); string(got) != want {
			t.Fatalf("got %q, want %q", got, want)
		}
	}
	expect("hello")
	for _, message := range []string{"one", "", "\xff is not protobuf"} {
		must(t, stream.SendMsg(new(frame(message))))
		expect(message)
	}
	must(t, stream.CloseSend())
	expect("goodbye")
	if err := stream.RecvMsg(new(frame)); !errors.Is(err, io.EOF) {
		t.Fatalf("the stream ended with %v", err)
	}
}

func TestACallWaitsForADriverThatIsStarting(t *testing.T) {
	asked := make(chan struct{})
	b := startProxy(t, func(ctx context.Context, _ fencing.Request, forward fencing.Forward) error {
		close(asked)
		return forward(ctx)
	})
	answered := make(chan error)
	go func() {
		answered <- b.kubelet.Invoke(t.Context(), csi.Node_NodeUnstageVolume_FullMethodName, new(frame), new(frame))
	}()
	<-asked
	time.Sleep(100 * time.Millisecond) // Long enough for a dial to fail.
	b.startDriver(t, echo)
	must(t, <-answered)
}

func TestTheGateSeesWhatItJudgesBy(t *testing.T) {
	seen := make(chan fencing.Request, 1)
	b := startProxy(t, func(_ context.Context, request fencing.Request, _ fencing.Forward) error {
		seen <- request
		return nil
	})
	for mode, access := range map[csi.VolumeCapability_AccessMode_Mode]fencing.Access{
		csi.VolumeCapability_AccessMode_SINGLE_NODE_WRITER:        fencing.SingleNode,
		csi.VolumeCapability_AccessMode_SINGLE_NODE_MULTI_WRITER:  fencing.SingleNode,
		csi.VolumeCapability_AccessMode_SINGLE_NODE_SINGLE_WRITER: fencing.SingleWriter,
		csi.VolumeCapability_AccessMode_MULTI_NODE_READER_ONLY:    fencing.MultiNode,
		csi.VolumeCapability_AccessMode_MULTI_NODE_MULTI_WRITER:   fencing.MultiNode,
		99: fencing.SingleNode, // A mode of a later spec is fenced.
	} {
		request := encode(t, &csi.NodePublishVolumeRequest{
			VolumeId: "v", TargetPath: "/target", StagingTargetPath: "/staging", Readonly: true, VolumeCapability: capability(mode),
		})
		must(t, b.kubelet.Invoke(t.Context(), csi.Node_NodePublishVolume_FullMethodName, &request, new(frame)))
		if got, want := <-seen, (fencing.Request{VolumeID: "v", Path: "/target", StagingPath: "/staging", ReadOnly: true, Access: access}); got != want {
			t.Errorf("for %s the gate saw %+v, want %+v", mode, got, want)
		}
	}
}

func TestARefusalGetsACodeAfterWhichKubeletRetries(t *testing.T) {
	b := startProxy(t, func(_ context.Context, request fencing.Request, _ fencing.Forward) error {
		return fencing.Refuse(fencing.Reason(request.VolumeID), "no")
	})
	for reason, code := range map[fencing.Reason]codes.Code{
		fencing.Held: codes.Aborted, fencing.Sealed: codes.Aborted, fencing.Damaged: codes.Aborted, fencing.DriverLied: codes.Aborted,
		fencing.Unavailable: codes.Unavailable, fencing.SecondTarget: codes.FailedPrecondition, fencing.Invalid: codes.InvalidArgument,
	} {
		request := encode(t, &csi.NodeUnstageVolumeRequest{VolumeId: string(reason)})
		answer := status.Convert(b.kubelet.Invoke(t.Context(), csi.Node_NodeUnstageVolume_FullMethodName, &request, new(frame)))
		if answer.Code() != code || answer.Message() != "csi-fence: no" {
			t.Errorf("%s got %s %q, want %s", reason, answer.Code(), answer.Message(), code)
		}
	}
}

func TestAGatedCallThatCannotBeDecodedGoesNoFurther(t *testing.T) {
	b := startProxy(t, func(context.Context, fencing.Request, fencing.Forward) error { return nil })
	for method := range gatedCalls {
		if err := b.kubelet.Invoke(t.Context(), method, new(frame("\xff")), new(frame)); status.Code(err) != codes.InvalidArgument {
			t.Errorf("%s got %v, want InvalidArgument", method, err)
		}
	}
}

func TestSocketsAreSpelledAsForOtherSidecars(t *testing.T) {
	for endpoint, want := range map[string]string{
		"unix:///csi/csi.sock": "/csi/csi.sock", "unix:/csi/csi.sock": "/csi/csi.sock", "/csi//csi.sock": "/csi/csi.sock",
		"": "", "unix://": "", "tcp://127.0.0.1:1": "",
	} {
		if got, err := SocketPath(endpoint); got != want || (err == nil) != (want != "") {
			t.Errorf("SocketPath(%q) = %q, %v; want %q", endpoint, got, err, want)
		}
	}
}
