package sim

import (
	"fmt"
	"slices"
	"strings"

	"github.com/csi-fence/csi-fence/lease"
)

// Situation is something that schedules are meant to bring about.
type Situation string

// The situations, besides a release on each kind of evidence.
const (
	WriterSealed     Situation = "a writer was sealed"
	Resumed          Situation = "a sealed volume resumed"
	ShutDown         Situation = "a volume was shut down"
	WatchdogReset    Situation = "the watchdog reset a node"
	MountReclaimed   Situation = "a forgotten mount was reclaimed"
	CycleBroken      Situation = "a cycle was broken"
	PodEvicted       Situation = "the controller evicted a pod"
	LateWriteLanded  Situation = "a write landed after it timed out"
	LateWriteRefused Situation = "a write that came late was refused"
	KeptOpen         Situation = "a filesystem outlived its last path"
	LeftSealed       Situation = "a proxy sealed because it had to stop"
	WitnessAsked     Situation = "a node asked its witnesses"
	Consented        Situation = "a node was fenced with its witnesses' consent"
	AttachBarred     Situation = "a bar kept a volume from its old node"
	BackInTime       Situation = "a node came back during a detach, and released"
	Restaged         Situation = "a proxy staged a volume again after another node's turn"
	PolicyChanged    Situation = "a held volume got another policy"
	SlowSync         Situation = "a sync of the journal was slow"
)

// Released is the situation that a volume was released on some evidence.
func Released(evidence lease.Evidence) Situation { return Situation("released as " + evidence) }

func (w *world) reach(s Situation) { w.outcome.Reached[s]++ }

func (w *world) violate(format string, args ...any) {
	if w.outcome.Violation == "" && w.ctx.Err() == nil && strings.HasPrefix(format, w.only) {
		w.outcome.Violation = fmt.Sprintf(format, args...)
	}
}

// judgeWriters runs whenever a node or a pod may have become able to write, and whenever a record changes.
// It does not wait for a second writer to turn up: one that the record does not show has left the door open.
func (w *world) judgeWriters(v *volume) {
	if v.excused {
		return
	}
	scope := v.policy.Scope
	if v.edited && v.record.Hold != nil {
		scope = v.record.Hold.Policy.Scope
	}
	for _, n := range w.nodes {
		a := n.attachment(v)
		if a.canWrite() {
			w.judgeWrite(a, "its mount")
		}
		for _, c := range n.containers {
			if c.writes(a) && scope == lease.ScopePod && (v.record.Hold == nil || v.record.Hold.Writer.UID != c.UID) {
				w.violate("two writers: pod %s writes %s, and the record has %s", c.Name, v.PV, holderOf(v.record))
			}
		}
	}
}

func (w *world) judgeWrite(a *attachment, how string) {
	switch hold := a.record.Hold; {
	case a.excused || !a.reachesStorage():
	case hold == nil || hold.Node != a.node.name:
		w.violate("two writers: %s can write %s through %s, and the record has %s", a.node.name, a.PV, how, holderOf(a.record))
	case a.medium == filesystem && a.stale:
		w.violate("two writers: %s can write %s through %s, which is older than another node's", a.node.name, a.PV, how)
	}
}

func holderOf(r lease.Volume) string {
	if r.Hold == nil {
		return "no holder"
	}
	return strings.TrimSuffix(r.Hold.Node+"/"+string(r.Hold.Writer.UID), "/")
}

// landed judges a write to the store, and reports whether an ambush has slowed its reply.
func (w *world) landed(by *client, last, next lease.Record) (lastWord bool) {
	step := heartbeatLands
	switch next.Name.Kind() {
	case lease.KindVolume:
		if step = recordLands; by.node != nil && len(by.node.frozenBy[next.Name]) > 0 {
			step = resumeLands
		}
		w.judgeRecord(by.link.name, decode[lease.Volume](w, next))
	case lease.KindNode:
		if w.notePromise(by, last, next) {
			step = promiseChanges
		}
	default:
		if w.verbose {
			w.tracef("    %s writes %s", by.link.name, next.Fields["state"])
		}
	}
	if lastWord = by.node != nil && by.node.step(step) && w.dice("last word").oneIn(2); lastWord {
		w.after(slowReply, w.suffer(&by.node.outOfTouch))
	}
	return lastWord
}

func decode[V lease.Value](w *world, r lease.Record) V {
	value, err := lease.Decode[V](r)
	if err != nil {
		w.violate("%v", err)
	}
	return value
}

// notePromise reports whether a node's record has gained or lost its promise or its fence.
// Decoding every heartbeat would take a fifth of the simulation's time.
func (w *world) notePromise(by *client, last, next lease.Record) bool {
	has := func(r lease.Record, field string) bool { return strings.Contains(r.Fields["state"], field) }
	promise, fenced := has(next, `"promise":`), has(next, `"fenced":`)
	n := w.node(next.Holder)
	if by.node == nil {
		n.takenUnderPromise = promise
	} else {
		n.heartbeatLanded()
		if w.onHeartbeat != nil {
			w.onHeartbeat(decode[lease.Node](w, next))
		}
	}
	if promise == has(last, `"promise":`) && fenced == has(last, `"fenced":`) {
		return false
	}
	w.tracef("%s writes the record of %s: promise %t, fenced %t", by.link.name, next.Holder, promise, fenced)
	if fenced && !has(last, `"fenced":`) {
		if w.judgeFence(n); has(next, `"witnessed":`) {
			w.reach(Consented)
		}
	}
	return true
}

func (w *world) judgeRecord(by string, next lease.Volume) {
	v := w.volume(next.ID)
	last := v.record
	v.record = next
	evidence := lease.Evidence("")
	if last.Hold != nil && next.Hold == nil {
		evidence = next.LastRelease.Evidence
		w.reach(Released(evidence))
	}
	if last.Hold != nil && next.Hold != nil && v.edited && last.Hold.Policy != next.Hold.Policy {
		w.reach(PolicyChanged)
	}
	if last.Detaching() && evidence == lease.EvidenceSealed {
		w.reach(BackInTime)
	}
	if next.Detaching() && !last.Detaching() && !w.node(next.Hold.Node).mayBeDetached() {
		w.violate("a healthy writer was stopped: %s is being detached from %s, which was not silent by a fault of its own", v.PV, next.Hold.Node)
	}
	w.noteExcuses(v, last, next)
	w.tracef("%s writes the record of %s: %s, token %d %s", by, v.PV, holderOf(next), next.Token, evidence)

	newHolder := next.Hold != nil && (last.Hold == nil || last.Hold.Node != next.Hold.Node ||
		next.Hold.Writer.UID != "" && next.Hold.Writer.UID != last.Hold.Writer.UID)
	if next.Token < last.Token || newHolder && next.Token == last.Token {
		w.violate("the token of %s did not grow: %d for %s, then %d for %s", v.PV, last.Token, holderOf(last), next.Token, holderOf(next))
	}
	w.judgeWriters(v)
}

func (w *world) judgeStop(c *container) {
	if w.reach(WriterSealed); !c.mayBeStopped() {
		w.violate("a healthy writer was stopped: %s killed pod %s", c.node.name, c.Name)
	}
}

func (w *world) judgeShutDown(a *attachment) {
	w.reach(ShutDown)
	for _, c := range a.node.containers {
		if c.writes(a) && !c.mayBeStopped() {
			w.violate("a healthy writer was stopped: %s shut %s down under pod %s", a.node.name, a.PV, c.Name)
		}
	}
}

func (w *world) judgeEviction(p *pod) {
	w.reach(PodEvicted)
	if c := w.node(p.Node).container(p.UID); c != nil && c.served() && !c.mayBeStopped() && !c.readsWhatWasSealed() && !w.controllerMayBeStale() {
		w.violate("a healthy writer was stopped: the controller evicted pod %s", p.Name)
	}
}

func (w *world) judgeCutOff(a *attachment) {
	for _, c := range a.node.containers {
		if c.writes(a) && !c.mayBeStopped() && !w.controllerMayBeStale() {
			w.violate("a healthy writer was stopped: the controller detached %s under pod %s", a.PV, c.Name)
		}
	}
}

func (w *world) judgeReset(n *node) {
	if w.reach(WatchdogReset); !n.mayBeReset() {
		w.violate("a healthy node was reset: nothing kept %s from sealing", n.name)
	}
}

func (w *world) judgeFence(n *node) {
	if !n.mayBeFenced() {
		w.violate("a healthy node was fenced: the fault was not in %s, or no other node works", n.name)
	}
}

// leftOver names something that should be gone once every pod is.
func (w *world) leftOver() string {
	if len(w.api.pods) > 0 {
		p := w.api.pods[0]
		return fmt.Sprintf("pod %s on %s (deleted: %t)", p.Name, p.Node, p.Deleted)
	}
	for _, v := range w.volumes {
		if v.record.Hold != nil {
			return fmt.Sprintf("the hold of %s on %s", holderOf(v.record), v.PV)
		}
	}
	for _, n := range w.nodes {
		switch {
		case n.object.Tainted:
			return "the taint of " + n.name
		case len(n.object.Bars) > 0:
			return "a bar on " + n.name
		case slices.ContainsFunc(n.attached, func(a *attachment) bool { return a.object.Name != "" }):
			return "an attachment to " + n.name
		case n.watchdog.due != 0:
			return "the armed watchdog of " + n.name
		case slices.ContainsFunc(n.attached, func(a *attachment) bool { return a.open || len(n.frozenBy[a.name]) > 0 }):
			return "a filesystem or a frozen pod on " + n.name
		}
	}
	return ""
}
