// Package mirror copies each verdict onto its claim, and each token onto its pod, for people who may not read the store.
// Nothing in csi-fence decides anything by these annotations.
package mirror

import (
	"context"
	"errors"
	"log/slog"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/informers"
	"k8s.io/client-go/kubernetes"
	corelisters "k8s.io/client-go/listers/core/v1"

	"github.com/csi-fence/csi-fence/fencing/internal/records"
	"github.com/csi-fence/csi-fence/fencing/internal/verdict"
)

const (
	shortestPause = 250 * time.Millisecond
	// restFactor keeps looking for changes to a twentieth of a core, however many claims there are.
	restFactor = 20
	// batchSize keeps a backlog of claims from holding up a pod's token.
	batchSize    = 100
	retryPause   = 30 * time.Second
	patchTimeout = 10 * time.Second
)

type mirror struct {
	client      kubernetes.Interface
	log         *slog.Logger
	cache       *records.Cache
	coverage    *Coverage
	claims      corelisters.PersistentVolumeClaimLister
	pods        corelisters.PodLister
	nodes       corelisters.NodeLister
	readStorage func(*verdict.Facts) error
	readWindows func(*verdict.Facts) error
	heartbeats  verdict.Heartbeats
	attempts    map[types.UID]attempt
}

// attempt is a patch that the informer does not show, because it lags or because the patch failed.
type attempt struct {
	resourceVersion string
	at              time.Time
}

// Run keeps the mirror up to date until ctx ends. It writes only what has changed.
func Run(ctx context.Context, client kubernetes.Interface, factory informers.SharedInformerFactory, cache *records.Cache, coverage *Coverage, log *slog.Logger) {
	defer coverage.latest.Store(nil)
	m := &mirror{
		client: client, log: log, cache: cache, coverage: coverage, readStorage: verdict.StorageFrom(factory), readWindows: verdict.WindowsFrom(factory),
		claims: factory.Core().V1().PersistentVolumeClaims().Lister(), pods: factory.Core().V1().Pods().Lister(), nodes: factory.Core().V1().Nodes().Lister(),
	}
	factory.Start(ctx.Done())
	factory.WaitForCacheSync(ctx.Done())
	for ctx.Err() == nil {
		started := time.Now()
		edits, err := m.plan(started)
		if err != nil {
			log.Error("cannot work out the mirror", "error", err)
		}
		pause := max(shortestPause, restFactor*time.Since(started))
		if backlog := m.apply(ctx, edits); backlog {
			pause = 0
		}
		select {
		case <-ctx.Done():
		case <-time.After(pause):
		}
	}
}

func (m *mirror) plan(now time.Time) ([]Edit, error) {
	snapshot, synced := m.cache.Snapshot()
	if !synced {
		return nil, nil
	}
	facts := verdict.Facts{Records: snapshot, Silent: m.heartbeats.Silent}
	claims, claimsErr := m.claims.List(labels.Everything())
	pods, podsErr := m.pods.List(labels.Everything())
	nodes, nodesErr := m.nodes.List(labels.Everything())
	if err := errors.Join(claimsErr, podsErr, nodesErr, m.readStorage(&facts), m.readWindows(&facts)); err != nil {
		return nil, err
	}
	m.heartbeats.Observe(snapshot.Nodes, now, now)
	facts.Records.Nodes = slices.Clone(snapshot.Nodes)
	for i, n := range facts.Records.Nodes {
		// A proxy that has only just stopped is most likely restarting, which is not worth two writes to every claim.
		if n.Stopped = false; m.heartbeats.Live(n) {
			facts.Records.Nodes[i] = n
		}
	}
	bound := slices.DeleteFunc(slices.Clone(claims), func(c *corev1.PersistentVolumeClaim) bool { return c.Spec.VolumeName == "" })
	judged := cover(facts, bound)
	if adjusted, differs := asNodesStand(facts, nodes, pods); differs {
		m.coverage.latest.Store(cover(adjusted, bound))
	} else {
		m.coverage.latest.Store(judged)
	}
	if len(snapshot.Nodes) == 0 {
		// Nothing is wrapped. This is also what lets a cleanup last while the controller still runs.
		return Removal(claims, pods), nil
	}
	return reflection(bound, judged.claims, pods)
}

// apply makes one batch of the edits, and reports whether more are due.
func (m *mirror) apply(ctx context.Context, edits []Edit) (backlog bool) {
	attempts := map[types.UID]attempt{}
	var tried, failed int
	var lastErr error
	for _, edit := range edits {
		uid, version := edit.object.GetUID(), edit.object.GetResourceVersion()
		switch last := m.attempts[uid]; {
		case last.resourceVersion == version && time.Since(last.at) < retryPause:
			attempts[uid] = last
		case tried == batchSize:
			backlog = true
		default:
			patchCtx, cancel := context.WithTimeout(ctx, patchTimeout)
			if err := edit.Apply(patchCtx, m.client); err != nil {
				failed, lastErr = failed+1, err
			}
			cancel()
			tried, attempts[uid] = tried+1, attempt{resourceVersion: version, at: time.Now()}
		}
	}
	m.attempts = attempts
	if failed > 0 && ctx.Err() == nil {
		m.log.Warn("cannot update the mirror; it will be tried again", "objects", failed, "error", lastErr)
	}
	return backlog && failed < tried
}
