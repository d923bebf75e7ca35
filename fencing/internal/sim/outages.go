package sim

import (
	"slices"
	"time"

	"github.com/csi-fence/csi-fence/lease"
)

// promisedWriter starts one writer of an auto volume, under the default promise, and returns once that promise stands.
func (w *world) promisedWriter(d *dice) (*volume, *container) {
	v := w.addVolume(filesystem, d.oneIn(2), lease.ScopePod, lease.FailoverAuto)
	w.addWorkload("StatefulSet", use{volume: v})
	w.start(d, 2+d.below(2), promise(15, 10))
	w.awaitWriter(v, nil)
	w.sleep(w.terms.SelfFenceAfter)
	return v, w.writer(v)
}

// allFallSilent requires that the writer comes back where it was, in the same pod.
func (w *world) allFallSilent(d *dice, f fault) {
	v, writer := w.promisedWriter(d)
	duration := time.Minute + d.upTo(time.Minute)
	w.inflict(f, writer.node, duration)
	w.sleep(duration)
	if w.awaitWriter(v, nil); w.writer(v) != writer {
		w.violate("a healthy writer was moved: the record of %s has %s", v.PV, holderOf(v.record))
	}
}

// RightsRevoked takes every proxy's rights away for longer than a promise, while the controller keeps its own.
func RightsRevoked(w *world, d *dice) { w.allFallSilent(d, revokedRights) }

// WritesRefused has the store answer reads and refuse writes for longer than a promise.
func WritesRefused(w *world, d *dice) { w.allFallSilent(d, writeOutage) }

// ShortOutages shows that an outage of HarmlessOutage stops no writer, whenever it begins.
func ShortOutages(w *world, d *dice) {
	v, writer := w.promisedWriter(d)
	for _, f := range []fault{storeOutage, writeOutage, partition, storeOutage} {
		w.sleep(d.upTo(w.terms.SelfFenceAfter))
		w.inflict(f, writer.node, HarmlessOutage)
		w.undisturbed(v, w.terms.RunsOutAfter())
	}
}

// HarmlessOutage is the longest outage that never stops an auto writer, with the default promise.
const HarmlessOutage = 11 * time.Second

// failsOver requires that the workload moves while its node is still away, and no later than the promise says.
func (w *world) failsOver(v *volume, old *container, margin time.Duration) {
	if !w.until(w.terms.RunsOutAfter()+margin, func() bool { return w.writer(v) != nil && w.writer(v).node != old.node }) {
		w.violate("stuck: %s has not left %s", v.PV, old.node.name)
	}
}

// Partition cuts the writer's node off for good, as far as the workload can tell.
func Partition(w *world, d *dice) {
	v, writer := w.promisedWriter(d)
	w.inflict(partition, writer.node, 2*time.Minute)
	w.failsOver(v, writer, 4*time.Second)
}

// PowerOff shuts the writer's node down in good order.
func PowerOff(w *world, d *dice) {
	v, writer := w.promisedWriter(d)
	writer.node.shutDown(d, 2*time.Minute)
	w.failsOver(v, writer, 10*time.Second)
}

// PowerOffUnderContainerd has one writer exit long before the proxy does, which waits for another.
func PowerOffUnderContainerd(w *world, d *dice) {
	v := w.addVolume(filesystem, d.oneIn(2), lease.ScopePod, lease.FailoverAuto)
	w.addWorkload("StatefulSet", use{volume: v})
	slow := w.addVolume(filesystem, d.oneIn(2), lease.ScopePod, lease.FailoverAuto)
	w.addWorkload("StatefulSet", use{volume: slow})
	w.start(d, 2, promise(15, 10))
	w.awaitWriter(v, nil)
	w.awaitWriter(slow, nil)
	for w.writer(slow).node != w.writer(v).node {
		moved := w.writer(slow)
		w.deletePod(moved.pod, "a user")
		w.awaitWriter(slow, moved)
	}
	w.sleep(w.terms.SelfFenceAfter)
	writer := w.writer(v)
	writer.node.shutDownInOrder(unmountsFirst, d, 2*time.Minute, map[*container]time.Duration{writer: 0, w.writer(slow): 6 * time.Second})
	w.failsOver(v, writer, 15*time.Second)
}

// UnmountDuringAFlush has an admin run umount -l on a share, while its seal waits for storage that hangs.
func UnmountDuringAFlush(w *world, d *dice) {
	v := w.addVolume(fileShare, d.oneIn(2), lease.ScopePod, lease.FailoverAuto)
	w.addWorkload("StatefulSet", use{volume: v})
	w.start(d, 2+d.below(2), promise(15, 10))
	w.awaitWriter(v, nil)
	w.sleep(w.terms.SelfFenceAfter)
	writer := w.writer(v)
	w.inflict(isolation, writer.node, time.Minute)
	w.until(w.terms.SelfFenceAfter, func() bool { return !writer.running })
	w.sleep(time.Second)
	a := writer.node.attachment(v)
	for _, m := range slices.Clone(a.mounts) {
		a.unmount(m, func() {})
	}
	w.sleep(w.terms.RunsOutAfter())
}

// OutageWithAStranger has the store go away while a stranger keeps an unmounted auto volume open, which no seal can reach.
func OutageWithAStranger(w *world, d *dice) {
	_, writer := w.promisedWriter(d)
	w.inflict(stranger, writer.node, 3*time.Minute)
	w.deletePod(writer.pod, "a user")
	w.sleep(20 * time.Second)
	w.inflict(storeOutage, writer.node, time.Minute)
	if boots := writer.node.boots; w.until(time.Minute, func() bool { return writer.node.boots != boots }) {
		w.violate("a healthy node was reset: %s promised to seal what it could not", writer.node.name)
	}
}

// ProxyRestarts replaces the proxy's pod, and then restarts its container. Neither is a reason to stop its writer.
func ProxyRestarts(w *world, d *dice) {
	v, writer := w.promisedWriter(d)
	for _, f := range []fault{rollout, restart} {
		w.inflict(f, writer.node, 0)
		w.undisturbed(v, w.terms.RunsOutAfter())
	}
}

// ProxyForceDeleted leaves the proxy two seconds, and no way to withdraw its promise. Its successor is slow to come.
func ProxyForceDeleted(w *world, d *dice) {
	_, writer := w.promisedWriter(d)
	writer.node.slowRestart = w.terms.WatchdogTimeout
	w.inflict(forcedRollout, writer.node, 0)
	w.sleep(w.terms.RunsOutAfter())
}

// FilesystemOutlivesItsPath has a stranger keep the filesystem open after its unmount, while the proxy restarts.
func FilesystemOutlivesItsPath(w *world, d *dice) {
	v := w.rivals(d, lease.FailoverManual)
	writer := w.writer(v)
	writer.node.object.Tainted = true
	w.inflict(stranger, writer.node, time.Minute)
	for _, p := range w.podsOn(writer.node) {
		w.deletePod(p, "a user")
	}
	w.sleep(20 * time.Second)
	w.inflict(crash, writer.node, 0)
	w.sleep(30 * time.Second)
}

// UnstageAlwaysFails has a node come back from a failover with a driver that fails every unstage. Its taint must still go.
func UnstageAlwaysFails(w *world, d *dice) {
	v := w.addVolume(rawBlock, true, lease.ScopePod, lease.FailoverManual)
	w.addWorkload("StatefulSet", use{volume: v})
	w.start(d, 2, promise(4, 2))
	w.awaitWriter(v, nil)
	writer := w.writer(v)
	writer.node.attachment(v).neverUnstages = true
	w.inflict(declaredDead, writer.node, 30*time.Second)
	w.awaitWriter(v, writer)
	if w.sleep(time.Minute); writer.node.object.Tainted {
		w.violate("stuck: %s keeps its taint", writer.node.name)
	}
}

// UnstageFailsForAnHour has the driver fail to unstage what kubelet forgot. The proxy must slow down, and must not give up.
func UnstageFailsForAnHour(w *world, d *dice) {
	v := w.addVolume(filesystem, true, lease.ScopePod, lease.FailoverManual)
	w.addWorkload("ReplicaSet", use{volume: v})
	w.start(d, 2, promise(4, 2))
	w.awaitWriter(v, nil)
	writer := w.writer(v)
	n, a := writer.node, writer.node.attachment(v)
	a.neverUnstages, w.api.workloads = true, nil
	w.deletePod(writer.pod, "a user")
	w.sleep(10 * time.Second)
	n.kubelet.stop()
	n.kubelet.start()
	w.sleep(time.Hour)
	if a.neverUnstages = false; a.unstages < 10 || a.unstages > 100 {
		w.violate("the proxy called a failing driver %d times in an hour", a.unstages)
	}
}
