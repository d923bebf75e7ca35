package etcd

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/csi-fence/csi-fence/lease/internal/hedge"
)

const (
	compactionInterval = 5 * time.Minute
	compactionTimeout  = 30 * time.Second
)

// retention is counted in revisions, which needs no clock and no shared state, and bounds the space at any rate of writes.
type retention struct {
	// keep is what a compaction leaves. The next is due at twice as much, so of many processes only one finds work to do.
	keep int64
	// warnAt is a history so long that nobody seems to compact it.
	warnAt int64
}

// At about 600 bytes for a heartbeat, these are 12 MB and 300 MB of etcd's default 2 GiB.
var defaultRetention = retention{keep: 20_000, warnAt: 500_000}

var errNotOurs = errors.New("csi-fence compacts only an etcd that has no keys but its own, and only with the root role if etcd has users")

// KeepCompacted discards old revisions until ctx ends, since heartbeats would fill an etcd that nobody compacts.
// Compaction acts on every key, so it leaves an etcd alone that others may use, and warns if its history grows long.
func (s *Store) KeepCompacted(ctx context.Context, log *slog.Logger) {
	for ctx.Err() == nil {
		round, cancel := context.WithTimeout(ctx, compactionTimeout)
		revision, err := s.compact(round, defaultRetention)
		cancel()
		if revision != 0 {
			log.Info("compacted etcd", "revision", revision)
		} else if err != nil && ctx.Err() == nil {
			log.Warn("cannot compact etcd", "error", err)
		}
		select {
		case <-ctx.Done():
		case <-time.After(compactionInterval):
		}
	}
}

// compact returns the revision up to which it has compacted, or 0.
func (s *Store) compact(ctx context.Context, policy retention) (int64, error) {
	now, err := s.get(ctx, string(s.keys), clientv3.WithCountOnly())
	if err != nil {
		return 0, err
	}
	latest := now.Header.Revision
	if due, err := s.remembers(ctx, latest-2*policy.keep); err != nil || !due {
		return 0, err
	}
	switch err := s.compactIfOurs(ctx, latest-policy.keep); {
	case err == nil:
		return latest - policy.keep, nil
	case errors.Is(err, rpctypes.ErrCompacted):
		return 0, nil // Another process was quicker.
	case !errors.Is(err, errNotOurs) && !errors.Is(err, rpctypes.ErrPermissionDenied):
		return 0, err
	}
	if long, err := s.keepsMoreThan(ctx, policy.warnAt); err != nil || !long {
		return 0, err
	}
	return 0, fmt.Errorf("etcd keeps more than %d old revisions, and will refuse all writes once it is full: "+
		"start its members with --auto-compaction-retention=1h (%w)", policy.warnAt, errNotOurs)
}

// Uncompacted reports whether etcd keeps so many old revisions that nobody seems to compact it.
func (s *Store) Uncompacted(ctx context.Context) (bool, error) {
	return s.keepsMoreThan(ctx, defaultRetention.warnAt)
}

func (s *Store) keepsMoreThan(ctx context.Context, revisions int64) (bool, error) {
	now, err := s.get(ctx, string(s.keys), clientv3.WithCountOnly())
	if err != nil {
		return false, err
	}
	return s.remembers(ctx, now.Header.Revision-revisions)
}

func (s *Store) remembers(ctx context.Context, revision int64) (bool, error) {
	if revision < 1 {
		return false, nil
	}
	_, err := s.get(ctx, string(s.keys), clientv3.WithCountOnly(), clientv3.WithRev(revision))
	if errors.Is(err, rpctypes.ErrCompacted) {
		return false, nil
	}
	return err == nil, err
}

func (s *Store) compactIfOurs(ctx context.Context, revision int64) error {
	const noBound = "\x00"
	for from, end := range map[string]string{noBound: string(s.keys), clientv3.GetPrefixRangeEnd(string(s.keys)): noBound} {
		others, err := s.get(ctx, from, clientv3.WithRange(end), clientv3.WithCountOnly())
		if err != nil {
			return err
		}
		if others.Count > 0 {
			return errNotOurs
		}
	}
	_, release, err := hedge.Once(ctx, s.pool, withLeader(func(ctx context.Context, client *clientv3.Client) (*clientv3.CompactResponse, error) {
		return client.Compact(ctx, revision)
	}))
	release()
	return err
}
