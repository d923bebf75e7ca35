package rules

import (
	"slices"
	"time"

	"github.com/csi-fence/csi-fence/lease"
)

// When all proxies fall silent together, the fault is in the store or in their rights, and moving a workload helps nobody.
// So a node is fenced only while other proxies of its driver keep writing their heartbeats. None of this is needed for safety.

const (
	// RollCallInterval is how often a proxy sends a heartbeat while the roll call names it.
	RollCallInterval = time.Second
	// rollCallSize keeps the load small, and allows for two that cannot answer.
	rollCallSize = 3
	// heartbeatSlack is how late a healthy proxy's heartbeat may be seen.
	heartbeatSlack = 2 * time.Second
)

// Late reports whether a node has let half of its promise pass with no heartbeat.
func Late(n lease.Node, quiet time.Duration) bool {
	return n.Promise != nil && !n.Fenced && quiet >= n.Terms().SelfFenceAfter/2
}

// missed reports whether a heartbeat that is due at this interval should have been seen by now.
func missed(quiet, interval time.Duration) bool { return quiet > interval+heartbeatSlack }

// Heard reports whether a proxy runs, and its heartbeats come on time.
func Heard(n lease.Node, quiet time.Duration) bool { return !n.Stopped && !missed(quiet, n.Interval) }

// Suspects are the proxies that will have a volume detached unless they send a heartbeat.
type Suspects map[lease.NodeKey]bool

// Late reports whether a node is on its way to losing a volume, by its promise or by a detach.
func (s Suspects) Late(n lease.Node, quiet time.Duration) bool {
	return Late(n, quiet) || s[n.NodeKey] && missed(quiet, n.Interval)
}

// othersMustWriteFor is the rest of a late node's wait, less the time that a roll call takes to begin.
// It is longer than a node needs to notice that the store is back.
func othersMustWriteFor(p lease.Promise) time.Duration {
	return max(p.RunsOutAfter()-p.SelfFenceAfter/2-heartbeatSlack, p.SelfFenceAfter/2)
}

// CouldTakeOver reports whether a workload of n could move to other. down has the nodes that Kubernetes cannot use.
func CouldTakeOver(other, n lease.Node, down map[string]bool) bool {
	return other.Driver == n.Driver && other.Node != n.Node && other.Mode == lease.ModeEnforce && !other.Stopped && !other.Fenced && !down[other.Node]
}

// RollCall returns the proxies that should send heartbeats often, because a node of their driver is late.
// An idle proxy sends too few to show in time that the store takes writes.
func RollCall(r Records, down map[string]bool, suspects Suspects, quiet func(lease.Node) time.Duration) []lease.Name {
	var called []lease.Name
	drivers := map[string]bool{}
	for _, n := range r.Nodes {
		if !suspects.Late(n, quiet(n)) || drivers[n.Driver] {
			continue
		}
		drivers[n.Driver] = true
		var others []lease.Name
		for _, other := range r.Nodes {
			silent := missed(quiet(other), other.Interval) || Late(other, quiet(other))
			if len(others) < rollCallSize && CouldTakeOver(other, n, down) && !silent {
				others = append(others, other.Name())
			}
		}
		called = append(called, others...)
	}
	slices.Sort(called)
	return called
}

// Streak is an unbroken run of other proxies' heartbeats, while one node is late.
type Streak struct{ first, last, breaksAt Instant }

// With adds a heartbeat of other, which was seen just now.
func (s Streak) With(other lease.Node, now Instant) Streak {
	if now >= s.breaksAt {
		s.first = now
	}
	s.last, s.breaksAt = now, max(s.breaksAt, now.Add(other.Interval+heartbeatSlack))
	return s
}

// Length is the time in which writes are known to have landed. It is zero unless one has landed just now.
func (s Streak) Length(now Instant) time.Duration {
	if now.Sub(s.last) > heartbeatSlack {
		return 0
	}
	return s.last.Sub(s.first)
}
