package volume

import (
	"log/slog"
	"slices"
	"time"

	"github.com/csi-fence/csi-fence/fencing"
	"github.com/csi-fence/csi-fence/fencing/internal/cluster"
	"github.com/csi-fence/csi-fence/fencing/internal/rules"
	"github.com/csi-fence/csi-fence/lease"
)

const (
	// podLag is how much later than kubelet the proxy may hear of a pod.
	podLag  = 5 * time.Second
	podPoll = 200 * time.Millisecond
)

// beginWait holds a call open for another node's release, because kubelet's back-off would delay a handover by up to two minutes.
func (m *step) beginWait(c *call) {
	if c.refusal = m.heldRefusal(c, fencing.Held, m.store.record); m.node.Observing {
		m.refuseMount(c, c.refusal)
		return
	}
	m.addWaiter(c, c.refusal)
	m.waiters[m.waiterOn(c.Want.Path)].sawHolder = true
	c.waited, c.hadPods, c.told = true, len(m.podsBehind(c)) > 0, m.podsToTell(c)
	m.emit(WatchHolder{c.Call, m.store.record.Revision})
	m.enter(c, waiting)
}

func (event HolderChanged) apply(m *step) {
	if c := m.call(event.Call); c != nil && c.stage == waiting {
		m.enter(c, consulting)
	}
}

// givesUp reports whether time is out, or the pod or the proxy is on its way out.
func (m *step) givesUp(c *call) bool {
	deleted := c.hadPods && m.node.PodsKnown && !slices.ContainsFunc(m.podsBehind(c), rules.Pod.Active)
	return m.outOfTime(c) || m.node.Stopping || deleted || m.after(c, podLag) && m.abandoned(c)
}

func (m *step) wait(c *call) {
	if m.givesUp(c) || m.node.Observing {
		m.refuseMount(c, c.refusal)
		return
	}
	// kubelet makes no call for the node's other pods that wait for the volume, while this one is open.
	for _, pod := range m.node.Pods {
		if pod.Pending && pod.Active() && pod.Writes(m.entry().Claim) && !slices.Contains(c.told, pod.Pod) {
			m.emit(Announce{Reason: cluster.EventRefused, Message: c.refusal.Message, Pods: []lease.Pod{pod.Pod}})
			c.told = append(slices.Clip(c.told), pod.Pod)
		}
	}
	m.clock.WakeIn(podPoll)
}

// abandoned reports whether the pods behind a call have gone. kubelet can repeat a call just after its pod was deleted,
// and admitting that one, on a switch to observe mode, would mount a held volume for nobody.
func (m *step) abandoned(c *call) bool {
	claim := m.store.record.Claim
	return m.node.PodsKnown && claim.Name != "" && !slices.ContainsFunc(rules.PodsBehind(c.Want.Mount, claim, m.node.Pods), rules.Pod.Active)
}

func (m *step) podsBehind(c *call) []rules.Pod {
	return rules.PodsBehind(c.Want.Mount, m.entry().Claim, m.node.Pods)
}

// podsToTell returns whom to tell about a call. A stage that no known pod leads to gives one pod with no name.
func (m *step) podsToTell(c *call) (names []lease.Pod) {
	for _, pod := range m.podsBehind(c) {
		names = append(names, pod.Pod)
	}
	if len(names) == 0 {
		return []lease.Pod{c.Want.Pod}
	}
	return names
}

// waiter is a refused path, with the times of the first and the latest call for it.
type waiter struct {
	rules.Waiter
	began, asked rules.Instant
	// sawHolder is set once it has waited for another node.
	sawHolder bool
}

func (s *State) waiterOn(path string) int {
	return slices.IndexFunc(s.waiters, func(w waiter) bool { return w.Mount.Path == path })
}

// addWaiter tells the pod at once, and the node's record soon after.
func (m *step) addWaiter(c *call, refusal *fencing.Refusal) {
	if m.waiterOn(c.Want.Path) < 0 {
		m.waiters = append(m.waiters, waiter{Waiter: rules.Waiter{Volume: m.name, Mount: c.Want.Mount}, began: m.clock.Now})
	}
	w, pods := &m.waiters[m.waiterOn(c.Want.Path)], m.podsToTell(c)
	if w.Reason != refusal.Reason || w.Message != refusal.Message || !slices.Equal(w.Pods, pods) {
		m.log(slog.LevelInfo, "refused", slog.String("pod", pods[0].String()), slog.String("reason", string(refusal.Reason)), slog.String("detail", refusal.Message))
		m.emit(SaveWaiters{})
	}
	m.emit(Announce{Reason: cluster.EventRefused, Message: refusal.Message, Pods: pods})
	w.Pods, w.Reason, w.Message, w.asked = pods, refusal.Reason, refusal.Message, m.clock.Now
}

// removeWaiter reports whether the call's path was waiting.
func (m *step) removeWaiter(c *call) bool {
	i := m.waiterOn(c.Want.Path)
	if i >= 0 {
		m.emit(Count{Metric: Waits, Value: m.clock.Now.Sub(m.waiters[i].began)})
		m.emit(SaveWaiters{})
		m.waiters = slices.Delete(m.waiters, i, i+1)
	}
	return i >= 0
}

// apply lists a waiter from the first heartbeat on, since kubelet may not ask again for two minutes.
// The list is saved after the mount, so it can name one that was admitted.
func (event WaiterLoaded) apply(m *step) {
	if _, admitted := m.entry().Mount(event.Mount.Path); !admitted {
		began := m.clock.Now.Add(-max(0, m.node.Now.Sub(event.Mount.Since)))
		m.waiters = append(m.waiters, waiter{Waiter: rules.Waiter(event), began: began, asked: m.clock.Now})
	}
}

func (s *State) expired(w waiter, now rules.Instant) bool {
	return s.callOn(w.Mount.Path) == nil && now.Sub(w.asked) > rules.WaiterLifetime
}

// activeWaiters returns those that kubelet still asks for.
func (s *State) activeWaiters(now rules.Instant) []waiter {
	return slices.DeleteFunc(slices.Clone(s.waiters), func(w waiter) bool { return s.expired(w, now) })
}

// forgetWaiters keeps an expired one that kubelet may still unpublish, however late, while that call could harm a mount of this node.
func (m *step) forgetWaiters() {
	before := len(m.waiters)
	m.waiters = slices.DeleteFunc(m.waiters, func(w waiter) bool {
		return m.expired(w, m.clock.Now) && (len(m.entry().Mounts) == 0 || m.mounts.status(w.Mount.Path).Forgotten)
	})
	if len(m.waiters) < before {
		m.emit(SaveWaiters{})
	}
}
