//go:build linux

package testdriver

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"strings"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	registration "k8s.io/kubelet/pkg/apis/pluginregistration/v1"
)

// Registrar announces a driver to kubelet, as node-driver-registrar does.
type Registrar struct {
	// CSIAddress is where the registrar asks the driver for its name.
	CSIAddress string
	// KubeletRegistrationPath is the socket that kubelet is told to call.
	KubeletRegistrationPath string
	// PluginRegistrationPath is the directory that kubelet watches.
	PluginRegistrationPath string
}

// Run serves kubelet until ctx ends, or until kubelet rejects the driver.
func (r Registrar) Run(ctx context.Context) error {
	conn, err := grpc.NewClient("unix://"+strings.TrimPrefix(r.CSIAddress, "unix://"), grpc.WithTransportCredentials(insecure.NewCredentials()))
	if err != nil {
		return err
	}
	defer conn.Close()
	driver, err := csi.NewIdentityClient(conn).GetPluginInfo(ctx, &csi.GetPluginInfoRequest{}, grpc.WaitForReady(true))
	if err != nil {
		return fmt.Errorf("ask the driver for its name: %w", err)
	}

	serving, reject := context.WithCancelCause(ctx)
	defer reject(nil)
	server := grpc.NewServer()
	registration.RegisterRegistrationServer(server, &announcement{name: driver.GetName(), endpoint: r.KubeletRegistrationPath, reject: reject})
	err = serve(serving, server, filepath.Join(r.PluginRegistrationPath, driver.GetName()+"-reg.sock"))
	if ctx.Err() != nil {
		return err
	}
	return errors.Join(err, context.Cause(serving))
}

type announcement struct {
	registration.UnimplementedRegistrationServer
	name, endpoint string
	reject         func(error)
}

func (a *announcement) GetInfo(context.Context, *registration.InfoRequest) (*registration.PluginInfo, error) {
	return &registration.PluginInfo{Type: registration.CSIPlugin, Name: a.name, Endpoint: a.endpoint, SupportedVersions: []string{"1.0.0"}}, nil
}

func (a *announcement) NotifyRegistrationStatus(_ context.Context, s *registration.RegistrationStatus) (*registration.RegistrationStatusResponse, error) {
	if !s.GetPluginRegistered() {
		a.reject(fmt.Errorf("kubelet rejected the driver: %s", s.GetError()))
	}
	return &registration.RegistrationStatusResponse{}, nil
}
