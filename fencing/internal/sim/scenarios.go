package sim

import (
	"time"

	"github.com/csi-fence/csi-fence/lease"
)

// rivals starts two workloads that want one volume, and returns once one of them writes it.
func (w *world) rivals(d *dice, failover lease.Failover) *volume {
	v := w.addVolume(filesystem, d.oneIn(2), lease.ScopePod, failover)
	w.addWorkload("ReplicaSet", use{volume: v})
	w.addWorkload("ReplicaSet", use{volume: v})
	w.start(d, 2, promise(4, 2))
	w.awaitWriter(v, nil)
	return v
}

// writer returns the container that writes a volume, or nil.
func (w *world) writer(v *volume) *container {
	for _, n := range w.nodes {
		for _, c := range n.containers {
			if c.writes(n.attachment(v)) {
				return c
			}
		}
	}
	return nil
}

func (w *world) awaitWriter(v *volume, otherThan *container) {
	if !w.until(time.Minute, func() bool { return w.writer(v) != nil && w.writer(v) != otherThan }) {
		w.violate("stuck: %s gets no new writer", v.PV)
	}
}

// undisturbed waits, and requires that a volume keeps its writer and its record throughout.
func (w *world) undisturbed(v *volume, d time.Duration) {
	writer, revision := w.writer(v), w.store.get(v.name).Revision
	if w.until(d, func() bool { return w.writer(v) != writer || w.store.get(v.name).Revision != revision }) {
		w.violate("a healthy writer was disturbed: the record of %s has %s", v.PV, holderOf(v.record))
	}
}

// ClockSteps moves wall clocks by an hour either way, under a promise and across handovers.
func ClockSteps(w *world, d *dice) {
	v := w.rivals(d, lease.FailoverAuto)
	for i := 0; i < 3 && w.writer(v) != nil; i++ {
		for _, n := range w.nodes {
			stepClock(n, d)
		}
		w.undisturbed(v, 2*w.terms.RunsOutAfter())
		if writer := w.writer(v); writer != nil {
			w.deletePod(writer.pod, "a user")
			w.awaitWriter(v, writer)
		}
	}
}

// LateRelease has the controller's first release of a lost node's volume arrive after its second, and after the move.
func LateRelease(w *world, d *dice) {
	v := w.rivals(d, lease.FailoverAuto)
	w.sleep(w.terms.SelfFenceAfter)
	if old := w.writer(v); old != nil {
		w.controller.link.detain = string(v.name)
		w.inflict(partition, old.node, time.Minute)
		w.awaitWriter(v, old)
		if w.outcome.Reached[LateWriteRefused] > 0 {
			w.violate("the script is out of step: the release came before the move")
		}
		w.undisturbed(v, detention)
	}
}

// LongOutage takes the API server away for ten minutes from a manual volume that another pod waits for.
func LongOutage(w *world, d *dice) {
	const outage = 10 * time.Minute
	v := w.rivals(d, lease.FailoverManual)
	w.inflict(storeOutage, w.nodes[0], outage)
	w.undisturbed(v, outage+time.Minute)
}
