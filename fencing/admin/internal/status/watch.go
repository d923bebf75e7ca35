package status

import (
	"context"
	"reflect"
	"slices"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/client-go/informers"

	"github.com/csi-fence/csi-fence/fencing/admin/internal/client"
	"github.com/csi-fence/csi-fence/fencing/admin/internal/leader"
	"github.com/csi-fence/csi-fence/fencing/admin/internal/poll"
	"github.com/csi-fence/csi-fence/fencing/internal/records"
	"github.com/csi-fence/csi-fence/fencing/internal/verdict"
	"github.com/csi-fence/csi-fence/lease"
)

const controllerEvery = 5 * time.Second

// Watch implements admin.Client.Watch.
func Watch(ctx context.Context, c *client.Client, selection Selection, deliver func(Result) error) error {
	s, err := Read(ctx, c, selection)
	if err != nil {
		return err
	}
	last := s.result()
	if err := deliver(last); err != nil {
		return err
	}
	var watchers sync.WaitGroup
	defer watchers.Wait()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	refreshers := startWatches(ctx, c, s, &watchers)
	for ticker := time.NewTicker(poll.Interval); ; {
		select {
		case <-ctx.Done():
			return nil
		case <-ticker.C:
		}
		for _, refresh := range refreshers {
			if err := refresh(); err != nil {
				return err
			}
		}
		next := s.result()
		if changed := append(changedClaims(last.Claims, next.Claims), s.departed(last.Claims, next.Claims)...); len(changed) > 0 {
			if err := deliver(Result{Source: next.Source, Claims: changed}); err != nil {
				return err
			}
		}
		last = next
	}
}

// startWatches watches the parts of s that could be read, and returns the functions that bring them up to date.
func startWatches(ctx context.Context, c *client.Client, s *Survey, watchers *sync.WaitGroup) (refreshers []func() error) {
	start := func(factory informers.SharedInformerFactory) {
		factory.Start(ctx.Done())
		factory.WaitForCacheSync(ctx.Done())
		watchers.Go(func() { <-ctx.Done(); factory.Shutdown() })
	}
	if s.recordsErr == nil {
		var cache records.Cache
		watchers.Go(func() {
			cache.Run(ctx, c.Store, func() {}, func(err error) { c.Progress("the store's watch broke, so rows may be late: " + err.Error()) })
		})
		refreshers = append(refreshers, func() error {
			if snapshot, synced := cache.Snapshot(); synced {
				s.Facts.Records = snapshot
			}
			return nil
		})
	}
	looked := time.Now()
	refreshers = append(refreshers, func() error {
		if time.Since(looked) >= controllerEvery {
			s.Facts.NoController, looked = leader.Look(ctx, c).State.IsDown(), time.Now()
		}
		return nil
	})
	if s.PVCsErr == nil {
		factory := informers.NewSharedInformerFactoryWithOptions(c.Kube, 0,
			informers.WithNamespace(s.selection.Namespace), informers.WithTweakListOptions(s.selection.narrow))
		claims := factory.Core().V1().PersistentVolumeClaims().Lister()
		start(factory)
		refreshers = append(refreshers, func() (err error) { s.PVCs, err = claims.List(labels.Everything()); return err })
	}
	if s.Source() == FromCluster {
		factory := informers.NewSharedInformerFactory(c.Kube, 0)
		readStorage := verdict.StorageFrom(factory)
		start(factory)
		refreshers = append(refreshers, func() error { return readStorage(&s.Facts) })
	}
	if s.Source() == FromCluster && s.nodesErr == nil {
		factory := informers.NewSharedInformerFactoryWithOptions(c.Kube, 0, informers.WithTweakListOptions(selectWindows))
		readWindows := verdict.WindowsFrom(factory)
		start(factory)
		refreshers = append(refreshers, func() error { return readWindows(&s.Facts) })
	}
	return refreshers
}

func changedClaims(before, after []verdict.Claim) []verdict.Claim {
	type key struct {
		claim  lease.Ref
		record lease.Name
	}
	old := make(map[key]verdict.Claim, len(before))
	for _, c := range before {
		old[key{c.Ref, c.Record}] = c
	}
	var changed []verdict.Claim
	for _, c := range after {
		if !reflect.DeepEqual(old[key{c.Ref, c.Record}], c) {
			changed = append(changed, c)
		}
	}
	return changed
}

// departed returns a last word on each claim that is no longer among those selected.
func (s *Survey) departed(before, after []verdict.Claim) (gone []verdict.Claim) {
	names, records := map[lease.Ref]bool{}, map[lease.Name]bool{}
	for _, c := range after {
		names[c.Ref], records[c.Record] = c.Name != "", c.Record != ""
	}
	for _, c := range before {
		if names[c.Ref] || c.Name == "" && records[c.Record] {
			continue
		}
		last := verdict.Claim{Ref: c.Ref, PV: c.PV, Driver: c.Driver, VolumeID: c.VolumeID, Record: c.Record, Verdict: verdict.Unknown, Why: "deleted", Deleted: true}
		if slices.ContainsFunc(s.PVCs, func(pvc *corev1.PersistentVolumeClaim) bool {
			return pvc.Namespace == c.Namespace && pvc.Name == c.Name
		}) {
			last.Why, last.Deleted = "no longer on node "+s.selection.Node, false
		}
		gone = append(gone, last)
	}
	return gone
}
