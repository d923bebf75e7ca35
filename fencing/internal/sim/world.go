// Package sim runs the shipped agent and controller in a model of a cluster, and judges what they do to its volumes.
//
// It is for tests, and runs inside testing/synctest, where time is virtual. The model is callbacks under one lock,
// which is never held across a call into the agent or the controller. See docs/simulation.md.
package sim

import (
	"context"
	"fmt"
	"math/rand/v2"
	"sync"
	"time"

	"github.com/csi-fence/csi-fence/lease"
)

const driverName = "sim.csi-fence.io"

// world is one schedule's cluster.
type world struct {
	sync.Mutex
	ctx      context.Context
	seed     uint64
	began    time.Time
	newAgent NewAgent
	terms    lease.Promise

	store      store
	api        api
	mesh       mesh
	nodes      []*node
	volumes    []*volume
	controller controller

	// failovers are drawn from for a random volume. ignoreTaints has pods land on a node that a volume was detached from.
	failovers    []lease.Failover
	ignoreTaints bool
	hungAttacher outage
	// sizes are drawn from for a random cluster, which gets settling more time before its first fault.
	sizes    []int
	settling time.Duration
	// takesTurns lets proxies replay a stage, know each other's claims and hear of edits. Without it they act as after a restart,
	// with volumes of several drivers. moreWorkloads are added to a random cluster's.
	takesTurns    bool
	moreWorkloads int
	// onHeartbeat lets a script strike as one lands.
	onHeartbeat func(lease.Node)

	// readOnlyStore refuses every write. noRights refuses all that a proxy asks, and ends no watch.
	readOnlyStore, noRights outage
	// storeAway is any fault that keeps all nodes from the store, and leaderOutOfTouch any fault of the controller's link.
	storeAway, leaderOutOfTouch trouble

	// faults counts those that have begun and not ended.
	faults   int
	ambushes []*ambush
	verbose  bool
	only     string
	outcome  Outcome
}

// Outcome is what became of a schedule.
type Outcome struct {
	// Violation is the first guarantee that was broken, or empty.
	Violation string
	// Trace ends at the violation.
	Trace []Event
	// Reached counts the situations that came about, so that a run which tests little can be told from a good one.
	Reached map[Situation]int
}

// Event is one line of a trace.
type Event struct {
	At     time.Duration
	format string
	args   []any
}

func (e Event) String() string {
	return fmt.Sprintf("%8.3f  ", e.At.Seconds()) + fmt.Sprintf(e.format, e.args...)
}

func (w *world) now() time.Duration { return time.Since(w.began) }

// tracef formats nothing until the trace is printed, so its arguments must not change.
func (w *world) tracef(format string, args ...any) {
	if w.outcome.Violation == "" && w.ctx.Err() == nil {
		w.outcome.Trace = append(w.outcome.Trace, Event{w.now(), format, args})
	}
}

func (w *world) do(change func()) {
	w.Lock()
	defer w.Unlock()
	change()
}

// after runs a change later, unless the schedule is over by then.
func (w *world) after(d time.Duration, change func()) {
	time.AfterFunc(d, func() {
		w.Lock()
		defer w.Unlock()
		if w.ctx.Err() == nil {
			change()
		}
	})
}

// await starts something in the model, and blocks until that replies or ctx ends.
func (w *world) await(ctx context.Context, start func(reply func(error))) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	replies := make(chan error, 1)
	w.do(func() { start(func(err error) { replies <- err }) })
	select {
	case err := <-replies:
		return err
	case <-ctx.Done():
		return ctx.Err()
	}
}

// dice are random numbers for one purpose.
type dice struct{ rand.PCG }

// dice depend on the seed, the virtual time and the labels alone, and so not on which goroutine came first.
func (w *world) dice(labels ...string) *dice {
	const prime = 1099511628211
	hash := uint64(w.now())
	for _, label := range labels {
		for i := range len(label) {
			hash = (hash ^ uint64(label[i])) * prime
		}
		hash = (hash + 1) * prime
	}
	var d dice
	d.Seed(w.seed, hash)
	return &d
}

func (d *dice) below(n int) int { return int(d.Uint64() % uint64(n)) }

func (d *dice) oneIn(n int) bool { return d.below(n) == 0 }

// upTo has nanoseconds, so that two delays hardly ever end in the same instant.
func (d *dice) upTo(limit time.Duration) time.Duration {
	return 1 + time.Duration(d.Uint64()%uint64(limit))
}

// towards is upTo, and half of the time close to the limit, where margins are thinnest.
func (d *dice) towards(limit time.Duration) time.Duration {
	return pick(d, d.upTo(limit), limit-d.upTo(limit/8))
}

func pick[T any](d *dice, choices ...T) T { return choices[d.below(len(choices))] }

// outage is a part that can be away, for several reasons at once, and what waits for it.
type outage struct {
	reasons int
	waiting []func()
}

func (o *outage) on() bool { return o.reasons > 0 }

// whenOver runs resume now if the part is there, and otherwise once it is back.
func (o *outage) whenOver(resume func()) {
	if o.on() {
		o.waiting = append(o.waiting, resume)
		return
	}
	resume()
}

func (o *outage) begin() (end func()) {
	o.reasons++
	return func() {
		o.reasons--
		waiting := o.waiting
		o.waiting = nil
		for _, resume := range waiting {
			o.whenOver(resume)
		}
	}
}
