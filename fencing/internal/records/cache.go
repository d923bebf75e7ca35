// Package records keeps a decoded copy of the whole store, for the controller and for commands that watch.
package records

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"slices"
	"sync"

	"github.com/csi-fence/csi-fence/lease"
)

// Snapshot is the store as last seen. It may lag, so every write that rests on it is a compare-and-swap.
// Its slices are sorted by name and shared: do not change them.
type Snapshot struct {
	Volumes []lease.Volume
	Nodes   []lease.Node
	Cluster lease.Cluster
	Damaged []*lease.DamagedError
}

// Cache follows every record.
type Cache struct {
	volumes table[lease.Volume]
	nodes   table[lease.Node]
	cluster table[lease.Cluster]
}

// Run follows the store until ctx ends. It calls changed after each change, and broke when a watch breaks.
func (c *Cache) Run(ctx context.Context, store lease.Store, changed func(), broke func(error)) {
	var followers sync.WaitGroup
	follow := func(filter lease.Filter, apply func(lease.Change)) {
		followers.Go(func() {
			lease.Follow(ctx, store, filter, func(change lease.Change) { apply(change); changed() }, broke)
		})
	}
	follow(lease.Filter{Kind: lease.KindVolume}, c.volumes.apply)
	follow(lease.Filter{Kind: lease.KindNode}, c.nodes.apply)
	follow(lease.Filter{Name: lease.ClusterName}, c.cluster.apply)
	followers.Wait()
}

// Snapshot returns the records, and whether every kind has been listed yet.
func (c *Cache) Snapshot() (s Snapshot, synced bool) {
	volumes, damagedVolumes, haveVolumes := c.volumes.read()
	nodes, damagedNodes, haveNodes := c.nodes.read()
	clusters, damagedCluster, haveCluster := c.cluster.read()
	s = Snapshot{Volumes: volumes, Nodes: nodes, Damaged: slices.Concat(damagedCluster, damagedNodes, damagedVolumes)}
	if len(clusters) > 0 {
		s.Cluster = clusters[0]
	}
	return s, haveVolumes && haveNodes && haveCluster
}

// Volume returns the record so named, or the zero value.
func (c *Cache) Volume(name lease.Name) lease.Volume {
	c.volumes.mu.Lock()
	defer c.volumes.mu.Unlock()
	return c.volumes.values[name]
}

type table[V lease.Value] struct {
	mu      sync.Mutex
	values  map[lease.Name]V
	damaged map[lease.Name]*lease.DamagedError
	sorted  []V // nil after a change
}

func (t *table[V]) apply(change lease.Change) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if change.Snapshot {
		t.values, t.damaged = map[lease.Name]V{}, map[lease.Name]*lease.DamagedError{}
	}
	t.sorted = nil
	for _, r := range change.Records {
		delete(t.values, r.Name)
		delete(t.damaged, r.Name)
		v, err := lease.Decode[V](r)
		if damage, ok := errors.AsType[*lease.DamagedError](err); ok {
			t.damaged[r.Name] = damage
		} else if r.Exists() {
			t.values[r.Name] = v
		}
	}
}

func (t *table[V]) read() (values []V, damaged []*lease.DamagedError, synced bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.sorted == nil {
		for _, name := range slices.Sorted(maps.Keys(t.values)) {
			t.sorted = append(t.sorted, t.values[name])
		}
	}
	damaged = slices.SortedFunc(maps.Values(t.damaged), func(a, b *lease.DamagedError) int { return cmp.Compare(a.Name, b.Name) })
	return t.sorted, damaged, t.values != nil
}
