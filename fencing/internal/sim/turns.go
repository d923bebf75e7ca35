package sim

import (
	"slices"
	"time"

	"github.com/csi-fence/csi-fence/lease"
)

// TenReplicas deletes the writer again and again. kubelet calls for its pods at random, so the order is loose, but none may starve.
func TenReplicas(w *world, d *dice) {
	const replicas, longestWait = 10, 25
	w.takesTurns = true
	v := w.addVolume(filesystem, !d.oneIn(4), lease.ScopePod, lease.FailoverManual)
	for range replicas {
		w.addWorkload("ReplicaSet", use{volume: v})
	}
	w.start(d, 2+d.below(2), promise(4, 2))
	w.awaitWriter(v, nil)
	waited := map[*pod]int{}
	for i := 0; i < 3*replicas && w.outcome.Violation == ""; i++ {
		w.sleep(5 * time.Second)
		for _, p := range w.api.pods {
			if waited[p]++; waited[p] > longestWait {
				w.violate("stuck: pod %s on %s has waited for %d handovers", p.Name, p.Node, waited[p])
			}
		}
		writer := w.writer(v)
		w.deletePod(writer.pod, "a user")
		w.awaitWriter(v, writer)
	}
}

// TurnsWithAnErraticDriver has replayed stages fail and hang while other pods of the node publish.
func TurnsWithAnErraticDriver(w *world, d *dice) {
	const length = 5 * time.Minute
	w.takesTurns = true
	v := w.addVolume(filesystem, true, lease.ScopePod, lease.FailoverManual)
	for range 6 {
		w.addWorkload("ReplicaSet", use{volume: v})
	}
	w.start(d, 2, promise(4, 2))
	w.awaitWriter(v, nil)
	for _, n := range w.nodes {
		w.inflict(erraticDriver, n, length)
	}
	for i := 0; i < 30 && w.outcome.Violation == ""; i++ {
		w.sleep(length / 30)
		if writer := w.writer(v); writer != nil {
			w.deletePod(writer.pod, "a user")
		}
	}
}

// ReaderWaitsElsewhere restarts a database while a backup waits on another node. The backup gets its turn when the database is gone.
func ReaderWaitsElsewhere(w *world, d *dice) {
	w.takesTurns = true
	v := w.addVolume(filesystem, d.oneIn(2), lease.ScopePod, lease.FailoverManual)
	database := w.addWorkload("StatefulSet", use{volume: v})
	w.start(d, 2, promise(4, 2))
	database.node = w.nodes[0]
	w.awaitWriter(v, nil)
	w.addWorkload("ReplicaSet", use{v, true}).node = w.nodes[1]
	w.apiChanged()
	for i := 0; i < 3 && w.outcome.Violation == ""; i++ {
		w.sleep(5*time.Second + d.upTo(time.Minute))
		writer := w.writer(v)
		w.deletePod(writer.pod, "a user")
		w.awaitWriter(v, writer)
	}
}

// ReaderHasWhatTheWriterLacks has a reader of two volumes get the first, which a writer of the second also reads.
// Leaving the second for that writer would keep both waiting.
func ReaderHasWhatTheWriterLacks(w *world, d *dice) {
	w.takesTurns = true
	first := w.addVolume(filesystem, d.oneIn(2), lease.ScopePod, lease.FailoverManual)
	second := w.addVolume(filesystem, d.oneIn(2), lease.ScopePod, lease.FailoverManual)
	holder := w.addWorkload("StatefulSet", use{volume: second})
	w.start(d, 3, promise(4, 2))
	holder.node = w.nodes[0]
	w.awaitWriter(second, nil)
	for i, reads := range []bool{true, false} {
		w.addWorkload("ReplicaSet", use{first, true}, use{second, reads}).node = w.nodes[1+i]
		w.apiChanged()
		w.sleep(10 * time.Second)
	}
	w.scaleDown(w.writer(second).pod)
	if !w.until(time.Minute, func() bool { return second.record.Hold != nil && second.record.Hold.Node == w.nodes[1].name }) {
		w.violate("stuck: %s is left for a writer that cannot take it", second.PV)
	}
}

// WriterWaitsBehindAReader has a writer need a volume whose reader waits for a second one. The node with that one always has a queue.
func WriterWaitsBehindAReader(w *world, d *dice) {
	const longestWait = 10
	w.takesTurns = true
	first := w.addVolume(filesystem, d.oneIn(2), lease.ScopePod, lease.FailoverManual)
	second := w.addVolume(filesystem, true, lease.ScopePod, lease.FailoverManual)
	holder := w.addWorkload("ReplicaSet", use{volume: second})
	w.start(d, 3, promise(4, 2))
	holder.node = w.nodes[0]
	w.awaitWriter(second, nil)
	for range 2 {
		w.addWorkload("ReplicaSet", use{volume: second}).node = w.nodes[0]
	}
	for i, uses := range [][]use{{{first, true}, {second, true}}, {{first, d.oneIn(2)}, {second, false}}} {
		w.addWorkload("ReplicaSet", uses...).node = w.nodes[1+i]
		w.apiChanged()
		w.sleep(10 * time.Second)
	}
	for range longestWait {
		if hold := second.record.Hold; hold != nil && hold.Node != w.nodes[0].name {
			return
		} else if writer := w.writer(second); writer != nil {
			w.deletePod(writer.pod, "a user")
		}
		w.sleep(30 * time.Second)
	}
	w.violate("stuck: %s has stayed on one node for %d handovers", second.PV, longestWait)
}

// WaiterGoesAway has the writer that is next lose its node, and the controller with it. That may cost a handover a few seconds.
func WaiterGoesAway(w *world, d *dice) {
	w.takesTurns = true
	v := w.addVolume(filesystem, d.oneIn(2), lease.ScopePod, lease.FailoverManual)
	database := w.addWorkload("ReplicaSet", use{volume: v})
	w.start(d, 2, promise(4, 2))
	database.node = w.nodes[0]
	w.awaitWriter(v, nil)
	w.addWorkload("ReplicaSet", use{volume: v}).node = w.nodes[1]
	w.apiChanged()
	w.sleep(10 * time.Second)
	w.controller.stop()
	w.inflict(powerLoss, w.nodes[1], time.Minute)
	writer := w.writer(v)
	w.deletePod(writer.pod, "a user")
	if !w.until(20*time.Second, func() bool { return w.writer(v) != nil && w.writer(v) != writer }) {
		w.violate("stuck: %s waits for a pod whose node is off", v.PV)
	}
	w.elect(d)
}

// SixPodsOnThreeVolumes has each pod run for a moment, as those of a parallel Job do. None may be deleted to break a deadlock.
func SixPodsOnThreeVolumes(w *world, d *dice) {
	w.takesTurns = true
	var uses []use
	for staged := !d.oneIn(3); len(uses) < 3; {
		uses = append(uses, use{volume: w.addVolume(filesystem, staged, lease.ScopePod, lease.FailoverManual)})
	}
	for range 6 {
		w.addWorkload("Job", uses...)
	}
	w.start(d, 2+d.below(2), promise(4, 2))
	if !w.until(10*time.Minute, func() bool {
		if i := slices.IndexFunc(w.api.pods, func(p *pod) bool { return p.wanted() && !p.Pending }); i >= 0 {
			w.scaleDown(w.api.pods[i])
		}
		return len(w.api.workloads) == 0 || w.outcome.Reached[CycleBroken] > 0
	}) || w.outcome.Reached[CycleBroken] > 0 {
		w.violate("stuck: the pods wait for each other")
	}
}
