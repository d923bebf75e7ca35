// Package etcd keeps records in etcd, under a key prefix.
//
// A record is the JSON value of PREFIX/records/NAME. A held volume has a copy at PREFIX/held/JOURNAL/NAME,
// written in the same transaction, so that a node can follow its own records without seeing the others.
package etcd

import (
	"context"
	"errors"
	"fmt"

	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/csi-fence/csi-fence/lease"
)

const pageSize = 500

// Store is a lease.Store on an etcd cluster.
type Store struct {
	keys       keyspace
	connection *connection
}

// Get implements lease.Store.
func (s *Store) Get(ctx context.Context, name lease.Name) (lease.Record, error) {
	records, err := s.List(ctx, lease.Filter{Name: name})
	if err != nil || len(records) == 0 {
		return lease.Record{Name: name}, err
	}
	return records[0], nil
}

// List implements lease.Store.
func (s *Store) List(ctx context.Context, filter lease.Filter) ([]lease.Record, error) {
	client, err := s.connection.client(ctx)
	if err != nil {
		return nil, s.failed("read", err)
	}
	records, _, err := s.list(ctx, client, filter)
	return records, err
}

func (s *Store) list(ctx context.Context, client *clientv3.Client, filter lease.Filter) (records []lease.Record, revision int64, err error) {
	from, end := s.keys.span(filter)
	for {
		page, err := client.Get(ctx, from, clientv3.WithRange(end), clientv3.WithLimit(pageSize), clientv3.WithRev(revision))
		if err != nil {
			return nil, 0, s.failed("read", err)
		}
		if revision == 0 {
			revision = page.Header.Revision
		}
		for _, pair := range page.Kvs {
			records = append(records, toRecord(pair))
			from = string(pair.Key) + "\x00"
		}
		if !page.More {
			return records, revision, nil
		}
	}
}

// Swap implements lease.Store.
func (s *Store) Swap(ctx context.Context, next lease.Record) (lease.Revision, error) {
	value, err := toValue(next)
	if err != nil {
		return "", err
	}
	writes := []clientv3.Op{clientv3.OpPut(s.keys.record(next.Name), value)}
	if next.Journal != "" {
		writes = append(writes, clientv3.OpPut(s.keys.held(next.Journal, next.Name), value))
	}
	revision, err := s.commit(ctx, next, writes)
	if err != nil {
		return "", err
	}
	return joinRevision(revision, next.Journal), nil
}

// Delete implements lease.Store.
func (s *Store) Delete(ctx context.Context, name lease.Name, revision lease.Revision) error {
	_, err := s.commit(ctx, lease.Record{Name: name, Revision: revision}, []clientv3.Op{clientv3.OpDelete(s.keys.record(name))})
	return err
}

func (s *Store) commit(ctx context.Context, next lease.Record, writes []clientv3.Op) (int64, error) {
	client, err := s.connection.client(ctx)
	if err != nil {
		return 0, s.failed("write", err)
	}
	expected, lastHolder := splitRevision(next.Revision)
	if lastHolder != "" && lastHolder != next.Journal {
		writes = append(writes, clientv3.OpDelete(s.keys.held(lastHolder, next.Name)))
	}
	unchanged := clientv3.Compare(clientv3.ModRevision(s.keys.record(next.Name)), "=", expected)
	reply, err := client.Txn(ctx).If(unchanged).Then(writes...).Commit()
	switch {
	case err != nil:
		return 0, s.failed("write", err)
	case !reply.Succeeded:
		return 0, s.failed("write", lease.ErrConflict)
	}
	return reply.Header.Revision, nil
}

// Watch implements lease.Store.
func (s *Store) Watch(ctx context.Context, filter lease.Filter, deliver func(lease.Change)) error {
	ctx, cancel := s.connection.untilRedial(ctx)
	defer cancel()
	client, err := s.connection.client(ctx)
	if err != nil {
		return s.failed("watch", err)
	}
	records, revision, err := s.list(ctx, client, filter)
	if err != nil {
		return err
	}
	deliver(lease.Change{Snapshot: true, Records: records})

	// A member that is cut off from the others would keep the watch open and silent.
	ctx = clientv3.WithRequireLeader(ctx)
	from, end := s.keys.span(filter)
	for reply := range client.Watch(ctx, from, clientv3.WithRange(end), clientv3.WithRev(revision+1)) {
		if err := reply.Err(); err != nil {
			return s.failed("watch", err)
		}
		for _, event := range reply.Events {
			record := lease.Record{Name: nameOf(event.Kv)}
			if event.Type == mvccpb.PUT {
				record = toRecord(event.Kv)
			}
			deliver(lease.Change{Records: []lease.Record{record}})
		}
	}
	return s.failed("watch", errors.New("the connection ended"))
}

// Redial implements lease.Store.
func (s *Store) Redial() { s.connection.redial() }

// Close ends the store's connections for good.
func (s *Store) Close() error { return s.connection.close() }

func (s *Store) failed(verb string, err error) error {
	return fmt.Errorf("%s etcd keys under %s: %w", verb, s.keys, err)
}
