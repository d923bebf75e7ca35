package volume

import (
	"cmp"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"syscall"
	"time"

	"github.com/csi-fence/csi-fence/fencing/internal/cluster"
	"github.com/csi-fence/csi-fence/fencing/internal/host"
	"github.com/csi-fence/csi-fence/fencing/internal/rules"
)

const (
	// passPause is how soon a process that enters a sealed pod is killed. It is frozen meanwhile.
	passPause = 200 * time.Millisecond
	// dyingPause is the pause in a seal's first second, while the killed processes end.
	dyingPause = 20 * time.Millisecond
	// busyAfter lets the kernel close what killed writers had open, before a busy filesystem is blamed on its readers.
	busyAfter = 300 * time.Millisecond
	// sealTimeout is how long a call waits for a seal to be finished or lifted.
	sealTimeout = 5 * time.Second
)

// SealStep is one step of a seal. A pass takes those that are needed, in this order. Passes repeat while the volume is sealed.
type SealStep int

// The steps.
const (
	// KillReaders is for a filesystem that keeps refusing to become read-only. KillPods thaws them again.
	KillReaders SealStep = iota + 1
	// KillPods freezes and kills the writers, and the readers that stand in the way.
	KillPods
	// CheckReadOnly finds out whether something has made the volume writable again.
	CheckReadOnly
	// Flush writes out what the writers left, and makes the volume read-only. That confirms the seal.
	Flush
	// ShutDown keeps the filesystem from writing even when it is unmounted. It cannot be undone.
	ShutDown
	// Lift is the only step for a volume that is no longer sealed. It makes it writable, and thaws its pods.
	Lift
)

// sealState is how far the node has got with the entry's seal. A restart forgets it, and the seal is applied again.
type sealState struct {
	// owed is set from an overdue promise until the entry is sealed.
	owed bool
	// applied lasts from the beginning of a seal until it is lifted.
	applied bool
	since   time.Time
	began   rules.Instant
	// confirmed means that the volume writes nothing more, and shutDown that it will not write at its unmount either.
	confirmed, shutDown bool
	// undone means that something made the volume writable after the seal was confirmed.
	undone bool
	// problem is that of the last whole pass.
	problem error
	busy    busyStreak

	pass sealPass
	// The next pass is due at nextAt, or at once if the entry has changed.
	nextAt  rules.Instant
	changed bool
}

type sealPass struct {
	// step is the latest, and running whether it is under way. It is zero between passes.
	step    SealStep
	running bool
	// void means that a change of the entry has made the pass worthless.
	void                bool
	inspection          int
	problem, readersErr error
}

// busyStreak is a run of refusals by the filesystem to become read-only.
type busyStreak struct {
	since, latest rules.Instant
	// One kill is enough: with the writers dead, no more files are deleted.
	readersKilled bool
}

// complete is when the volume may be released. One that is sealed for good is about to be unmounted, so it is shut down first.
func (s *sealState) complete(seal rules.Seal) bool {
	return s.confirmed && (s.shutDown || !seal.ForGood())
}

func (s *sealState) whyNotDone() error {
	return cmp.Or(s.problem, errors.New("its storage does not answer"))
}

func (m *step) startSeal() {
	if m.seal.changed = true; !m.seal.applied {
		m.seal.applied, m.seal.since, m.seal.began = true, m.node.Now.UTC(), m.clock.Now
	}
}

// sealChanged reacts to a change of an entry that is or was sealed.
func (m *step) sealChanged(last *rules.Entry) {
	s, e := &m.seal, m.entry()
	if e.Seal == rules.Unsealed || len(e.Mounts) > len(last.Mounts) {
		s.pass.void, s.confirmed, s.shutDown, s.undone = true, false, false, s.undone && e.Seal != rules.Unsealed
	}
	switch {
	case last.Seal == rules.Unsealed && e.Seal == rules.SealLost && e.EndedByReboot(m.node.Boot):
		// A staging path with nothing mounted outlasts a reboot. An alarm would tell the operator that the node was not off.
		m.log(slog.LevelInfo, "a volume was taken while the node was off")
	case last.Seal == rules.Unsealed:
		cause := e.Seal
		if cause == rules.SealShut {
			cause = rules.SealPromise
		}
		m.emit(Count{Metric: Seals, Label: string(cause)})
		m.alarm(cluster.EventSealed, rules.SealedMessage(*e, m.node.Node))
	case e.Seal == rules.Unsealed && e.NeedsHold():
		m.alarm(cluster.EventResumed, fmt.Sprintf("volume %s is still held by node %s, and its writers resume.", e.Subject, m.node.Node))
	}
	m.startSeal()
}

// mountAppeared is for a call that the driver has finished late. A shutdown that came before it has not reached its filesystem.
func (m *step) mountAppeared() {
	if s := &m.seal; s.shutDown || s.pass.step == ShutDown {
		s.shutDown, s.pass.void, s.changed = false, true, true
	}
}

// advanceSeal starts the next step that makes the node match the entry's seal.
func (m *step) advanceSeal() {
	s, pass, e := &m.seal, &m.seal.pass, m.entry()
	if !s.applied || pass.running {
		return
	}
	if pass.void || pass.step == 0 {
		if *pass = (sealPass{}); !s.changed && !m.clock.Reached(s.nextAt) || e.Seal == rules.Unsealed && (s.owed || !m.kept()) {
			return
		}
		s.changed = false
	}
	blockers := rules.SealBlockers{Absent: m.absentInDoubt()}
	withReaders := rules.SealBlockers{Absent: blockers.Absent, Busy: true}
	switch {
	case pass.step == 0 && e.Seal == rules.Unsealed:
		m.doSealStep(Lift, blockers)
	case pass.step == 0 && !s.busy.readersKilled && s.busy.latest.Sub(s.busy.since) > busyAfter && len(e.PodsToKill(withReaders)) > len(e.PodsToKill(blockers)):
		m.doSealStep(KillReaders, withReaders)
	case pass.step < KillPods:
		m.doSealStep(KillPods, blockers)
	case pass.step < CheckReadOnly && s.confirmed && !s.shutDown:
		m.doSealStep(CheckReadOnly, blockers)
	// Nothing is flushed of a volume that is lost, or whose seal was undone: it would land on top of the new holder's writes.
	// One that may be ours is flushed before it is shut down, even if its pods could not be killed.
	case pass.step < Flush && !s.confirmed && !s.undone && e.Seal != rules.SealLost && (pass.problem == nil || e.Seal == rules.SealShut && !s.shutDown):
		if m.inspected(&pass.inspection) {
			pass.problem = errors.Join(pass.problem, m.driverAtWork())
			m.doSealStep(Flush, blockers)
		}
	case pass.step < ShutDown && e.Seal.ForGood() && !s.shutDown:
		m.doSealStep(ShutDown, blockers)
	default:
		m.endPass()
	}
}

func (m *step) doSealStep(next SealStep, blockers rules.SealBlockers) {
	m.seal.pass.step, m.seal.pass.running = next, true
	m.emit(DoSealStep{next, m.sealTarget(blockers)})
}

func (event SealStepDone) apply(m *step) {
	s, pass, err := &m.seal, &m.seal.pass, event.Err
	pass.running = false
	if errors.Is(err, host.ErrShutDown) {
		m.update(m.entry().Sealed(rules.SealShut)) // An earlier proxy shut it down, and could not journal that.
	}
	if pass.step == KillReaders {
		// It waits for none of them: only the next Flush shows whether they were in its way.
		if s.busy.readersKilled = err == nil || errors.Is(err, host.ErrStillRunning); s.busy.readersKilled {
			m.log(slog.LevelWarn, "killed the readers of a busy filesystem, since one may have a deleted file open")
		} else {
			pass.readersErr = fmt.Errorf("kill its readers: %w", err)
		}
		return
	}
	switch pass.problem = errors.Join(pass.problem, err); {
	case pass.void:
	case pass.step == Lift:
		s.busy = busyStreak{}
	case pass.step == CheckReadOnly && event.Writable:
		m.log(slog.LevelError, "something made a sealed volume writable, so it is shut down")
		s.confirmed, s.undone = false, true
		m.update(m.entry().Sealed(rules.SealShut))
	case pass.step == Flush && errors.Is(err, syscall.EBUSY):
		s.busy.since, s.busy.latest = cmp.Or(s.busy.since, m.clock.Now), m.clock.Now
	case pass.step == Flush:
		s.busy = busyStreak{}
		m.confirmSeal(pass.problem == nil)
	case pass.step == ShutDown:
		s.shutDown = err == nil || errors.Is(err, host.ErrUnsealable)
		m.confirmSeal(s.undone && err == nil)
	}
}

func (m *step) confirmSeal(confirmed bool) {
	if confirmed && !m.seal.confirmed {
		m.seal.confirmed, m.store.retryAt = true, 0
		m.log(slog.LevelInfo, "seal confirmed", slog.String("seal", string(m.entry().Seal)))
	}
}

func (m *step) endPass() {
	s, pass := &m.seal, m.seal.pass
	sealed, dying := m.entry().Seal != rules.Unsealed, errors.Is(pass.problem, host.ErrStillRunning)
	if sealed && !s.confirmed {
		// The next inspection may find a mount gone, or one to reclaim.
		pass.problem, m.mounts.wanted = errors.Join(pass.problem, pass.readersErr), true
	}
	if pass.problem != nil && !dying && fmt.Sprint(pass.problem) != fmt.Sprint(s.problem) {
		m.log(slog.LevelError, "a seal is not complete", slog.Any("error", pass.problem))
	}
	s.applied, s.problem, s.pass, s.nextAt = sealed || pass.problem != nil, pass.problem, sealPass{}, m.clock.Now.Add(passPause)
	if dying && !s.confirmed && m.clock.Now.Sub(s.began) < time.Second {
		s.nextAt = m.clock.Now.Add(dyingPause)
	}
	m.again = true
}

func (s *State) sealTarget(blockers rules.SealBlockers) host.Volume {
	target := host.Volume{Name: s.name}
	for _, mount := range s.entry().Gated() {
		target.Paths = append(target.Paths, mount.Path)
		if mount.Backing != (rules.Backing{}) && !slices.Contains(target.Backings, mount.Backing) {
			target.Backings = append(target.Backings, mount.Backing)
		}
	}
	for _, pod := range s.entry().PodsToKill(blockers) {
		target.Writers = append(target.Writers, pod.UID)
	}
	return target
}

func (s *State) absentInDoubt() (paths []string) {
	for _, mount := range s.entry().Mounts {
		if mount.State == rules.InDoubt && s.mounts.status(mount.Path).absent() {
			paths = append(paths, mount.Path)
		}
	}
	return paths
}

// driverAtWork returns an error while the driver may be working on the volume, where no seal reaches.
func (s *State) driverAtWork() error {
	gated := s.entry().Gated()
	published := slices.ContainsFunc(gated, func(mount rules.Mount) bool { return !mount.IsStaging() && s.mounts.status(mount.Path).Present })
	for _, mount := range gated {
		// A stage of what is published already is a repeat, and the seal reaches the storage through that target.
		repeat := published && mount.IsStaging() && mount.State == rules.InDoubt
		if path := s.mounts.status(mount.Path); path.Err != nil {
			return path.Err
		} else if rules.Doubtful(mount, path.Present) && !repeat {
			return fmt.Errorf("the driver has not finished with %q", mount.Path)
		}
	}
	return nil
}
