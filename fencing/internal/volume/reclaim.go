package volume

import (
	"cmp"
	"log/slog"
	"slices"
	"time"

	"github.com/csi-fence/csi-fence/fencing/internal/rules"
)

const listTimeout = 5 * time.Second

// reclaimState is about the mounts that kubelet will never unmount, and that the proxy has the driver undo.
type reclaimState struct {
	unwantedSince map[string]rules.Instant
	// failures counts kubelet's attempts too.
	failures    map[string]rules.UndoFailures
	pausedUntil rules.Instant
	lastCall    CallID
}

// planReclaims follows each inspection. It gives kubelet two reconcile intervals to come first, unless a seal is waiting.
func (m *step) planReclaims() {
	e, now, last := m.entry(), m.clock.Now, m.reclaim.unwantedSince
	m.reclaim.unwantedSince = nil
	resetAtStake := e.Promised() && e.Seal != rules.Unsealed && !m.seal.confirmed && m.node.Overdue
	for _, mount := range e.Mounts {
		// Mounts of a path that is kept open are refused, so they do not start the wait again.
		when, inCall := m.mayReclaim(mount), m.callOn(mount.Path) != nil
		if inCall && !mount.KeptOpen || when == rules.ReclaimNever || when == rules.ReclaimIfUnwanted && m.wanted(mount, m.node.Pods, m.node.PodsKnown) {
			continue
		}
		since := cmp.Or(last[mount.Path], now)
		if !inCall && (when == rules.ReclaimNow || now.Sub(since) >= 2*m.node.ReconcileInterval) &&
			now >= max(m.reclaim.pausedUntil, m.reclaim.failures[mount.Path].RetryAt(resetAtStake)) {
			m.startReclaim(mount, false)
			continue
		}
		if m.reclaim.unwantedSince == nil {
			m.reclaim.unwantedSince = map[string]rules.Instant{}
		}
		m.reclaim.unwantedSince[mount.Path] = since
	}
}

func (m *step) startReclaim(mount rules.Mount, yields bool) {
	m.reclaim.lastCall--
	arrived := CallArrived{Call: m.reclaim.lastCall, Op: reclaim, Key: m.entry().VolumeKey, Want: rules.Want{Mount: mount}}
	m.calls = append(m.calls, call{CallArrived: arrived, yields: yields})
}

func (m *step) mayReclaim(mount rules.Mount) rules.Reclaim {
	status, sure := m.mountStatus(mount)
	if !sure || m.node.Observing && mount.State != rules.InDoubt {
		return rules.ReclaimNever
	}
	return rules.MayReclaim(*m.entry(), mount, status)
}

// wanted reports whether kubelet may still have a use for a mount.
func (m *step) wanted(mount rules.Mount, pods []rules.Pod, known bool) bool {
	e := m.entry()
	// Nothing is published from a path that the proxy has begun to unstage, so it may as well finish.
	// One that is kept open blocks every new mount until its unmount has finished, so a waiting pod is no reason to keep it.
	if m.mounts.status(mount.Path).Forgotten || mount.Path == e.Reclaimed || mount.KeptOpen {
		return false
	}
	// The entry may have no claim, or another than a waiting pod's.
	awaited := mount.IsStaging() && slices.ContainsFunc(m.activeWaiters(m.clock.Now), func(w waiter) bool {
		return e.Claim.Name == "" || len(rules.PodsBehind(w.Mount, e.Claim, pods)) > 0
	})
	return !known || awaited || len(rules.PodsBehind(mount, e.Claim, pods)) > 0
}

// screenReclaim checks again, with the API server's own word and a new inspection, before the driver is called.
func (m *step) screenReclaim(c *call) {
	e := *m.entry()
	mount, known := e.Mount(c.Want.Path)
	when := m.mayReclaim(mount)
	if c.yields && when != rules.ReclaimNever {
		when = rules.ReclaimAfterPause
	}
	if when == rules.ReclaimIfUnwanted && !m.listPods(c, listTimeout) || !m.inspected(&c.inspection) {
		return
	}
	// A publish that is still being decided may rest on the staging path.
	needed := mount.IsStaging() && m.findCall(func(other *call) bool { return other.Want.Path != mount.Path && !m.isYielded(other) }) != nil
	if !known || needed || when == rules.ReclaimNever || when == rules.ReclaimIfUnwanted && m.wanted(mount, c.list.Pods, c.list.Err == nil) {
		m.reclaim.pausedUntil = m.clock.Now.Add(retryPause)
		m.enter(c, ended)
		return
	}
	if mount.IsStaging() && mount.State != rules.InDoubt {
		if e.Reclaimed = mount.Path; when == rules.ReclaimNow {
			m.update(e) // A seal is waiting, and a full disk is no reason to reset the node.
		} else if done, err := m.commit(e); !done {
			if err != nil {
				m.answer(c, c.undecided(err))
			}
			return
		}
	}
	if m.turn.yielded = m.turn.yielded || c.yields; c.yields {
		m.log(slog.LevelInfo, "unstaging, so that another node can have its turn", slog.String("path", mount.Path))
	} else {
		m.log(slog.LevelInfo, "undoing a mount that kubelet forgot", slog.String("path", mount.Path))
	}
	m.enter(c, journaling)
}

func (m *step) reclaimEnded(c *call) {
	if c.refusal != nil {
		c.failure = c.refusal.Message
	}
	if c.failure != "" {
		m.reclaim.pausedUntil = m.clock.Now.Add(retryPause)
		m.log(slog.LevelWarn, "cannot undo a mount that kubelet forgot: the driver's log has the reason", slog.String("path", c.Want.Path), slog.String("code", c.failure))
	}
}
