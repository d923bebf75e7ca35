package lease

import (
	"slices"
	"time"
)

// How much history a record keeps. The oldest entry goes first.
const (
	keptHandovers     = 6
	keptInterventions = 6
	keptOrders        = 16
)

// History is a volume's releases before its last one, oldest first. It is for people: no decision rests on it.
// There are two lists, so that ordinary restarts do not push a failover out.
type History struct {
	// Handovers ended with an unmount.
	Handovers []Release `json:"handovers,omitempty"`
	// Interventions ended on any other evidence.
	Interventions []Release `json:"interventions,omitempty"`
}

// with returns h with one more release. It leaves h as it is, since caches share records.
func (h *History) with(release *Release) *History {
	if release == nil {
		return h
	}
	var next History
	if h != nil {
		next = *h
	}
	if release.Evidence == EvidenceUnmounted {
		next.Handovers = keepLast(keptHandovers, next.Handovers, *release)
	} else {
		next.Interventions = keepLast(keptInterventions, next.Interventions, *release)
	}
	return &next
}

// Order is a change of mode, or the start or stop of a maintenance window, that an operator made.
type Order struct {
	At time.Time `json:"at"`
	// Command is the order as it would be typed, such as "mode observe".
	Command string `json:"command"`
	By      string `json:"by,omitempty"`
	Reason  string `json:"reason,omitempty"`
}

// WithOrder returns c with one more order in its history.
func (c Cluster) WithOrder(order Order) Cluster {
	c.Orders = keepLast(keptOrders, c.Orders, order)
	return c
}

func keepLast[T any](most int, list []T, newest T) []T {
	return slices.Concat(list[max(0, len(list)+1-most):], []T{newest})
}
