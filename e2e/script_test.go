//go:build e2e

package e2e

import (
	"sync"
	"testing"
	"time"
)

// A script runs scenarios side by side on one cluster, and lets them share faults, which are slow and hit everybody.
type script struct {
	t         *testing.T
	moments   []*moment
	scenarios sync.WaitGroup
}

// A moment is something that happens once, when every scenario is waiting for it, is waiting for a later one, or has ended.
type moment struct {
	index    int
	name     string
	act      func()
	arrivals sync.WaitGroup
	over     chan struct{}
	// at is when act began. It stays zero if the script failed first.
	at time.Time
}

// A scenario is one subtest of a script.
type scenario struct {
	*testing.T
	script *script
	passed int
}

// at adds the next moment. All moments come before the first scenario.
func (s *script) at(name string, act func()) *moment {
	m := &moment{index: len(s.moments), name: name, act: act, over: make(chan struct{})}
	s.moments = append(s.moments, m)
	return m
}

func (s *script) run(name string, play func(*scenario)) {
	for _, m := range s.moments {
		m.arrivals.Add(1)
	}
	s.scenarios.Go(func() {
		sc := &scenario{script: s}
		defer sc.arrive(len(s.moments))
		s.t.Run(name, func(t *testing.T) {
			sc.T = t
			play(sc)
		})
	})
}

// play acts out the moments, and returns when every scenario has ended.
func (s *script) play() {
	next := 0
	defer func() {
		for _, m := range s.moments[next:] {
			close(m.over)
		}
		s.scenarios.Wait()
	}()
	for _, m := range s.moments {
		m.arrivals.Wait()
		began := time.Now()
		s.t.Logf("%s: %s", began.Format("15:04:05.000"), m.name)
		m.act()
		m.at = began
		close(m.over)
		next++
	}
}

func (sc *scenario) arrive(upTo int) {
	for ; sc.passed < upTo; sc.passed++ {
		sc.script.moments[sc.passed].arrivals.Done()
	}
}

// await returns once the moment has happened.
func (sc *scenario) await(m *moment) {
	sc.Helper()
	sc.arrive(m.index + 1)
	if <-m.over; m.at.IsZero() {
		sc.Fatalf("the script failed before %q", m.name)
	}
}
