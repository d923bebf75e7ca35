// Package rules makes every decision of the agent and the controller.
// It has no clock and no I/O: state, event and time go in, and a decision comes out for the caller to carry out.
package rules

import (
	"slices"
	"time"

	"github.com/csi-fence/csi-fence/lease"
)

// MountState is what the node knows of one path.
type MountState string

// The states of a mount. In each of them the path keeps the volume held.
const (
	// InDoubt was forwarded and has no OK. It may yet appear, so only the opposite call ends the doubt.
	InDoubt MountState = "in-doubt"
	// Mounted was seen in the mount table.
	Mounted MountState = "mounted"
	// Prepared was staged by a driver that mounts nothing for it, as most do for raw block.
	Prepared MountState = "prepared"
	// Unmounting has no OK for its unmount. A filesystem leaves the mount table before its last write.
	Unmounting MountState = "unmounting"
	// Unmounted is gone from the node, while its pod or another process may still have it open.
	Unmounted MountState = "unmounted"
)

// Mount is one staging or target path.
type Mount struct {
	Path string `json:"path"`
	// Pod is empty for a staging path.
	Pod      lease.Pod  `json:"pod,omitzero"`
	ReadOnly bool       `json:"readOnly,omitempty"`
	State    MountState `json:"state"`
	// Since is when State began, for display.
	Since time.Time `json:"since"`
	// Boot is the one in which the driver was last asked for the mount, or it was seen.
	Boot    string  `json:"boot,omitempty"`
	Backing Backing `json:"backing,omitzero"`
	// KeptOpen is set while it is Unmounted, its pod is gone, and something else still has the Backing open.
	KeptOpen bool `json:"keptOpen,omitempty"`
}

// IsStaging reports whether m is the volume's staging path.
func (m Mount) IsStaging() bool { return m.Pod.UID == "" }

func (m Mount) writes() bool { return !m.IsStaging() && !m.ReadOnly }

// Seal is why a volume's writers are stopped.
type Seal string

// The seals, from the mildest.
const (
	Unsealed Seal = ""
	// SealPromise keeps the promise. It is lifted if the volume turns out to be ours still.
	SealPromise Seal = "promise"
	// SealAsked answers a request on the record, and ends in a release.
	SealAsked Seal = "asked"
	// SealShut is for a volume that is unmounted while sealed. It may be another node's by now.
	SealShut Seal = "shut"
	// SealLost is for a volume that is known to be taken.
	SealLost Seal = "lost"
)

// ForGood reports whether the mounts never write again, not even to unmount.
func (s Seal) ForGood() bool { return s == SealShut || s == SealLost }

// Entry is what one node's journal says of one volume. Its methods return changed copies.
type Entry struct {
	lease.Subject
	// Policy has no scope until it has been read.
	Policy lease.Policy `json:"policy"`
	// Unsealable is what the mounts turned out to be. It makes an auto volume manual, first in its record and then here,
	// and declines an operator's request to seal.
	Unsealable bool `json:"unsealable,omitempty"`
	// Token is the last that the store confirmed as this node's, and Writer the pod that got it.
	// Mounts that were adopted, or admitted in observe mode, start with none.
	Token  lease.Token `json:"token,omitempty"`
	Writer lease.Pod   `json:"writer,omitzero"`
	Since  time.Time   `json:"since,omitzero"`
	// Claiming is set while a write that would record such mounts may have landed.
	Claiming bool    `json:"claiming,omitempty"`
	Seal     Seal    `json:"seal,omitempty"`
	Mounts   []Mount `json:"mounts,omitempty"`
	// Reclaimed is a staging path that the proxy unstaged by itself. kubelet may still think it staged.
	Reclaimed string `json:"reclaimed,omitempty"`
}

func (e Entry) equal(o Entry) bool {
	return e.Subject == o.Subject && e.Policy == o.Policy && e.Unsealable == o.Unsealable && e.Token == o.Token && e.Writer == o.Writer &&
		e.Since.Equal(o.Since) && e.Claiming == o.Claiming && e.Seal == o.Seal && slices.Equal(e.Mounts, o.Mounts) && e.Reclaimed == o.Reclaimed
}

func gates(policy lease.Policy, m Mount) bool {
	fenced := policy.Scope == lease.ScopePod || policy.Scope == lease.ScopeNode
	return fenced && (!policy.Shared || m.writes())
}

// Gated returns the mounts that need the hold.
func (e Entry) Gated() []Mount {
	return slices.DeleteFunc(slices.Clone(e.Mounts), func(m Mount) bool { return !gates(e.Policy, m) })
}

// NeedsHold reports whether any mount needs the hold.
func (e Entry) NeedsHold() bool {
	return slices.ContainsFunc(e.Mounts, func(m Mount) bool { return gates(e.Policy, m) })
}

// Holds reports whether the record is, or may be, this node's for mounts that need it. Only Edit changes the policy meanwhile.
func (e Entry) Holds() bool { return (e.Token != 0 || e.Claiming) && e.NeedsHold() }

// Promised reports whether the node's promise covers the volume.
func (e Entry) Promised() bool {
	return e.Policy.Failover == lease.FailoverAuto && e.Holds() && e.Seal != SealLost
}

// Empty reports whether there is nothing left to remember.
func (e Entry) Empty() bool {
	return len(e.Mounts) == 0 && e.Token == 0 && e.Reclaimed == ""
}

// Mount returns the mount at path.
func (e Entry) Mount(path string) (Mount, bool) {
	i := slices.IndexFunc(e.Mounts, func(m Mount) bool { return m.Path == path })
	if i < 0 {
		return Mount{}, false
	}
	return e.Mounts[i], true
}

// Writers returns the pods that can write, in the order that they came.
func (e Entry) Writers() []lease.Pod { return e.podsWith(Mount.writes) }

// SealBlockers is what a seal has found in its way, beyond what the entry shows.
type SealBlockers struct {
	// Absent are the paths in doubt that are not mounted.
	Absent []string
	// Busy is whether the filesystem keeps refusing to become read-only, as it does while anyone has a deleted file open.
	Busy bool
}

// PodsToKill returns the pods that a seal stops: the writers, and the readers that stand in its way.
func (e Entry) PodsToKill(found SealBlockers) []lease.Pod {
	// The shutdown follows at once, and leaves no remount to help.
	busy := found.Busy && !e.Seal.ForGood()
	return e.podsWith(func(m Mount) bool {
		// Only an unmount ends the doubt, and the proxy makes none under a running pod.
		unfinished := Doubtful(m, !slices.Contains(found.Absent, m.Path))
		// The pod keeps the filesystem open where no path leads to it, and its exit would write.
		outOfReach := m.State == Unmounted && !e.MountedBesides(m.Path)
		return m.writes() || (busy || unfinished || outOfReach) && !m.IsStaging() && gates(e.Policy, m)
	})
}

func (e Entry) podsWith(counts func(Mount) bool) []lease.Pod {
	var pods []lease.Pod
	for _, m := range e.Mounts {
		if counts(m) && !hasPod(pods, m.Pod) {
			pods = append(pods, m.Pod)
		}
	}
	return pods
}

func hasPod(pods []lease.Pod, pod lease.Pod) bool {
	return slices.ContainsFunc(pods, func(p lease.Pod) bool { return p.UID == pod.UID })
}

// With adds or replaces a mount.
func (e Entry) With(m Mount) Entry {
	e.Mounts = slices.Clone(e.Mounts)
	if i := slices.IndexFunc(e.Mounts, func(old Mount) bool { return old.Path == m.Path }); i >= 0 {
		e.Mounts[i] = m
	} else {
		e.Mounts = append(e.Mounts, m)
	}
	return e
}

// Without drops a mount. A seal ends with the last mount that it was for.
func (e Entry) Without(path string) Entry {
	e.Mounts = slices.DeleteFunc(slices.Clone(e.Mounts), func(m Mount) bool { return m.Path == path })
	if !e.NeedsHold() {
		e.Seal, e.Claiming, e.Unsealable = Unsealed, false, false
	}
	return e
}

// Moved puts the mount at path, if there is one, into a state.
func (e Entry) Moved(path string, state MountState, now time.Time) Entry {
	m, ok := e.Mount(path)
	if !ok || m.State == state {
		return e
	}
	m.State, m.Since, m.KeptOpen = state, now.UTC(), m.KeptOpen && state == Unmounting
	return e.With(m)
}

// Failed notes that the driver answered a mount with an error. Even a repeat may have left it at work.
func (e Entry) Failed(path string, now time.Time) Entry {
	if m, _ := e.Mount(path); m.State == Mounted || m.State == Unmounted {
		return e.Moved(path, InDoubt, now)
	}
	return e
}

// AtRest reports whether the driver has finished with every mount.
func (e Entry) AtRest() bool {
	return !slices.ContainsFunc(e.Mounts, func(m Mount) bool { return m.State != Mounted && m.State != Prepared })
}

// EndedByReboot reports whether all that needs the hold is from an earlier boot, so that nothing here can have written in this one.
func (e Entry) EndedByReboot(boot string) bool {
	return !slices.ContainsFunc(e.Gated(), func(m Mount) bool { return m.Boot == "" || m.Boot == boot })
}

// Lingers reports whether a release is waiting only for the last process that has the volume open.
func (e Entry) Lingers() bool {
	return slices.ContainsFunc(e.Mounts, func(m Mount) bool { return m.State == Unmounted })
}

// KeptOpen returns a mount whose filesystem or device has outlived its path.
func (e Entry) KeptOpen() (Mount, bool) {
	if i := slices.IndexFunc(e.Mounts, func(m Mount) bool { return m.KeptOpen }); i >= 0 {
		return e.Mounts[i], true
	}
	return Mount{}, false
}

// disowned forgets a token that no mount needs. Its release may be under way, and must not look like a later mount's loss.
func (e Entry) disowned() Entry {
	if !e.NeedsHold() {
		e.Token, e.Writer = 0, lease.Pod{}
	}
	return e
}

// Described takes a volume's names as just read, and its policy unless it is held.
func (e Entry) Described(subject lease.Subject, policy lease.Policy) Entry {
	e = e.disowned()
	// A stage whose PV could not be found went by the defaults. Under a promise even that guess has to stand.
	if guessed := e.PV == "" && subject.PV != "" && !e.Promised(); guessed || !e.Holds() {
		e.Policy = policy
	}
	e.Subject = subject
	return e
}

// Named takes the names of the mounts' pods. A raw block mount does not show whether it is read-only; its pod does.
func (e Entry) Named(pods []Pod) Entry {
	for _, m := range e.Mounts {
		if pod, ok := FindPod(pods, m.Pod.UID); ok && m.Pod.Name == "" {
			m.Pod, m.ReadOnly = pod.Pod, m.ReadOnly || pod.Uses(e.Claim) && !pod.Writes(e.Claim)
			e = e.With(m)
		}
	}
	return e
}

// Adopting adds a mount that the store did not grant.
func (e Entry) Adopting(m Mount) Entry {
	e = e.disowned()
	if m.Path == e.Reclaimed {
		e.Reclaimed = ""
	}
	if old, known := e.Mount(m.Path); known && m.Backing == (Backing{}) {
		m.Backing = old.Backing // It may still be open, whatever becomes of this mount.
	}
	return e.With(m)
}

// Recorded notes what the store has confirmed.
func (e Entry) Recorded(r lease.Volume, journal lease.JournalID) Entry {
	e.Claiming = false
	if r.HeldBy(journal) {
		e.Token, e.Writer, e.Since = r.Token, r.Hold.Writer, r.Hold.Since
	} else {
		e.Token, e.Writer = 0, lease.Pod{}
	}
	return e
}

// Sealed raises the seal to at least this one.
func (e Entry) Sealed(seal Seal) Entry {
	order := []Seal{Unsealed, SealPromise, SealAsked, SealShut, SealLost}
	if e.NeedsHold() && slices.Index(order, seal) > slices.Index(order, e.Seal) {
		e.Seal = seal
	}
	return e
}
