package volume_test

import (
	"cmp"
	"errors"
	"fmt"
	"reflect"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/csi-fence/csi-fence/fencing/internal/host"
	"github.com/csi-fence/csi-fence/fencing/internal/rules"
	"github.com/csi-fence/csi-fence/fencing/internal/sim/invariants"
	"github.com/csi-fence/csi-fence/fencing/internal/volume"
	"github.com/csi-fence/csi-fence/lease"
)

// A target's path is the name of its pod.
const stagingPath = "staging"

// The journal's copies, in the order that a restart prefers them.
const (
	inMemory = iota
	onDisk
)

var subject = lease.Subject{VolumeKey: lease.VolumeKey{Driver: "d", ID: "v"}, PV: "pv", Claim: lease.Ref{Namespace: "db", Name: "data"}}

// earlierClaim is one that kubelet never calls for.
var earlierClaim = lease.Ref{Namespace: "db", Name: "cache"}

func mountAt(pod string) rules.Mount {
	return rules.Mount{Path: cmp.Or(pod, stagingPath), Pod: lease.Pod{UID: lease.PodUID(pod)}}
}

func errorNamed(name string) error {
	known := map[string]error{"": nil, "busy": syscall.EBUSY, "full": syscall.ENOSPC, "still-running": host.ErrStillRunning}
	if err, ok := known[name]; ok {
		return err
	}
	return errors.New(name)
}

// world is all that is around one volume's machine.
type world struct {
	t      *testing.T
	output strings.Builder
	state  volume.State
	node   volume.Node
	check  func(lease.Name, volume.Event, volume.Node, []volume.Effect, rules.VolumeStatus)

	pending      []volume.Effect
	calls        []volume.CallArrived
	held, kernel map[string]bool
	failing      map[string]error
	journal      [2]*rules.Entry
	policy       lease.Policy
	record       lease.Volume
	revisions    int
}

func newWorld(t *testing.T) *world {
	w := &world{
		t: t, held: map[string]bool{}, kernel: map[string]bool{}, failing: map[string]error{},
		policy: lease.Policy{Scope: lease.ScopePod, Failover: lease.FailoverManual},
		node:   volume.Node{Instant: rules.Instant(time.Hour), Boot: "boot", Scanned: true, ReconcileInterval: 10 * time.Second},
	}
	// The wall clock starts where it puts no floor under the tokens.
	w.node.Self = rules.Self{NodeKey: lease.NodeKey{Driver: "d", Node: "n1", Journal: "j1"}, Epoch: 1, Heard: true, Now: time.Date(1969, 1, 1, 0, 0, 0, 0, time.UTC)}
	w.start()
	return w
}

func (w *world) start() {
	w.state, w.pending, w.check = volume.New(subject.Name()), nil, invariants.Volumes(func(err error) { w.t.Error(err) })
}

func (w *world) setTime(now rules.Instant) {
	w.node.Now, w.node.Instant = w.node.Now.Add(now.Sub(w.node.Instant)), now
}

func (w *world) printf(format string, args ...any) { fmt.Fprintf(&w.output, format+"\n", args...) }

func (w *world) step(event volume.Event) {
	next, effects := w.state.Step(event, w.node)
	if again, sameEffects := w.state.Step(event, w.node); !reflect.DeepEqual(again, next) || !reflect.DeepEqual(sameEffects, effects) {
		w.t.Errorf("%T gives another result the second time, so Step is not pure", event)
	}
	w.state, w.pending = next, append(w.pending, effects...)
	w.check(subject.Name(), event, w.node, effects, next.Status(w.node))

	shown := slices.DeleteFunc(slices.Clone(effects), func(e volume.Effect) bool { return describeEffect(e) == "" })
	if len(shown) > 0 {
		w.printf("> %s", describeEvent(event))
	}
	for _, effect := range shown {
		w.printf("  %s", describeEffect(effect))
	}
}

func (w *world) runEffects() {
	for range 1000 {
		i := slices.IndexFunc(w.pending, func(e volume.Effect) bool {
			watch, watching := e.(volume.WatchHolder)
			return !w.held[kindOf(e)] && (!watching || watch.Revision != w.record.Revision)
		})
		if i < 0 {
			return
		}
		w.answer(i)
	}
	w.t.Fatal("the machine does not come to rest")
}

func (w *world) answer(i int) {
	effect := w.pending[i]
	w.pending = slices.Delete(w.pending, i, i+1)
	if event := w.carryOut(effect, w.failing[kindOf(effect)]); event != nil {
		w.step(event)
	}
}

func (w *world) carryOut(effect volume.Effect, err error) volume.Event {
	switch e := effect.(type) {
	case volume.Forward:
		return w.drive(e, err)
	case volume.Inspect:
		return w.inspect(e.Paths)
	case volume.ListPods:
		return volume.PodsListed{Call: e.Call, Err: err}
	case volume.ReadPolicy:
		return volume.PolicyRead{Subject: subject, Policy: w.policy, Earlier: []lease.Ref{earlierClaim}, Err: err}
	case volume.RereadPolicy:
		return volume.PolicyReread{Held: e.Held, Wanted: w.policy, Err: err}
	case volume.ReadRecord:
		return volume.StoreAnswered{Record: w.record, Err: err}
	case volume.WriteRecord:
		if e.Next.Revision != w.record.Revision {
			err = cmp.Or(err, lease.ErrConflict)
		} else if err == nil {
			w.record = e.Next
			w.recordChanged(true)
		}
		return volume.StoreAnswered{Record: w.record, Err: err}
	case volume.WatchHolder:
		return volume.HolderChanged{Call: e.Call}
	case volume.WriteJournal:
		if err == nil {
			w.journal = map[rules.FileOp][2]*rules.Entry{
				rules.Save: {w.journal[inMemory], e.Value}, rules.Spill: {e.Value, w.journal[onDisk]}, rules.DropSpill: {nil, w.journal[onDisk]},
			}[e.Op]
		}
		return volume.JournalWritten{Write: e, Err: err}
	case volume.DoSealStep:
		return volume.SealStepDone{Writable: e.Step == volume.CheckReadOnly && w.kernel["writable"], Err: err}
	case volume.Examine:
		return volume.Examined{Why: err}
	case volume.FindOpeners:
		return volume.OpenersFound{Openers: []rules.Opener{{PID: 7, Command: "backup"}}}
	default:
		return nil
	}
}

// recordChanged gives the record its next revision, and has the watch on the node's own records show it.
func (w *world) recordChanged(exists bool) {
	if w.revisions++; exists {
		w.record.Revision = lease.Revision(strconv.Itoa(w.revisions))
	}
	var changed volume.RecordChanged
	if w.record.HeldBy(w.node.Journal) {
		changed.Revision = w.record.Revision
	}
	w.step(changed)
}

// drive does nothing for the error "lie", and answers OK.
func (w *world) drive(forward volume.Forward, err error) volume.Event {
	call := volume.CallArrived{Op: volume.Unmount}
	if forward.Reclaim != nil {
		call.Want.Mount = *forward.Reclaim
	} else {
		call = w.calls[forward.Call-1]
	}
	answered := volume.DriverAnswered{Call: forward.Call}
	if err == nil {
		w.kernel["mounted "+call.Want.Path] = call.Op == volume.Mount
	} else if err.Error() != "lie" {
		answered.Failure = err.Error()
	}
	return answered
}

func (w *world) inspect(queries []volume.PathQuery) (inspected volume.Inspected) {
	for _, query := range queries {
		path := query.Mount.Path
		status := volume.PathStatus{Path: path, Forgotten: query.Unattended && w.kernel["forgotten "+path]}
		if status.Present = w.kernel["mounted "+path]; status.Present && query.Identify {
			status.Identified, status.Backing = true, &rules.Backing{Device: "8:0"}
		}
		if !w.kernel["running "+path] && (query.Users || !status.Present || status.Forgotten) {
			status.Pod, status.Open = rules.PodGone, !status.Present && w.kernel["open"]
		}
		inspected.Paths = append(inspected.Paths, status)
	}
	return inspected
}
