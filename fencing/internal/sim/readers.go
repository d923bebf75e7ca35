package sim

import (
	"context"
	"slices"
	"time"

	"github.com/csi-fence/csi-fence/fencing"
	"github.com/csi-fence/csi-fence/lease"
)

// ReaderUnmountedByHand has a pod read an auto volume and write a manual one. Someone unmounts the first under it,
// and then the store is away. The seal reaches that volume through its staging path, and has no need to stop the pod.
func ReaderUnmountedByHand(w *world, d *dice) {
	read := w.addVolume(filesystem, true, lease.ScopePod, lease.FailoverAuto)
	written := w.addVolume(filesystem, true, lease.ScopePod, lease.FailoverManual)
	w.addWorkload("ReplicaSet", use{read, true}, use{written, false})
	w.start(d, 2, promise(4, 2))
	w.awaitWriter(written, nil)
	w.sleep(2 * w.terms.SelfFenceAfter)
	if pod := w.writer(written); pod != nil {
		a := pod.node.attachment(read)
		a.mounts = slices.DeleteFunc(a.mounts, func(m mount) bool { return m.pod == pod.UID })
		w.tracef("someone unmounts %s under pod %s", read.PV, pod.Name)
		w.undisturbed(written, 2*w.terms.SelfFenceAfter)
		w.inflict(storeOutage, pod.node, 20*time.Second)
		w.undisturbed(written, 30*time.Second)
		w.deletePod(pod.pod, "a user")
	}
}

// startReader has one pod read an auto volume, under a promise.
func (w *world) startReader(d *dice) (reader *container, a *attachment, target mount) {
	v := w.addVolume(filesystem, true, lease.ScopePod, lease.FailoverAuto)
	w.addWorkload("ReplicaSet", use{v, true})
	w.start(d, 2, promise(4, 2))
	w.sleep(15 * time.Second)
	n := w.node(v.record.Hold.Node)
	reader = n.containers[0]
	return reader, n.attachment(v), mount{v.target(reader.UID), reader.UID, true}
}

// ReaderOfADeletedFile has a reader keep a deleted file open, so that its filesystem cannot become read-only.
// Then the store is away. The seal has to stop the reader, or the watchdog resets the node.
func ReaderOfADeletedFile(w *world, d *dice) {
	reader, _, _ := w.startReader(d)
	reader.hasDeletedFile = true
	w.inflict(storeOutage, reader.node, 20*time.Second)
	w.sleep(30 * time.Second)
}

// ReaderUnpublishCutShort has kubelet die while it unpublishes a force-deleted reader that still runs. Then the node is cut off.
// The proxy cannot repeat that call under a running pod, so the seal has to stop the reader, or the watchdog resets the node.
func ReaderUnpublishCutShort(w *world, d *dice) {
	reader, a, target := w.startReader(d)
	n := reader.node
	n.kubelet.stop()
	w.removePod(reader.pod, "a user")
	call, hangUp := context.WithCancel(w.ctx)
	n.callProxy(call, fencing.Request{VolumeID: a.ID, Path: target.path}, a, target, true, func(error) {})
	for deadline := w.now() + time.Second; !a.busy && w.now() < deadline; {
		w.sleep(100 * time.Microsecond)
	}
	hangUp()
	w.cutOffWithoutKubelet(n)
}

// ReaderRepublishFails is the same for a running reader whose mount has vanished, and whose repeated publish the driver fails.
func ReaderRepublishFails(w *world, d *dice) {
	reader, a, target := w.startReader(d)
	n := reader.node
	n.kubelet.stop()
	a.unmount(target, func() {})
	a.busy = true
	n.callProxy(w.ctx, fencing.Request{VolumeID: a.ID, Path: target.path, StagingPath: a.staging(), ReadOnly: true}, a, target, false,
		func(error) { a.busy = false })
	w.sleep(time.Second)
	w.removePod(reader.pod, "a user")
	w.cutOffWithoutKubelet(n)
}

func (w *world) cutOffWithoutKubelet(n *node) {
	w.sleep(time.Second)
	w.inflict(partition, n, 20*time.Second)
	w.sleep(20 * time.Second)
	n.kubelet.start()
}
