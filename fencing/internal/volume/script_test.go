package volume_test

import (
	"cmp"
	"errors"
	"io/fs"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/cockroachdb/datadriven"

	"github.com/csi-fence/csi-fence/fencing/internal/rules"
	"github.com/csi-fence/csi-fence/fencing/internal/volume"
	"github.com/csi-fence/csi-fence/lease"
)

// TestScripts plays the scripts in testdata. After a change that is meant, run it with -rewrite and read the difference.
//
// A command causes an event. Its output has each event ("> ") with the effects that follow, and then the entry if it has changed.
// An effect is carried out at once and succeeds, unless its kind is held or failing. With "quiet", only the entry is shown.
//
//	stage, unstage, publish pod=P [read-only], unpublish pod=P    kubelet's calls
//	replay                                                        the agent's replay of the first call, a stage
//	hold KIND..., go-on KIND... [once]                            keeps effects of a kind unanswered, and answers them
//	fail KIND=ERROR..., mend KIND...                              makes effects of a kind fail, and succeed again
//	node [overdue] [renewed] [next-epoch] [observing] [leaving]   changes what the node knows
//	policy failover=F [scope=S] [shared]                          sets what the annotations give
//	hints [edited] [next=NODE], pods NAME[=read-only|cache]...    sets the controller's hints, and the node's waiting pods
//	record free | taken | seal-request | restored | damaged       is somebody else's write to the store
//	kernel FACT... / no-longer FACT...                            mounted=PATH, running=POD, open, writable, forgotten=PATH
//	wait TIME, scan, restart [damaged], notes
func TestScripts(t *testing.T) {
	datadriven.Walk(t, "testdata", func(t *testing.T, path string) {
		w, shown := newWorld(t), "empty"
		datadriven.RunTest(t, path, func(_ *testing.T, d *datadriven.TestData) string {
			w.output.Reset()
			if w.play(d); d.HasArg("quiet") {
				w.output.Reset()
			}
			if entry := describeEntry(*w.state.Status(w.node).Entry); entry != shown {
				shown = entry
				w.printf("entry: %s", entry)
			}
			return w.output.String()
		})
	})
}

func (w *world) play(d *datadriven.TestData) {
	args := map[string]string{}
	for _, arg := range d.CmdArgs {
		if arg.Key != "quiet" && arg.Key != "once" {
			args[arg.Key] = strings.Join(arg.Vals, " ")
		}
	}
	switch d.Cmd {
	case "stage", "publish":
		w.call(volume.Mount, args["pod"], d.HasArg("read-only"))
	case "unstage", "unpublish":
		w.call(volume.Unmount, args["pod"], false)
	case "hold", "go-on":
		for kind := range args {
			if w.held[kind] = d.Cmd == "hold" || d.HasArg("once"); d.HasArg("once") {
				w.answer(slices.IndexFunc(w.pending, func(e volume.Effect) bool { return kindOf(e) == kind }))
			}
		}
	case "fail", "mend":
		for kind, text := range args {
			w.failing[kind] = errorNamed(text)
		}
	case "kernel", "no-longer":
		for fact, value := range args {
			w.kernel[strings.TrimSpace(fact+" "+value)] = d.Cmd == "kernel"
		}
	case "node":
		if d.HasArg("next-epoch") {
			w.node.Epoch++
		}
		w.node.Overdue = (w.node.Overdue || d.HasArg("overdue")) && !d.HasArg("renewed")
		w.node.Observing, w.node.Leaving = d.HasArg("observing"), d.HasArg("leaving")
		w.step(volume.NodeChanged{})
	case "policy":
		w.policy.Failover, w.policy.Shared = lease.Failover(args["failover"]), d.HasArg("shared")
		w.policy.Scope = cmp.Or(lease.Scope(args["scope"]), lease.ScopePod)
	case "hints":
		if w.node.Next, w.node.Edited = map[lease.Name]string{subject.Name(): args["next"]}, nil; d.HasArg("edited") {
			w.node.Edited = []lease.Name{subject.Name()}
		}
		w.step(volume.NodeChanged{})
	case "pods":
		w.node.Pods, w.node.PodsKnown = nil, true
		for _, arg := range d.CmdArgs {
			pod := lease.Pod{Ref: lease.Ref{Namespace: "db", Name: arg.Key}, UID: lease.PodUID(arg.Key)}
			claims := []rules.ClaimUse{{Name: subject.Claim.Name, ReadOnly: slices.Contains(arg.Vals, "read-only")}}
			if slices.Contains(arg.Vals, earlierClaim.Name) {
				claims = append(claims, rules.ClaimUse{Name: earlierClaim.Name})
			}
			w.node.Pods = append(w.node.Pods, rules.Pod{Pod: pod, Pending: true, Claims: claims})
		}
	case "replay":
		arrived := w.calls[0]
		arrived.Call, arrived.Want.Replayed = volume.CallID(len(w.calls)+1), true
		w.calls = append(w.calls, arrived)
		w.step(arrived)
	case "record":
		w.editRecord(d.CmdArgs[0].Key)
	case "wait":
		w.wait(d.CmdArgs[0].Key)
	case "scan":
		w.scan()
	case "restart":
		w.restart(d.HasArg("damaged"))
	case "notes":
		for _, note := range w.state.Status(w.node).Notes {
			w.printf("%s: %s", note.Kind, note.Detail)
		}
	default:
		d.Fatalf(w.t, "no such command")
	}
	w.runEffects()
}

func (w *world) call(op volume.Op, pod string, readOnly bool) {
	arrived := volume.CallArrived{Call: volume.CallID(len(w.calls) + 1), Op: op, Key: subject.VolumeKey, Timeout: 2 * time.Minute, Replayable: true}
	arrived.Want.Mount = mountAt(pod)
	if arrived.Want.ReadOnly = readOnly; pod != "" {
		arrived.PV, arrived.Want.StagingPath = subject.PV, stagingPath
	}
	w.calls = append(w.calls, arrived)
	w.step(arrived)
}

func (w *world) editRecord(how string) {
	switch how {
	case "free":
		w.record = w.record.Released(lease.Grounds{Evidence: lease.EvidenceOperator}, w.node.Now)
	case "taken":
		w.record.Subject, w.record.Token = subject, w.record.Token+1
		w.record.Hold = &lease.Hold{Node: "n2", Journal: "j2", Policy: w.policy, Since: w.node.Now}
	case "seal-request":
		w.record = w.record.AskedToSeal(lease.Grounds{Evidence: lease.EvidenceOperator})
	case "restored":
		w.record = lease.Volume{}
	case "damaged":
		w.failing["ReadRecord"] = &lease.DamagedError{Name: "volume-1", Cause: errors.New("its checksum does not match")}
	}
	w.recordChanged(how != "restored")
}

func (w *world) wait(text string) {
	d, err := time.ParseDuration(text)
	if err != nil {
		w.t.Fatal(err)
	}
	end := w.node.Instant.Add(d)
	for w.state.WakeAt != 0 && w.state.WakeAt <= end {
		w.setTime(w.state.WakeAt)
		w.step(volume.Tick{})
		w.runEffects()
	}
	w.setTime(end)
}

func (w *world) scan() {
	scanned, status := volume.Scanned{Key: subject.VolumeKey}, w.state.Status(w.node)
	for _, pod := range []string{"", "a", "b"} {
		mount := mountAt(pod)
		if _, known := status.Entry.Mount(mount.Path); !known && w.kernel["mounted "+mount.Path] {
			mount.State = rules.Mounted
			scanned.Found = append(scanned.Found, volume.Found{Mount: mount, PV: subject.PV})
		}
	}
	if status.Damaged && w.failing["Load"] == nil {
		scanned.Loaded = &volume.Loaded{Err: fs.ErrNotExist}
	}
	w.step(scanned)
}

func (w *world) restart(damaged bool) {
	w.start()
	if i := slices.IndexFunc(w.journal[:], func(e *rules.Entry) bool { return e != nil }); damaged {
		w.failing["Load"] = errors.New("its file has a wrong checksum")
		w.step(volume.Loaded{Err: w.failing["Load"]})
	} else if i >= 0 {
		w.step(volume.Loaded{Entry: *w.journal[i], Spilled: i == inMemory})
	}
}
