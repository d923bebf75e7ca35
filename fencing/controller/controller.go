// Package controller releases the volumes of lost nodes on evidence, and brings their workloads back elsewhere.
//
// The gate works without it. Two controllers that both believe they lead can repeat each other's steps,
// and cannot cause two writers: leader election only saves work.
package controller

import (
	"cmp"
	"context"
	"crypto/rand"
	"log/slog"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/tools/leaderelection"
	"k8s.io/client-go/tools/leaderelection/resourcelock"

	"github.com/csi-fence/csi-fence/fencing/internal/cluster"
	"github.com/csi-fence/csi-fence/fencing/internal/control"
	"github.com/csi-fence/csi-fence/fencing/internal/mirror"
	"github.com/csi-fence/csi-fence/fencing/internal/rules"
	"github.com/csi-fence/csi-fence/lease"
)

// DefaultDetachAfter allows kubelet, which sends a heartbeat every 10 s, to miss one.
const DefaultDetachAfter = 20 * time.Second

// Config is what a controller needs.
type Config struct {
	Store      lease.Store
	Kubernetes kubernetes.Interface
	// Namespace has the Lease of the leader election.
	Namespace string
	// TrustOutOfService takes the out-of-service taint on a silent node as evidence.
	TrustOutOfService bool
	// TrustNodeDeletion takes the deletion of a silent Node as evidence.
	TrustNodeDeletion bool
	// DetachAfter is how long a node's proxy and kubelet must both be silent before its volumes with lease.FailoverDetach
	// are detached. Zero means DefaultDetachAfter.
	DetachAfter time.Duration
	Log         *slog.Logger
	Metrics     prometheus.Registerer
}

// Run watches until ctx ends, and acts while it leads. A controller that loses the lead stands by again.
func Run(ctx context.Context, config Config) error {
	var tasks sync.WaitGroup
	defer tasks.Wait()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()

	watched := watchCluster(ctx, config.Kubernetes)
	var terms atomic.Int32
	started := time.Now()
	engine := control.New(control.Config{
		Store: config.Store,
		Kubernetes: api{
			client: config.Kubernetes, view: watched.view, kubelet: watchKubelets(ctx, config.Kubernetes),
			announce: cluster.NewEvents(ctx, config.Kubernetes, "").Announce,
		},
		DetachAfter: cmp.Or(config.DetachAfter, DefaultDetachAfter),
		Trust:       rules.Trust{OutOfService: config.TrustOutOfService, NodeDeletion: config.TrustNodeDeletion},
		Leading:     func() bool { return terms.Load() > 0 },
		Now:         func() rules.Instant { return rules.Instant(time.Since(started)) },
		WallClock:   time.Now, Log: config.Log, Metrics: config.Metrics,
	})
	tasks.Go(func() { engine.Run(ctx) })
	coverage := &mirror.Coverage{}
	if config.Metrics != nil {
		config.Metrics.MustRegister(coverage)
	}

	return elect(ctx, config, func(term context.Context) {
		config.Log.Info("leading")
		terms.Add(1)
		context.AfterFunc(term, func() { terms.Add(-1) })
		mirror.Run(term, config.Kubernetes, watched.factory, &engine.Records, coverage, config.Log)
	})
}

func elect(ctx context.Context, config Config, lead func(term context.Context)) error {
	host, err := os.Hostname()
	if err != nil {
		return err
	}
	for ctx.Err() == nil {
		config.Log.Info("standing by")
		elector, err := leaderelection.NewLeaderElector(leaderelection.LeaderElectionConfig{
			Lock: &resourcelock.LeaseLock{
				LeaseMeta:  metav1.ObjectMeta{Namespace: config.Namespace, Name: cluster.ElectionLease},
				Client:     config.Kubernetes.CoordinationV1(),
				LockConfig: resourcelock.ResourceLockConfig{Identity: host + "_" + rand.Text()[:8]},
			},
			// Well inside the default promise, so that a leader on the lost node costs the failover nothing.
			LeaseDuration: 10 * time.Second, RenewDeadline: 7 * time.Second, RetryPeriod: 2 * time.Second,
			ReleaseOnCancel: true,
			Callbacks:       leaderelection.LeaderCallbacks{OnStartedLeading: lead, OnStoppedLeading: func() {}},
		})
		if err != nil {
			return err
		}
		elector.Run(ctx)
	}
	return nil
}
