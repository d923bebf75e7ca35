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

// ReaderUnpublishCutShort has kubelet die while it unpublishes a force-deleted reader that still runs. Then the node is cut off.
// The proxy cannot repeat that call under a running pod, so the seal has to stop the reader, or the watchdog resets the node.
func ReaderUnpublishCutShort(w *world, d *dice) {
	v := w.addVolume(filesystem, true, lease.ScopePod, lease.FailoverAuto)
	w.addWorkload("ReplicaSet", use{v, true})
	w.start(d, 2, promise(4, 2))
	w.sleep(15 * time.Second)
	n := w.node(v.record.Hold.Node)
	reader, a := n.containers[0], n.attachment(v)
	target := mount{v.target(reader.UID), reader.UID, true}

	n.kubelet.stop()
	w.removePod(reader.pod, "a user")
	call, hangUp := context.WithCancel(w.ctx)
	n.callProxy(call, fencing.Request{VolumeID: v.ID, Path: target.path}, a, target, true, func(error) {})
	for deadline := w.now() + time.Second; !a.busy && w.now() < deadline; {
		w.sleep(100 * time.Microsecond)
	}
	hangUp()
	w.sleep(time.Second)
	w.inflict(partition, n, 20*time.Second)
	w.sleep(20 * time.Second)
	n.kubelet.start()
}
