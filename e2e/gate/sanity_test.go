package gate

import (
	"context"
	"maps"
	"net"
	"os"
	"os/signal"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"github.com/kubernetes-csi/csi-test/v5/pkg/sanity"
	"github.com/onsi/ginkgo/v2"
	"github.com/onsi/ginkgo/v2/types"
	"github.com/onsi/gomega"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/csi-fence/csi-fence/e2e/internal/rig"
	"github.com/csi-fence/csi-fence/e2e/internal/rig/rigtest"
)

// provisioner is as much of a controller service as csi-sanity needs to test a node.
type provisioner struct {
	csi.UnimplementedControllerServer
	*rig.Driver
}

func (provisioner) GetPluginCapabilities(context.Context, *csi.GetPluginCapabilitiesRequest) (*csi.GetPluginCapabilitiesResponse, error) {
	controller := &csi.PluginCapability_Service{Type: csi.PluginCapability_Service_CONTROLLER_SERVICE}
	return &csi.GetPluginCapabilitiesResponse{Capabilities: []*csi.PluginCapability{{Type: &csi.PluginCapability_Service_{Service: controller}}}}, nil
}

func (provisioner) ControllerGetCapabilities(context.Context, *csi.ControllerGetCapabilitiesRequest) (*csi.ControllerGetCapabilitiesResponse, error) {
	creates := &csi.ControllerServiceCapability_RPC{Type: csi.ControllerServiceCapability_RPC_CREATE_DELETE_VOLUME}
	return &csi.ControllerGetCapabilitiesResponse{
		Capabilities: []*csi.ControllerServiceCapability{{Type: &csi.ControllerServiceCapability_Rpc{Rpc: creates}}},
	}, nil
}

func (provisioner) CreateVolume(_ context.Context, r *csi.CreateVolumeRequest) (*csi.CreateVolumeResponse, error) {
	if r.GetName() == "" || len(r.GetVolumeCapabilities()) == 0 {
		return nil, status.Error(codes.InvalidArgument, "a required field is missing")
	}
	return &csi.CreateVolumeResponse{Volume: &csi.Volume{VolumeId: r.GetName(), CapacityBytes: r.GetCapacityRange().GetRequiredBytes()}}, nil
}

func (provisioner) DeleteVolume(_ context.Context, r *csi.DeleteVolumeRequest) (*csi.DeleteVolumeResponse, error) {
	if r.GetVolumeId() == "" {
		return nil, status.Error(codes.InvalidArgument, "a required field is missing")
	}
	return &csi.DeleteVolumeResponse{}, nil
}

func TestCSISanityGivesTheSameResultsThroughTheProxy(t *testing.T) {
	c := on(t, rigtest.Etcd)
	n := c.Machine("n1")
	listener, err := net.Listen("unix", n.Driver.Socket)
	rigtest.Must(t, err)
	server := grpc.NewServer()
	csi.RegisterIdentityServer(server, provisioner{Driver: n.Driver})
	csi.RegisterNodeServer(server, n.Driver)
	csi.RegisterControllerServer(server, provisioner{})
	go server.Serve(listener) //nolint:errcheck // It ends with Stop.
	defer server.Stop()
	n.Start()

	const alone, proxied = "alone", "proxied"
	results := map[string]map[string]types.SpecState{alone: {}, proxied: {}}
	for way, socket := range map[string]string{alone: n.Driver.Socket, proxied: n.Kubelet.Socket} {
		config, m := sanity.NewTestConfig(), rig.Mount{Volume: rig.Volume{ID: way, PV: way}, Pod: "sanity"}
		config.Address, config.TargetPath, config.StagingPath = socket, filepath.Dir(n.Kubelet.TargetPath(m)), n.Kubelet.StagingPath(m.Volume)
		config.CreateTargetDir = func(path string) (string, error) { return path, os.MkdirAll(path, 0o750) }
		config.CreateStagingDir = config.CreateTargetDir
		ginkgo.Describe(way, func() { t.Cleanup(sanity.GinkgoTest(&config).Finalize) })
	}
	ginkgo.ReportAfterEach(func(report ginkgo.SpecReport) {
		way, spec, _ := strings.Cut(report.FullText(), " ")
		results[way][spec] = report.State
	})
	gomega.RegisterFailHandler(ginkgo.Fail)
	suite, reporter := ginkgo.GinkgoConfiguration()
	// The rest tests controllers, which a node's proxy only relays.
	suite.FocusStrings, reporter.Succinct, reporter.NoColor = []string{"Identity Service", "Node Service"}, true, true
	ginkgo.RunSpecs(t, "csi-sanity", suite, reporter)
	signal.Reset(os.Interrupt, syscall.SIGTERM) // Ginkgo would swallow Ctrl-C for the tests that follow.

	if !maps.Equal(results[alone], results[proxied]) {
		t.Fatalf("alone: %v\nproxied: %v", results[alone], results[proxied])
	}
	if state := results[proxied]["Node Service should be idempotent"]; state != types.SpecStatePassed {
		t.Fatalf("the spec that mounts was %s", state)
	}
}
