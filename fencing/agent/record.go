package agent

import (
	"context"
	"errors"

	"github.com/csi-fence/csi-fence/fencing/internal/cluster"
	"github.com/csi-fence/csi-fence/lease"
)

// recordView is a volume's record as last read or written. A stale view can cost a conflict, and never safety.
type recordView struct {
	lease.Volume
	current bool
	// watched is the revision that the watch last showed, if it has shown one since the last read.
	// It is empty for a record that is not this node's.
	watched *lease.Revision
	// suspect is set while the node's own record lists the volume as lost, until the volume's has been read.
	suspect bool
}

// freshness is when the view may stand in for a read.
type freshness bool

const (
	// mustBeMine is for a new mount: only this node's own records are watched.
	mustBeMine freshness = true
	mayBeAny   freshness = false
)

// readRecord returns the volume's record. The caller holds the record's lock.
func (a *Agent) readRecord(ctx context.Context, v *volume, need freshness) (r lease.Volume, err error) {
	var view recordView
	v.locked(func() {
		view = v.record
		v.record.watched, v.record.current = nil, true
	})
	expected, mine := lease.Revision(""), view.HeldBy(a.key.Journal)
	if mine {
		expected = view.Revision
	}
	if view.current && (view.watched == nil || *view.watched == expected) && (mine || need == mayBeAny) {
		return view.Volume, nil
	}

	ctx, cancel := context.WithTimeout(ctx, storeTimeout)
	defer cancel()
	r, err = lease.Get[lease.Volume](ctx, a.store, v.name)
	return r, v.learn(r, err)
}

// writeRecord is a compare-and-swap. The caller holds the record's lock.
func (a *Agent) writeRecord(ctx context.Context, v *volume, next lease.Volume) (lease.Volume, error) {
	ctx, cancel := context.WithTimeout(ctx, storeTimeout)
	defer cancel()
	var last *lease.Release
	v.locked(func() { last = v.record.LastRelease })
	next, err := lease.Put(ctx, a.store, next)
	if release := next.LastRelease; err == nil && release != last {
		a.metrics.releases.WithLabelValues(string(release.Evidence)).Inc()
		a.log.Info("released", "volume", next.Subject.String(), "pod", release.Writer.String(), "token", release.Token, "evidence", release.Evidence)
		a.cluster.Announce(cluster.ReleasedEvent(next))
	}
	return next, v.learn(next, err)
}

// learn brings the view up to date with the outcome of a read or a write.
func (v *volume) learn(r lease.Volume, err error) error {
	v.mu.Lock()
	defer v.mu.Unlock()
	if err == nil {
		v.record.Volume = r
		return nil
	}
	v.record.current = false
	if errors.Is(err, lease.ErrConflict) || isDamage(err) {
		return err
	}
	return storeError{err}
}

// doubtRecord has the record read again, and acted on.
func (a *Agent) doubtRecord(v *volume) {
	v.mu.overtake(func() { v.record.current = false })
	a.wakeTender(v)
}

// followOwnRecords finds what others do to this node's records, and writes of its own that landed late.
func (a *Agent) followOwnRecords(ctx context.Context) {
	saw := func(v *volume, revision lease.Revision) {
		v.locked(func() { v.record.watched = &revision })
		a.wakeTender(v)
	}
	lease.Follow(ctx, a.store, lease.Filter{Journal: a.key.Journal}, func(change lease.Change) {
		listed := map[lease.Name]bool{}
		for _, r := range change.Records {
			listed[r.Name] = true
			v := a.use(r.Name)
			saw(v, r.Revision)
			a.done(v)
		}
		if change.Snapshot {
			a.eachVolume(func(v *volume) {
				if !listed[v.name] {
					saw(v, "")
				}
			})
		}
	}, a.complainer("cannot follow this node's records"))
}
