package lease

import (
	"context"
	"errors"
)

// Get reads and decodes a record. One that does not exist gives the zero value.
func Get[V Value](ctx context.Context, store Store, name Name) (V, error) {
	r, err := store.Get(ctx, name)
	if err != nil {
		var none V
		return none, err
	}
	return Decode[V](r)
}

// List reads every record of one kind, and sets apart those that are damaged.
func List[V Value](ctx context.Context, store Store) ([]V, []*DamagedError, error) {
	var kind V
	records, err := store.List(ctx, Filter{Kind: kind.Name().Kind()})
	if err != nil {
		return nil, nil, err
	}
	values := make([]V, 0, len(records))
	var damaged []*DamagedError
	for _, r := range records {
		v, err := Decode[V](r)
		if damage, ok := errors.AsType[*DamagedError](err); ok {
			damaged = append(damaged, damage)
			continue
		}
		values = append(values, v)
	}
	return values, damaged, nil
}

// Put writes next if the record has not changed since next was read, and returns it with its new revision.
func Put[V Value](ctx context.Context, store Store, next V) (V, error) {
	r, err := Encode(next)
	if err != nil {
		return next, err
	}
	revision, err := store.Swap(ctx, r)
	if err == nil {
		setRevision(&next, revision)
	}
	return next, err
}

// Update reads a record, applies edit and writes it, from the start again if somebody else wrote in between.
// An error from edit ends it with nothing written. For a record that does not exist, edit has to set the key that gives name.
func Update[V Value](ctx context.Context, store Store, name Name, edit func(*V) error) (V, error) {
	for {
		v, err := Get[V](ctx, store, name)
		if err == nil {
			err = edit(&v)
		}
		if err != nil {
			return v, err
		}
		if v, err = Put(ctx, store, v); !errors.Is(err, ErrConflict) {
			return v, err
		}
	}
}
