package sim

import (
	"slices"
	"time"

	"github.com/csi-fence/csi-fence/lease"
)

var (
	policyEdit = fault{"policy edit", func(n *node, d *dice) func() {
		n.w.annotate(pick(d, n.w.volumes...), pick(d, lease.ScopePod, lease.ScopeNode), pick(d, lease.FailoverManual, lease.FailoverAuto))
		return nil
	}}
	// ambushedEdit has a fault strike in the middle of applying it.
	ambushedEdit = together(policyEdit, fault{"an ambush", func(n *node, d *dice) func() {
		n.w.ambushes = append(n.w.ambushes, &ambush{fault: pick(d, allSudden...), at: pick(d, beforeJournal, afterJournal, recordLands, promiseChanges)})
		return nil
	}})
	writerDeletion = fault{"deletion of a writer", func(n *node, d *dice) func() {
		if writer := n.w.writer(pick(d, n.w.volumes...)); writer != nil {
			n.w.deletePod(writer.pod, "a user")
		}
		return nil
	}}

	editFaults = slices.Concat(allFaults, slices.Repeat([]fault{
		policyEdit, ambushedEdit, ambushedEdit, together(policyEdit, flakyNode), together(policyEdit, fullDisk), together(policyEdit, writerDeletion),
		writerDeletion, together(writerDeletion, erraticDriver), together(writerDeletion, flakyNode), together(writerDeletion, slowDisk),
	}, 6))
)

func (w *world) annotate(v *volume, scope lease.Scope, failover lease.Failover) {
	w.tracef("%s is annotated with scope %s, failover %s", v.PV, scope, failover)
	v.policy.Scope, v.policy.Failover, v.edited, v.everAuto = scope, failover, true, v.everAuto || failover == lease.FailoverAuto
}

// RandomWithEdits changes policies under running pods, and has more pods take turns.
func RandomWithEdits(w *world, d *dice) {
	w.takesTurns, w.moreWorkloads, w.settling = true, d.below(4), d.upTo(8*time.Second)
	w.random(d, editFaults, allSudden)
}

// awaitPolicy requires that an edit applies soon, and that the writer goes on.
func (w *world) awaitPolicy(v *volume, writer *container) {
	if !w.until(10*time.Second, func() bool { return v.record.Hold != nil && v.record.Hold.Policy == v.policy }) {
		w.violate("stuck: %s has not got its new policy", v.PV)
	} else if !writer.writes(writer.node.attachment(v)) {
		w.violate("a healthy writer was stopped: pod %s, by an edit", writer.Name)
	}
}

// FailoverIsEdited has an outage spare a volume that is no longer auto, and a partition move one that has become auto.
func FailoverIsEdited(w *world, d *dice) {
	w.takesTurns = true
	v, writer := w.promisedWriter(d)
	w.annotate(v, lease.ScopePod, lease.FailoverManual)
	w.awaitPolicy(v, writer)
	w.sleep(time.Second)
	v.everAuto = false
	w.inflict(storeOutage, writer.node, time.Minute)
	w.undisturbed(v, time.Minute+10*time.Second)

	w.annotate(v, lease.ScopePod, lease.FailoverAuto)
	w.awaitPolicy(v, writer)
	w.sleep(time.Second)
	w.inflict(partition, writer.node, 2*time.Minute)
	w.failsOver(v, writer, 4*time.Second)
}

// ScopeIsEdited widens the scope for a pod that waits, and narrows it again, which has to wait until one of the two has gone.
func ScopeIsEdited(w *world, d *dice) {
	w.takesTurns = true
	v := w.addVolume(filesystem, d.oneIn(2), lease.ScopePod, lease.FailoverManual)
	first, second := w.addWorkload("ReplicaSet", use{volume: v}), w.addWorkload("ReplicaSet", use{volume: v})
	w.start(d, 2, promise(4, 2))
	n := w.nodes[0]
	first.node, second.node = n, n
	w.awaitWriter(v, nil)
	writer := w.writer(v)
	w.annotate(v, lease.ScopeNode, lease.FailoverManual)
	w.awaitPolicy(v, writer)
	if !w.until(10*time.Second, func() bool { return !slices.ContainsFunc(w.api.pods, func(p *pod) bool { return p.Pending }) }) {
		w.violate("stuck: the second pod does not start under scope node")
	}

	w.annotate(v, lease.ScopePod, lease.FailoverManual)
	w.undisturbed(v, time.Minute)
	w.scaleDown(w.api.pods[slices.IndexFunc(w.api.pods, func(p *pod) bool { return p != writer.pod })])
	w.awaitPolicy(v, writer)
}
