package verdict

import (
	"time"

	"github.com/csi-fence/csi-fence/fencing/internal/rules"
	"github.com/csi-fence/csi-fence/lease"
)

// Heartbeats times the proxies' heartbeats on the observer's own clock, so that nothing depends on two clocks agreeing.
// The zero value has seen none.
type Heartbeats struct {
	now   time.Time
	beats map[lease.NodeKey]beat
}

type beat struct {
	count   int64
	since   time.Time
	changed bool
}

// Observe takes in the proxies' records, read at some moment between asked and answered, and forgets all others.
// A slow read does not count as silence.
func (h *Heartbeats) Observe(nodes []lease.Node, asked, answered time.Time) {
	beats := make(map[lease.NodeKey]beat, len(nodes))
	for _, n := range nodes {
		last, seen := h.beats[n.NodeKey]
		if !seen || last.count != n.Beat {
			last = beat{count: n.Beat, since: answered, changed: seen}
		}
		beats[n.NodeKey] = last
	}
	h.now, h.beats = asked, beats
}

// Silent reports whether the proxy was seen to send no heartbeat for too long, here or by the controller.
func (h *Heartbeats) Silent(n lease.Node) bool {
	last, seen := h.beats[n.NodeKey]
	return n.SeenSilent || seen && last.count == n.Beat && rules.Silent(n, h.now.Sub(last.since))
}

// Live reports whether the proxy was seen to send a heartbeat recently. At first a proxy is neither this nor Silent.
func (h *Heartbeats) Live(n lease.Node) bool {
	return !n.Stopped && h.beats[n.NodeKey].changed && !h.Silent(n)
}

// Known reports whether the proxy is known to be live, silent or stopped.
func (h *Heartbeats) Known(n lease.Node) bool { return n.Stopped || h.Live(n) || h.Silent(n) }
