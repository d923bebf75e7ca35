package sim

import (
	"slices"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/csi-fence/csi-fence/lease"
)

const kubeletDir = "/k"

// medium is what kind of storage a volume is.
type medium string

const (
	// A filesystem writes for as long as it is mounted, and once more when it is unmounted.
	filesystem medium = "filesystem"
	// The other two write what a pod has written and nobody has flushed. A raw block's stage mounts nothing.
	rawBlock  medium = "raw block"
	fileShare medium = "file share"
)

type volume struct {
	lease.Subject
	name   lease.Name
	medium medium
	// republished is for a driver that has kubelet repeat each publish for as long as the pod runs.
	staged, republished bool
	// policy is what the annotations say. After an edit, a node may go by an earlier one for as long as it is out of touch.
	policy           lease.Policy
	edited, everAuto bool

	// record is what the store has now.
	record lease.Volume
	// excused is set once the assumption is broken that whoever declares a node dead is right.
	excused bool
}

func (v *volume) staging() string {
	switch {
	case !v.staged:
		return ""
	case v.medium == rawBlock:
		return kubeletDir + "/plugins/kubernetes.io/csi/volumeDevices/staging/" + v.PV
	default:
		return kubeletDir + "/plugins/kubernetes.io/csi/sim/" + v.PV + "/globalmount"
	}
}

func (v *volume) target(pod lease.PodUID) string {
	if v.medium == rawBlock {
		return kubeletDir + "/plugins/kubernetes.io/csi/volumeDevices/publish/" + v.PV + "/" + string(pod)
	}
	return kubeletDir + "/pods/" + string(pod) + "/volumes/kubernetes.io~csi/" + v.PV + "/mount"
}

// mount is a staging path, which has no pod, or a target.
type mount struct {
	path     string
	pod      lease.PodUID
	readOnly bool
}

func (m mount) String() string {
	if m.pod == "" {
		return "staging"
	}
	return string(m.pod)
}

// attachment is what one node's kernel and driver have of one volume.
type attachment struct {
	*volume
	node *node
	kernel
	path
	// neverUnstages is for a driver that fails every unstage on this node. unstages counts the proxy's own.
	neverUnstages bool
	unstages      int

	excuse   excuse
	endOrder func()
}

// kernel is the part of an attachment that is lost with the power.
type kernel struct {
	mounts []mount
	// open, readOnly and shut describe a filesystem's superblock. It is stale once another node has opened its own.
	open, readOnly, shut, stale bool
	dirty                       bool
	// protected is the read-only flag of its device, with which a read-only filesystem is silent at its unmount.
	protected bool
	// quiesced is a marker in the seal directory, and busy is the driver's lock.
	quiesced, busy bool
	// strangers are the processes outside the volume's pods that have a copy of its mount.
	strangers int
	// sealerWaitsSince is when the proxy began to lift a seal, until it next stops a pod. Hung storage can hold it up that long.
	sealerWaitsSince time.Duration
}

func (n *node) attachment(v *volume) *attachment { return n.attached[slices.Index(n.w.volumes, v)] }

func (a *attachment) has(path string) bool {
	return slices.ContainsFunc(a.mounts, func(m mount) bool { return m.path == path })
}

func (a *attachment) canWrite() bool {
	if !a.reachesStorage() {
		return false
	}
	if a.medium == filesystem {
		return a.open && !a.readOnly && !a.shut
	}
	return a.dirty
}

func (a *attachment) writesAtClose() bool { return !a.shut && (!a.readOnly || !a.protected) }

func (a *attachment) written() bool {
	return slices.ContainsFunc(a.node.containers, func(c *container) bool { return c.writes(a) })
}

func (a *attachment) hasDeletedFile() bool {
	return slices.ContainsFunc(a.node.containers, func(c *container) bool {
		_, open := c.uses(a.volume)
		return open && c.hasDeletedFile
	})
}

// whenStorageAnswers is for all that has to touch the storage.
func (a *attachment) whenStorageAnswers(io func()) { a.node.storage.whenOver(a.node.thisBoot(io)) }

func (a *attachment) mount(m mount) {
	w := a.node.w
	if a.has(m.path) || a.medium == rawBlock && m.pod == "" || a.node.mountsNoMore {
		return
	}
	w.tracef("%s mounts %s for %s", a.node.name, a.PV, m)
	if m.pod != "" && a.staged && a.medium != rawBlock && !a.has(a.staging()) {
		w.violate("%s is published on %s from a path that is not staged, which is the node's own disk", a.PV, a.node.name)
	}
	a.mounts = append(a.mounts, m)
	if a.medium == filesystem && !a.open {
		for _, n := range w.nodes {
			n.attachment(a.volume).stale = true
		}
		a.open, a.stale = true, false
	}
	w.judgeWriters(a.volume)
}

// unmount takes the path out of the mount table first, as Linux does, and writes afterwards.
func (a *attachment) unmount(m mount, done func()) {
	if a.has(m.path) {
		a.node.w.tracef("%s unmounts %s for %s", a.node.name, a.PV, m)
		a.mounts = slices.DeleteFunc(a.mounts, func(other mount) bool { return other.path == m.path })
	}
	a.node.later(a.node.w.dice(a.node.name, m.path).upTo(20*time.Millisecond), func() { a.letGo(nil, done) })
}

// letGo closes the volume if nothing but the exiting container still has it. A container keeps its own copy of a mount.
func (a *attachment) letGo(exiting *container, done func()) {
	unused := func() bool {
		counts := func(readOnly bool) bool { return a.medium == filesystem || !readOnly }
		return (a.open || a.dirty) && a.strangers == 0 &&
			!slices.ContainsFunc(a.mounts, func(m mount) bool { return counts(m.readOnly || m.pod == "") }) &&
			!slices.ContainsFunc(a.node.containers, func(c *container) bool {
				u, open := c.uses(a.volume)
				return open && c != exiting && counts(u.readOnly)
			})
	}
	if a.strangers > 0 && len(a.mounts) == 0 {
		a.node.w.reach(KeptOpen)
	}
	if !unused() {
		done()
		return
	}
	a.whenStorageAnswers(func() {
		if unused() {
			if a.writesAtClose() {
				a.node.w.judgeWrite(a, "its last close")
			}
			a.open, a.readOnly, a.shut, a.dirty, a.protected = false, false, false, false, false
		}
		done()
	})
}

var (
	errDriverBusy   = status.Error(codes.Aborted, "the driver has an operation on the volume under way")
	errDriverFailed = status.Error(codes.Internal, "the driver failed")
)

// drive is a call to the driver, which goes on when its caller gives up. Like most, it does one thing to a volume at a time.
func (a *attachment) drive(m mount, undo bool, reply func(error)) {
	n := a.node
	if a.busy {
		n.later(n.w.dice(n.name, m.path, "busy").upTo(quick), func() { reply(errDriverBusy) })
		return
	}
	d := n.w.dice(n.name, m.path, "driver")
	delay, acts, answer := d.upTo(200*time.Millisecond), true, error(nil)
	if n.erraticDriver.on() {
		switch d.below(6) {
		case 0:
			acts, answer = false, errDriverFailed
		case 1:
			answer = errDriverFailed
		case 2:
			delay = d.upTo(3 * callDeadline)
			n.w.after(delay, n.w.suffer(&n.unableToSeal))
		case 3:
			// Nothing can tell a stage that lies from one with nothing to mount.
			acts = m.pod == "" && !undo
		}
	}
	if undo && m.pod == "" && a.neverUnstages {
		acts, answer = false, errDriverFailed
	}
	a.busy = true
	finish := func() {
		a.busy = false
		n.step(driverAnswers)
		reply(answer)
	}
	n.later(delay, func() {
		switch {
		case !acts || !undo && a.has(m.path):
			finish()
		case undo:
			a.unmount(m, finish)
		default:
			a.whenStorageAnswers(func() {
				if a.reachesStorage() {
					a.mount(m)
				} else {
					answer = errDriverFailed
				}
				finish()
			})
		}
	})
	n.step(driverCalled)
}
