package sim

import (
	"errors"
	"slices"
	"strconv"
	"syscall"
	"time"

	"github.com/csi-fence/csi-fence/fencing/internal/host"
	"github.com/csi-fence/csi-fence/fencing/internal/rules"
	"github.com/csi-fence/csi-fence/lease"
)

// machine stands in for host.Machine, and answers as that package's tests show Linux to.
type machine struct{ *process }

func (m machine) Now() rules.Instant    { return m.clock.now() }
func (m machine) Boot() (string, error) { return strconv.Itoa(m.boot), nil }
func (machine) Inline(string) bool      { return false }
func (machine) CanSeal() bool           { return true }
func (machine) HasWatchdog() bool       { return true }

func (machine) RemoveStaging(string) error { return nil }
func (machine) MakeStaging(string) error   { return nil }

func (machine) Pinned(string) (bool, error) { return false, nil }
func (machine) Unsealed(host.Volume) bool   { return false }

func (machine) Openers(rules.Backing) []rules.Opener { return nil }

func (m machine) WhyUnsealable(v host.Volume) (why error) {
	m.node.w.do(func() {
		if a := m.attachment(v); a != nil && m.outOfReach(a, v) {
			why = errOutOfReach
		}
	})
	return why
}

func (m machine) outOfReach(a *attachment, v host.Volume) bool {
	return len(a.mounts) == 0 && a.open && slices.Contains(v.Backings, m.backingOf(a))
}

func (m machine) KubeletStopped() (stopped bool) {
	m.node.w.do(func() { stopped = m.node.kubelet.life == nil })
	return stopped
}

func (m machine) Backing(path string) (backing rules.Backing, err error) {
	err = m.act(func() error {
		for _, a := range m.node.attached {
			if a.medium == filesystem && a.has(path) {
				backing = m.backingOf(a)
			}
		}
		return nil
	})
	return backing, err
}

func (m machine) backingOf(a *attachment) rules.Backing {
	return rules.Backing{Boot: strconv.Itoa(m.boot), Device: a.ID}
}

func (m machine) Open(backing rules.Backing) (open bool, err error) {
	err = m.act(func() error {
		open = slices.ContainsFunc(m.node.attached, func(a *attachment) bool { return a.open && m.backingOf(a) == backing })
		return nil
	})
	return open, err
}

// attachment returns nil for a record that the world has no volume for.
func (m machine) attachment(v host.Volume) *attachment {
	if i := slices.IndexFunc(m.node.w.volumes, func(other *volume) bool { return other.name == v.Name }); i >= 0 {
		return m.node.attached[i]
	}
	return nil
}

func (m machine) Mounted(path string) (present bool, err error) {
	err = m.act(func() error {
		present = slices.ContainsFunc(m.node.attached, func(a *attachment) bool { return a.has(path) })
		return nil
	})
	return present, err
}

func (m machine) Forgotten(path string) (forgotten bool) {
	m.node.w.do(func() { forgotten = !m.node.kubelet.directories[path] })
	return forgotten
}

func (m machine) Scan(_ string, known func(string) bool) (found []host.Found, err error) {
	err = m.act(func() error {
		for _, a := range m.node.attached {
			for _, mount := range a.mounts {
				if !known(mount.path) && m.node.kubelet.directories[mount.path] {
					parsed := host.Path{Root: kubeletDir, Pod: mount.pod, PV: a.PV, Block: a.medium == rawBlock}
					found = append(found, host.Found{VolumeID: a.ID, Path: mount.path, Parsed: parsed, Present: true, ReadOnly: mount.readOnly})
				}
			}
		}
		return nil
	})
	return found, err
}

func (m machine) Pod(uid lease.PodUID) (state rules.PodState, err error) {
	err = m.act(func() error {
		if c := m.node.container(uid); c == nil {
			state = rules.PodGone
		} else if !c.running {
			state = rules.PodEmpty
		}
		return nil
	})
	return state, err
}

func (m machine) KillPods(v host.Volume) error {
	n := m.node
	return m.act(func() (err error) {
		a := m.attachment(v)
		if a.excuse.sealed = a.excuse.sealed || a.mayBeSealed(); n.leaving.reasons > 0 {
			n.w.reach(LeftSealed)
		}
		a.sealerWaitsSince = 0
		n.freezeOnly(v.Name, v.Writers)
		for _, uid := range v.Writers {
			if c := n.container(uid); c != nil && c.running {
				if err = host.ErrStillRunning; !c.killed {
					n.w.tracef("%s kills pod %s", n.name, c.Name)
					n.w.judgeStop(c)
					c.kill()
					n.step(sealing)
				}
			}
		}
		return err
	})
}

func (n *node) freezeOnly(volume lease.Name, pods []lease.PodUID) {
	if !slices.Equal(n.frozenBy[volume], pods) {
		n.frozenBy[volume] = pods
		n.kubelet.poke()
	}
}

var errOutOfReach = errors.New("it is open where no path leads to it")

// onStorage acts on what is mounted at the volume's paths, once the storage answers.
// own is the guard's verdict, and refusal its error.
func (m machine) onStorage(v host.Volume, what string, act func(a *attachment, own bool, refusal error) error) error {
	n, a := m.node, m.attachment(v)
	if a == nil {
		return nil
	}
	listed := func(m mount) bool { return slices.Contains(v.Paths, m.path) }
	return m.await(m.life, func(reply func(error)) {
		// A raw device is flushed by its number, so it needs no path.
		if !slices.ContainsFunc(a.mounts, listed) && (a.medium != rawBlock || !a.dirty) {
			if m.outOfReach(a, v) && !a.shut {
				reply(errOutOfReach)
			} else {
				reply(nil)
			}
			return
		}
		n.later(n.w.dice(n.name, a.PV, what).upTo(80*time.Millisecond), func() {
			a.whenStorageAnswers(func() {
				var refusal error
				own := a.medium == filesystem && slices.ContainsFunc(a.mounts, listed)
				if own && slices.ContainsFunc(a.mounts, func(m mount) bool { return !listed(m) }) {
					own, refusal = false, host.ErrUnsealable
				}
				if m.life.Err() == nil {
					reply(act(a, own, refusal))
					n.step(sealing)
				}
			})
		})
	})
}

func (m machine) Quiesce(v host.Volume) error {
	w := m.node.w
	return m.onStorage(v, "quiesce", func(a *attachment, own bool, refusal error) error {
		switch {
		case own && a.readOnly && a.quiesced:
			return nil
		case a.shut || !a.reachesStorage():
			return syscall.EIO
		case a.dirty:
			w.judgeWrite(a, "a flush")
		}
		if a.dirty = a.written(); own && (a.dirty || a.hasDeletedFile()) {
			return syscall.EBUSY
		}
		w.tracef("%s has quiesced %s", m.node.name, a.PV)
		a.readOnly, a.quiesced, a.protected = a.readOnly || own, a.quiesced || own, a.protected || own
		return refusal
	})
}

func (m machine) ShutDown(v host.Volume) error {
	return m.onStorage(v, "shut down", func(a *attachment, own bool, refusal error) error {
		if own && !a.shut {
			m.node.w.tracef("%s shuts %s down", m.node.name, a.PV)
			m.node.w.judgeShutDown(a)
			a.shut, a.dirty = true, false
		}
		return refusal
	})
}

func (m machine) Unprotect(v host.Volume) error {
	return m.act(func() error {
		if a := m.attachment(v); a != nil {
			a.protected = false
		}
		return nil
	})
}

func (m machine) Unseal(v host.Volume) error {
	n, a := m.node, m.attachment(v)
	if a == nil {
		return nil
	}
	var quiesced bool
	if n.w.do(func() { quiesced, a.sealerWaitsSince = a.quiesced, n.w.now() }); quiesced {
		if err := m.onStorage(v, "unseal", func(a *attachment, own bool, refusal error) error {
			if own && a.shut {
				return host.ErrShutDown
			} else if own {
				n.w.tracef("%s makes %s writable again", n.name, a.PV)
				n.w.reach(Resumed)
				a.readOnly, a.protected = false, false
				n.w.judgeWriters(a.volume)
			}
			return refusal
		}); err != nil {
			return err
		}
	}
	return m.act(func() error {
		a.quiesced, a.excuse.sealed = a.quiesced && !quiesced, false
		n.freezeOnly(v.Name, nil)
		return nil
	})
}

func (m machine) WatchdogArmedBy(lease.JournalID) (armed bool) {
	m.node.w.do(func() { armed = m.node.watchdog.due != 0 })
	return armed
}

func (m machine) OpenWatchdog(_ lease.JournalID, timeout time.Duration) (host.Watchdog, error) {
	n := m.node
	if err := m.act(func() error {
		if n.watchdog.holder != nil {
			return syscall.EBUSY
		}
		n.w.tracef("%s opens its watchdog", n.name)
		n.watchdog.holder, n.watchdog.timeout = m.process, timeout
		n.feed()
		return nil
	}); err != nil {
		return nil, err
	}
	return device(m), nil
}

// device is an open watchdog.
type device struct{ *process }

func (d device) Feed() error { return d.act(func() error { d.node.feed(); return nil }) }

func (d device) Disarm() error {
	return d.act(func() error {
		d.node.w.tracef("%s disarms its watchdog", d.node.name)
		d.node.watchdog.holder, d.node.watchdog.due = nil, 0
		return nil
	})
}
