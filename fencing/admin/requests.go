package admin

import (
	"context"

	"golang.org/x/sync/errgroup"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/tools/pager"
)

const (
	pageSize = 2000
	// parallelWrites is how many requests a command that writes many objects has under way.
	parallelWrites = 16
)

// list reads every page of a list of T.
func list[T any, L runtime.Object](ctx context.Context, page func(context.Context, metav1.ListOptions) (L, error), options metav1.ListOptions) ([]*T, error) {
	var items []*T
	options.Limit = pageSize
	pages := pager.New(func(ctx context.Context, options metav1.ListOptions) (runtime.Object, error) {
		return page(ctx, options)
	})
	if err := pages.EachListItem(ctx, options, func(item runtime.Object) error {
		items = append(items, any(item).(*T))
		return nil
	}); err != nil {
		return nil, err
	}
	return items, nil
}

// listInto returns a function for an errgroup, which stores every T in items.
func listInto[T any, L runtime.Object](ctx context.Context, items *[]*T, page func(context.Context, metav1.ListOptions) (L, error)) func() error {
	return func() (err error) {
		*items, err = list[T](ctx, page, metav1.ListOptions{})
		return err
	}
}

func forEach[T any](ctx context.Context, items []T, do func(context.Context, T) error) error {
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(parallelWrites)
	for _, item := range items {
		group.Go(func() error { return do(ctx, item) })
	}
	return group.Wait()
}
