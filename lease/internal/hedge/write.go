package hedge

import (
	"context"
	"errors"
	"maps"
	"slices"
	"time"

	"github.com/csi-fence/csi-fence/lease"
)

var errUnknown = errors.New("a server did not answer, and the record has changed since: the write may or may not have taken effect")

// Swap is Call for a compare-and-swap that writes next. At most one attempt can land, and the others then meet
// a conflict of its making. So a conflict is reported only if every attempt met one; otherwise the record is read back.
func Swap[C any](ctx context.Context, p *Pool[C], store lease.Store, next lease.Record, swap Attempt[C, lease.Revision]) (lease.Revision, error) {
	return write(ctx, p, swap, func(ctx context.Context) (lease.Revision, bool) {
		stored, err := store.Get(ctx, next.Name)
		return stored.Revision, err == nil && stored.Exists() &&
			stored.Holder == next.Holder && stored.Journal == next.Journal && maps.Equal(stored.Fields, next.Fields)
	})
}

// Delete is Swap for the removal of a record.
func Delete[C any](ctx context.Context, p *Pool[C], store lease.Store, name lease.Name, remove func(context.Context, C) error) error {
	attempt := func(ctx context.Context, client C) (lease.Revision, error) { return "", remove(ctx, client) }
	_, err := write(ctx, p, attempt, func(ctx context.Context) (lease.Revision, bool) {
		stored, err := store.Get(ctx, name)
		return "", err == nil && !stored.Exists()
	})
	return err
}

func write[C any](ctx context.Context, p *Pool[C], attempt Attempt[C, lease.Revision], landed func(context.Context) (lease.Revision, bool)) (lease.Revision, error) {
	r := newRace(p, attempt)
	defer r.endAllBut(-1)
	first := r.run(ctx)
	if !isConflict(first.err) || allConflicted(r) {
		return first.value, first.err
	}
	if revision, ok := landed(ctx); ok {
		return revision, nil
	}
	// The other attempts can still tell, if their servers are only slow.
	for giveUp := time.After(2 * p.patience(ctx)); r.running() > 0; {
		select {
		case <-giveUp:
			return "", errUnknown
		case late := <-r.outcomes:
			if r.errs = append(r.errs, late.err); late.err == nil {
				return late.value, nil
			}
		}
	}
	if allConflicted(r) {
		return "", first.err
	}
	return "", errUnknown
}

func isConflict(err error) bool { return errors.Is(err, lease.ErrConflict) }

func allConflicted[C any](r *race[C, lease.Revision]) bool {
	return r.running() == 0 && !slices.ContainsFunc(r.errs, func(err error) bool { return !isConflict(err) })
}
