package control

import (
	"sync"
	"time"

	"github.com/csi-fence/csi-fence/fencing/internal/rules"
	"github.com/csi-fence/csi-fence/lease"
)

// longestGap is the most time between two answers from the store that still counts as being in touch with it.
const longestGap = 2 * time.Second

// heartbeats times how long each proxy's heartbeat has stood still.
// Its clock runs only while the store answers: in an outage, nobody could have renewed anything.
type heartbeats struct {
	mu      sync.Mutex
	clock   rules.Instant
	reached *rules.Instant // when the store last answered, if it did the last time
	seen    map[lease.NodeKey]sighting
}

type sighting struct {
	beat      int64
	renewedAt time.Time
	since     rules.Instant
}

func (s sighting) of(n lease.Node) bool { return s.beat == n.Beat && s.renewedAt.Equal(n.RenewedAt) }

// observe takes records that were read before now, so no heartbeat is dated earlier than it was sent.
func (h *heartbeats) observe(nodes []lease.Node, now rules.Instant, answered bool) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if answered && h.reached != nil && now.Sub(*h.reached) <= longestGap {
		h.clock = h.clock.Add(now.Sub(*h.reached))
	}
	if h.reached = nil; answered {
		h.reached = &now
	}
	seen := make(map[lease.NodeKey]sighting, len(nodes))
	for _, n := range nodes {
		last, known := h.seen[n.NodeKey]
		if !known || !last.of(n) {
			last = sighting{beat: n.Beat, renewedAt: n.RenewedAt, since: h.clock}
		}
		seen[n.NodeKey] = last
	}
	h.seen = seen
}

// quiet returns how long this very heartbeat has been the latest.
func (h *heartbeats) quiet(n lease.Node) time.Duration {
	h.mu.Lock()
	defer h.mu.Unlock()
	if last, known := h.seen[n.NodeKey]; known && last.of(n) {
		return h.clock.Sub(last.since)
	}
	return 0
}

func (h *heartbeats) now() rules.Instant {
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.clock
}
