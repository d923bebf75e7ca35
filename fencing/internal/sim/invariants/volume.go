// Package invariants checks what the package comments of volume and promise state, after every step.
// It sees only events and effects, and keeps its own account of them, so it shares no mistake with a machine's state.
package invariants

import (
	"errors"
	"fmt"
	"maps"
	"slices"

	"github.com/csi-fence/csi-fence/fencing/internal/host"
	"github.com/csi-fence/csi-fence/fencing/internal/rules"
	"github.com/csi-fence/csi-fence/fencing/internal/volume"
	"github.com/csi-fence/csi-fence/lease"
)

// file is what a restarted proxy would read.
type file[T rules.Entry | rules.PromiseState] struct {
	disk, memory *T
	// failed is whether the last spill did. Nothing more can be done then.
	failed bool
}

func (f *file[T]) written(write rules.FileWrite[T], err error) {
	switch f.failed = err != nil && (f.failed || write.Op != rules.Save); {
	case err != nil:
	case write.Op == rules.Save:
		f.disk = write.Value
	case write.Op == rules.Spill:
		f.memory = write.Value
	case write.Op == rules.DropSpill:
		f.memory = nil
	default:
		f.disk, f.memory = nil, nil
	}
}

func (f *file[T]) read() (value T) {
	if f.memory != nil {
		return *f.memory
	} else if f.disk != nil {
		return *f.disk
	}
	return value
}

type volumeAccount struct {
	journal file[rules.Entry]
	last    rules.Entry
	record  lease.Volume
	calls   map[volume.CallID]volume.CallArrived
	// atDriver has the path of each call that is there.
	atDriver                     map[volume.CallID]string
	sealStep                     volume.SealStep
	inspected, writing, shutDown bool
}

// Volumes returns a check of each step of one run's volumes. It calls broken for each invariant that a step breaks.
func Volumes(broken func(error)) func(lease.Name, volume.Event, volume.Node, []volume.Effect, rules.VolumeStatus) {
	accounts := map[lease.Name]*volumeAccount{}
	return func(name lease.Name, event volume.Event, node volume.Node, effects []volume.Effect, status rules.VolumeStatus) {
		if accounts[name] == nil {
			accounts[name] = &volumeAccount{calls: map[volume.CallID]volume.CallArrived{}, atDriver: map[volume.CallID]string{}}
		}
		account, e := accounts[name], status.Entry
		account.noteEvent(event)
		require := func(holds bool, number int, what string) {
			if !holds {
				broken(fmt.Errorf("volume invariant %d, after %T: %s", number, event, what))
			}
		}
		require(!node.Overdue || !e.Promised() || e.Seal != rules.Unsealed || !account.inspected, 4, "the promise is overdue, and the volume is not sealed")
		require(!account.last.Seal.ForGood() || e.Seal.ForGood() || !e.NeedsHold(), 6, "a seal for good was lifted")
		stillAuto := account.record.HeldBy(node.Journal) && account.record.Hold.Policy.Failover == lease.FailoverAuto
		require(!stillAuto || !account.last.Promised() || e.Policy.Failover == lease.FailoverAuto && e.Policy.Scope != lease.ScopeOff, 8, "the entry has given up auto before the record")
		account.shutDown = account.shutDown && e.Seal != rules.Unsealed
		for _, effect := range effects {
			account.checkEffect(effect, node, status, require)
		}
		account.last = *e
	}
}

func (a *volumeAccount) noteEvent(event volume.Event) {
	switch e := event.(type) {
	case volume.CallArrived:
		a.calls[e.Call] = e
	case volume.DriverAnswered:
		delete(a.atDriver, e.Call)
	case volume.Loaded:
		a.journal.disk = &e.Entry
	case volume.Inspected:
		a.inspected = true
	case volume.JournalWritten:
		a.journal.written(rules.FileWrite[rules.Entry](e.Write), e.Err)
	case volume.StoreAnswered:
		if a.writing = false; e.Err == nil {
			a.record = e.Record
		}
	case volume.SealStepDone:
		a.shutDown = a.shutDown || a.sealStep == volume.ShutDown && (e.Err == nil || errors.Is(e.Err, host.ErrUnsealable))
	}
}

func (a *volumeAccount) checkEffect(effect volume.Effect, node volume.Node, status rules.VolumeStatus, require func(bool, int, string)) {
	e := status.Entry
	switch effect := effect.(type) {
	case volume.Forward:
		a.checkForward(effect, node, *e, require)
	case volume.Reply:
		delete(a.calls, effect.Call)
	case volume.WriteRecord:
		require(!a.writing, 7, "the record has two writes under way")
		require(effect.Next.Hold != nil || !e.NeedsHold() || status.SealConfirmed && (a.shutDown || !e.Seal.ForGood()), 2, "a volume that can write is released")
		if hold, journaled := effect.Next.Hold, a.journal.read().Policy; hold != nil && !a.journal.failed {
			require(hold.Policy.Failover != lease.FailoverAuto || journaled.Failover == lease.FailoverAuto, 8, "the record says auto before the journal")
			require(hold.Policy.Scope != lease.ScopePod || journaled.Scope == lease.ScopePod, 8, "the record says scope pod before the journal")
		}
		a.writing = true
	case volume.DoSealStep:
		require((effect.Step == volume.Lift) == (e.Seal == rules.Unsealed), 5, "a step does not match the seal")
		require(effect.Step != volume.Lift || !rules.IsSealed(*e, node.Self), 5, "a seal is lifted while the promise is overdue")
		require(effect.Step != volume.Flush || e.Seal != rules.SealLost, 5, "a lost volume is flushed")
		a.sealStep = effect.Step
	}
}

func (a *volumeAccount) checkForward(forward volume.Forward, node volume.Node, e rules.Entry, require func(bool, int, string)) {
	call := a.calls[forward.Call]
	if forward.Reclaim != nil {
		call.Op, call.Want.Mount = volume.Unmount, *forward.Reclaim
	}
	path := call.Want.Path
	require(!slices.Contains(slices.Collect(maps.Values(a.atDriver)), path), 7, "a path has two calls at the driver")
	a.atDriver[forward.Call] = path

	_, known := e.Mount(path)
	_, wasKnown := a.last.Mount(path)
	journaled, inJournal := a.journal.read().Mount(path)
	gated := slices.ContainsFunc(e.Gated(), func(m rules.Mount) bool { return m.Path == path })
	sealed := gated && rules.IsSealed(e, node.Self)
	if call.Op == volume.Unmount {
		require(!known || journaled.State == rules.Unmounting || a.journal.failed, 3, "an unmount is not in the journal")
		require(!sealed || e.MountedBesides(path) || a.shutDown, 3, "a sealed volume is unmounted before it is shut down")
	} else if !node.Observing {
		require(known && !sealed, 1, "a mount is forwarded that is unknown or sealed")
		require(wasKnown || !gated || a.record.HeldBy(node.Journal) && inJournal, 1, "a new mount is forwarded before the store and the journal have it")
	}
}
