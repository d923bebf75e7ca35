package rig

import "sync"

// Fault stands between a request and its work. It may call carryOut late, or never.
type Fault func(carryOut func() error) error

// Lie answers OK and does nothing.
func Lie(func() error) error { return nil }

// Fail answers err and does nothing.
func Fail(err error) Fault { return func(func() error) error { return err } }

// Pause stops requests at one point, whether or not their callers stay.
type Pause struct {
	// Resume lets them go on.
	Resume func()

	reach            func()
	reached, resumed chan struct{}
}

// NewPause returns a Pause that nothing has reached yet.
func NewPause() *Pause {
	p := &Pause{reached: make(chan struct{}), resumed: make(chan struct{})}
	p.reach, p.Resume = sync.OnceFunc(func() { close(p.reached) }), sync.OnceFunc(func() { close(p.resumed) })
	return p
}

// Reached reports whether a request has come to the pause.
func (p *Pause) Reached() bool {
	select {
	case <-p.reached:
		return true
	default:
		return false
	}
}

// Before is the Fault that pauses with the work still to do.
func (p *Pause) Before(carryOut func() error) error {
	p.reach()
	<-p.resumed
	return carryOut()
}

// After is the Fault that pauses with the work done and not answered.
func (p *Pause) After(carryOut func() error) error {
	err := carryOut()
	return p.Before(func() error { return err })
}

// Script counts requests, and gives each the fault that is set for its kind.
type Script[K comparable] struct {
	mu     sync.Mutex
	faults map[K]Fault
	counts map[K]int
}

// Set applies to every request of this kind from now on. nil lifts it.
func (s *Script[K]) Set(kind K, fault Fault) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.faults == nil {
		s.faults = map[K]Fault{}
	}
	s.faults[kind] = fault
}

// Count returns how many requests of this kind have come.
func (s *Script[K]) Count(kind K) int {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.counts[kind]
}

// Play runs one request.
func (s *Script[K]) Play(kind K, carryOut func() error) error {
	s.mu.Lock()
	if s.counts == nil {
		s.counts = map[K]int{}
	}
	s.counts[kind]++
	fault := s.faults[kind]
	s.mu.Unlock()
	if fault == nil {
		return carryOut()
	}
	return fault(carryOut)
}
