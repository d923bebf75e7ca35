package agent

import (
	"context"
	"sync"
	"time"
)

// background runs a task that ends with the agent, and reports whether it was in time for that.
func (a *Agent) background(task func(context.Context)) bool {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.life.Err() != nil {
		return false
	}
	a.tasks.Go(func() { task(a.life) })
	return true
}

func (a *Agent) endTasks() {
	a.mu.Lock()
	a.endLife()
	a.mu.Unlock()
	a.tasks.Wait()
}

// complainer returns a function that logs an error at most once a minute, since an outage repeats it far more often.
func (a *Agent) complainer(message string) func(error) {
	var mu sync.Mutex
	var last time.Time
	return func(err error) {
		mu.Lock()
		defer mu.Unlock()
		if time.Since(last) >= time.Minute {
			last = time.Now()
			a.log.Warn(message, "error", err)
		}
	}
}

// pause reports whether d passed before ctx ended.
func pause(ctx context.Context, d time.Duration) bool { return pauseUntil(ctx, d, nil) }

// pauseUntil is a pause that wake can cut short.
func pauseUntil(ctx context.Context, d time.Duration, wake <-chan struct{}) bool {
	timer := time.NewTimer(d)
	defer timer.Stop()
	select {
	case <-ctx.Done():
	case <-timer.C:
	case <-wake:
	}
	return ctx.Err() == nil
}

func nudge(wake chan<- struct{}) {
	select {
	case wake <- struct{}{}:
	default:
	}
}

func closed(signal <-chan struct{}) bool {
	select {
	case <-signal:
		return true
	default:
		return false
	}
}
