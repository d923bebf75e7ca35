package localdriver

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"golang.org/x/sync/errgroup"
	"google.golang.org/grpc"
	registration "k8s.io/kubelet/pkg/apis/pluginregistration/v1"
	"k8s.io/utils/keymutex"

	"github.com/csi-fence/csi-fence/proxy"
)

const (
	registerAgainAfter = time.Second
	// targetLocks is enough that a hung mount seldom holds up another.
	targetLocks = 1024
)

// Config is one node's driver.
type Config struct {
	Socket  string
	Node    string
	Root    string
	Version string
	// RegisterAs is the socket that kubelet is told to call, as a path on the node. If it is empty, kubelet is not told.
	RegisterAs string
	// RegistryDir is where kubelet looks for plugins.
	RegistryDir string
	Log         *slog.Logger
}

// Run serves until ctx ends. Mounts outlive it.
func Run(ctx context.Context, config Config) error {
	if info, err := os.Stat(config.Root); err != nil || !info.IsDir() || !filepath.IsAbs(config.Root) {
		return fmt.Errorf("the root %q is not the absolute path of a directory", config.Root)
	}
	config.Root = filepath.Clean(config.Root)
	d := &driver{Config: config, targets: keymutex.NewHashed(targetLocks)}
	server := grpc.NewServer()
	csi.RegisterIdentityServer(server, d)
	csi.RegisterNodeServer(server, d)

	group, ctx := errgroup.WithContext(ctx)
	group.Go(func() error { return serve(ctx, server, config.Socket) })
	if config.RegisterAs != "" {
		group.Go(func() error { return register(ctx, config) })
	}
	return group.Wait()
}

func serve(ctx context.Context, server *grpc.Server, socket string) error {
	listener, err := proxy.Listen(socket)
	if err != nil {
		return err
	}
	defer context.AfterFunc(ctx, server.GracefulStop)()
	if err := server.Serve(listener); !errors.Is(err, grpc.ErrServerStopped) {
		return err
	}
	return nil
}

// register offers the driver to kubelet. That fails while the proxy is not yet listening, and not every kubelet
// tries the same socket twice, so each failure is followed by a new socket.
func register(ctx context.Context, config Config) error {
	for ctx.Err() == nil {
		attempt, failed := context.WithCancel(ctx)
		server := grpc.NewServer()
		registration.RegisterRegistrationServer(server, registrar{Config: config, failed: failed})
		err := serve(attempt, server, filepath.Join(config.RegistryDir, driverName+"-reg.sock"))
		failed()
		if err != nil {
			return fmt.Errorf("register with kubelet: %w", err)
		}
		select {
		case <-ctx.Done():
		case <-time.After(registerAgainAfter):
		}
	}
	return nil
}

type registrar struct {
	registration.UnimplementedRegistrationServer
	Config
	failed func()
}

func (r registrar) GetInfo(context.Context, *registration.InfoRequest) (*registration.PluginInfo, error) {
	return &registration.PluginInfo{Type: registration.CSIPlugin, Name: driverName, Endpoint: r.RegisterAs, SupportedVersions: []string{"1.0.0"}}, nil
}

func (r registrar) NotifyRegistrationStatus(_ context.Context, status *registration.RegistrationStatus) (*registration.RegistrationStatusResponse, error) {
	if status.GetPluginRegistered() {
		r.Log.Info("registered with kubelet", "socket", r.RegisterAs)
	} else {
		r.Log.Warn("kubelet refused the driver; trying again", "error", status.GetError())
		r.failed()
	}
	return &registration.RegistrationStatusResponse{}, nil
}
