package volume

import (
	"cmp"
	"errors"
	"log/slog"
	"slices"

	"github.com/csi-fence/csi-fence/fencing/internal/rules"
)

// PathQuery asks whether a path is mounted, and what else to find out.
type PathQuery struct {
	// Mount has no State if the entry does not know the path. Then nothing is asked of its pod or its backing.
	Mount rules.Mount
	// Identify asks what is behind the path, if it is mounted. After the unmount nothing could tell.
	Identify bool
	// Unattended means that kubelet has no call on the path, and asks whether kubelet has forgotten it.
	Unattended bool
	// Users asks whether its pod still uses it. That is always asked of a path that is gone or forgotten.
	Users bool
	// Kubelet asks, of a path that is gone, whether kubelet is stopped.
	Kubelet bool
}

// PathStatus answers a PathQuery. What was not asked has its zero value, which counts as in use.
type PathStatus struct {
	Path string
	rules.MountStatus
	// Identified is set if Identify applied, and Backing unless that failed.
	Identified bool
	Backing    *rules.Backing

	Forgotten, KubeletStopped bool
	// Err means that nothing is known, and UsersErr that only Present is. What cannot be read is unknown, not gone.
	Err, UsersErr error
}

func (p PathStatus) absent() bool { return p.Err == nil && !p.Present }

// state is that of a path for which the driver has said OK.
func (p PathStatus) state() rules.MountState {
	if p.Present {
		return rules.Mounted
	}
	return rules.Prepared
}

// Found is a mount that was made without the proxy. It is Mounted or Prepared.
type Found struct {
	Mount rules.Mount
	PV    string
}

// inspections are the looks at the volume's paths. They run one at a time, and are numbered from 1.
type inspections struct {
	started, finished int
	wanted            bool
	latest            []PathStatus
	// found waits for the inspection numbered foundBy to confirm it.
	found   []Found
	foundBy int
	// lastCall and lastAt are when a call and an inspection last ended.
	lastCall, lastAt rules.Instant
}

var errNotInspected = errors.New("the node's mounts have not been read yet: the disk of kubelet's directory may be hanging")

func (i *inspections) status(path string) PathStatus {
	if n := slices.IndexFunc(i.latest, func(p PathStatus) bool { return p.Path == path }); n >= 0 {
		return i.latest[n]
	}
	return PathStatus{Path: path, Err: errNotInspected}
}

// inspected reports whether an inspection has finished that began after the first time that it was asked with this number.
func (m *step) inspected(number *int) bool {
	if *number == 0 {
		*number, m.mounts.wanted = m.mounts.started+1, true
	}
	return m.mounts.finished >= *number
}

// startInspection also polls while a release waits for a process to end, or for the driver to recover.
func (m *step) startInspection() {
	e, state := m.entry(), &m.mounts
	if len(m.waiters) > 0 || !e.AtRest() {
		m.clock.WakeIn(2 * retryPause) // Their notes change with time, and with the node's pods.
	}
	polling := e.Lingers() || len(m.reclaim.failures) > 0
	if state.started > state.finished || !state.wanted && (!polling || !m.clock.Reached(m.backOff(state.lastCall, state.lastAt))) {
		return
	}
	var queries []PathQuery
	ask := func(query PathQuery) {
		if !slices.ContainsFunc(queries, func(other PathQuery) bool { return other.Mount.Path == query.Mount.Path }) {
			queries = append(queries, query)
		}
	}
	for _, mount := range e.Mounts {
		c := m.callOn(mount.Path)
		unattended := c == nil || c.Op == reclaim
		ask(PathQuery{
			Mount: mount, Identify: m.mayBeNew(mount, c), Unattended: unattended, Kubelet: e.Promised(),
			Users: unattended && (e.Seal != rules.Unsealed || !m.wanted(mount, m.node.Pods, m.node.PodsKnown)),
		})
	}
	for _, found := range state.found {
		ask(PathQuery{Mount: rules.Mount{Path: found.Mount.Path}, Identify: true})
	}
	for _, c := range m.calls {
		ask(PathQuery{Mount: rules.Mount{Path: c.Want.Path}})
	}
	for _, w := range m.waiters {
		ask(PathQuery{Mount: rules.Mount{Path: w.Mount.Path}, Unattended: true})
	}
	state.started, state.wanted = state.started+1, false
	m.emit(Inspect{queries})
}

// mayBeNew reports whether to ask what is behind a mount: the driver has just made it or is about to undo it,
// an older version journaled it, or it may have been mounted again behind the proxy's back.
func (m *step) mayBeNew(mount rules.Mount, c *call) bool {
	return mount.Boot != m.node.Boot || mount.State == rules.Unmounted ||
		c != nil && (c.Op == Mount && c.stage == verifying && mount.State != rules.Mounted || c.Op != Mount && c.stage == screening)
}

// apply drops the mounts that are provably gone. It leaves a path alone while a call is working on it:
// the call inspects it again when the driver has answered, so no inspection outlives a call that it overlapped.
func (event Inspected) apply(m *step) {
	if slices.ContainsFunc(event.Paths, func(path PathStatus) bool { return path.Present && m.mounts.status(path.Path).absent() }) {
		m.mountAppeared()
	}
	m.mounts.finished, m.mounts.latest, m.mounts.lastAt = m.mounts.started, event.Paths, m.clock.Now
	e := m.adoptFound(*m.entry())
	for _, path := range event.Paths {
		if mount, known := e.Mount(path.Path); known && path.Identified && !m.overlapped(path.Path) {
			mount.Boot, mount.Backing = m.node.Boot, *cmp.Or(path.Backing, &mount.Backing)
			e = e.With(mount)
		}
		if !m.workedOn(path.Path) {
			e = m.afterInspection(e, path.Path)
		}
	}
	m.update(e)
	m.forgetWaiters()
	m.planReclaims()
}

func (m *step) workedOn(path string) bool {
	c := m.callOn(path)
	return c != nil && c.stage > screening
}

// overlapped reports whether the driver had the path during the latest inspection.
func (m *step) overlapped(path string) bool {
	c := m.callOn(path)
	return c != nil && (c.stage == atDriver || c.stage == verifying && c.inspection > m.mounts.finished)
}

func (m *step) afterInspection(e rules.Entry, path string) rules.Entry {
	mount, known := e.Mount(path)
	if status, sure := m.mountStatus(mount); known && sure {
		return e.Inspected(mount, status, m.node.Now)
	}
	return e
}

func (m *step) mountStatus(mount rules.Mount) (status rules.MountStatus, sure bool) {
	path := m.mounts.status(mount.Path)
	if status = path.MountStatus; mount.IsStaging() {
		status.Pod = rules.PodGone
	}
	status.Flushing = m.seal.pass.running && m.seal.pass.step == Flush
	// Under containerd, systemd unmounts kubelet's paths before it signals any container.
	status.PoweringOff = path.KubeletStopped && slices.ContainsFunc(rules.PodsBehind(mount, m.entry().Claim, m.node.Pods), func(pod rules.Pod) bool {
		return !pod.Deleted || m.node.Stopping
	})
	return status, path.Err == nil && path.UsersErr == nil
}

func (event Scanned) apply(m *step) {
	if event.Loaded != nil && m.damage != nil {
		event.Loaded.apply(m)
	}
	if e := *m.entry(); len(event.Found) > 0 && m.damage == nil && len(m.mounts.found) == 0 {
		e.VolumeKey = event.Key
		m.update(e)
		m.mounts.found, m.mounts.foundBy = event.Found, m.mounts.started+1
	}
	m.mounts.wanted, m.store.retryAt = true, 0
	// Only this node's own records are watched.
	m.store.stale = m.store.stale || m.entry().NeedsHold() && !m.store.record.HeldBy(m.node.Journal)
}

// adoptFound adds the mounts that were made without the proxy. settle then records them, or reports who is in the way.
func (m *step) adoptFound(e rules.Entry) rules.Entry {
	if m.mounts.finished < m.mounts.foundBy {
		return e
	}
	for _, found := range m.mounts.found {
		mount, path := found.Mount, m.mounts.status(found.Mount.Path)
		if _, known := e.Mount(mount.Path); known || m.workedOn(mount.Path) || path.Err == nil && path.state() != mount.State {
			continue // A call came since the scan.
		}
		mount.Since, mount.Boot = m.node.Now.UTC(), m.node.Boot
		e.PV = cmp.Or(e.PV, found.PV)
		e = e.Adopting(mount)
		m.log(slog.LevelInfo, "adopted", slog.String("pod", mount.Pod.String()), slog.String("path", mount.Path))
	}
	m.mounts.found = nil
	return e
}
