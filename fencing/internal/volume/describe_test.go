package volume_test

import (
	"fmt"
	"reflect"
	"strings"

	"github.com/csi-fence/csi-fence/fencing/internal/rules"
	"github.com/csi-fence/csi-fence/fencing/internal/volume"
	"github.com/csi-fence/csi-fence/lease"
)

var sealSteps = map[volume.SealStep]string{
	volume.KillReaders: "KillReaders", volume.KillPods: "KillPods", volume.CheckReadOnly: "CheckReadOnly",
	volume.Flush: "Flush", volume.ShutDown: "ShutDown", volume.Lift: "Lift",
}

var fileOps = map[rules.FileOp]string{rules.Save: "Save", rules.Spill: "Spill", rules.DropSpill: "DropSpill", rules.Remove: "Remove"}

// kindOf is the name by which a script holds an effect or has it fail.
func kindOf(effect volume.Effect) string {
	switch e := effect.(type) {
	case volume.WriteJournal:
		return fileOps[e.Op]
	case volume.DoSealStep:
		return sealSteps[e.Step]
	default:
		return reflect.TypeOf(effect).Name()
	}
}

// describeEffect is empty for an effect that the scripts do not show.
func describeEffect(effect volume.Effect) string {
	var detail string
	switch e := effect.(type) {
	case volume.Log, volume.Count, volume.SaveWaiters, volume.ListPods:
		return ""
	case volume.Forward:
		if detail = fmt.Sprint("call ", e.Call); e.Reclaim != nil {
			detail = "the proxy's own unmount of " + e.Reclaim.Path
		}
	case volume.Reply:
		if detail = fmt.Sprint("call ", e.Call); e.Refusal != nil {
			detail += fmt.Sprintf(", refused as %s: %s", e.Refusal.Reason, e.Refusal.Message)
		}
		if e.StageFirst {
			detail = fmt.Sprintf("call %d, to come again after a replay of the stage", e.Call)
		}
	case volume.WriteRecord:
		detail = describeRecord(e.Next)
	case volume.WriteJournal:
		if e.Op == rules.Save || e.Op == rules.Spill {
			detail = describeEntry(*e.Value)
		}
	case volume.DoSealStep:
		if e.Step <= volume.KillPods {
			detail = fmt.Sprint(e.Target.Writers)
		}
	case volume.Announce:
		detail = string(e.Reason)
	}
	return strings.TrimSpace(kindOf(effect) + " " + detail)
}

func describeEvent(event volume.Event) string {
	var detail string
	var err error
	switch e := event.(type) {
	case volume.CallArrived:
		detail = fmt.Sprint(e.Call)
	case volume.DriverAnswered:
		detail = e.Failure
	case volume.Inspected:
		for _, path := range e.Paths {
			detail += fmt.Sprintf("%s:%s ", path.Path, map[bool]string{true: "present", false: "absent"}[path.Present])
		}
	case volume.StoreAnswered:
		if err = e.Err; err == nil {
			detail = describeRecord(e.Record)
		}
	case volume.JournalWritten:
		detail, err = fileOps[e.Write.Op], e.Err
	case volume.PolicyRead:
		err = e.Err
	case volume.SealStepDone:
		err = e.Err
	case volume.Examined:
		err = e.Why
	}
	if err != nil {
		detail += " error: " + err.Error()
	}
	return strings.Join(strings.Fields(reflect.TypeOf(event).Name()+" "+detail), " ")
}

func describeRecord(r lease.Volume) string {
	switch {
	case r.Hold == nil && r.LastRelease == nil:
		return "no record"
	case r.Hold == nil:
		return fmt.Sprintf("free, on evidence %s", r.LastRelease.Evidence)
	}
	text := fmt.Sprintf("held by %s, token %d, epoch %d, %s", strings.TrimSuffix(r.Hold.Node+"/"+string(r.Hold.Writer.UID), "/"), r.Token, r.Hold.Epoch, r.Hold.Policy.Failover)
	if r.Hold.Policy.Scope == lease.ScopeNode {
		text += ", scope node"
	}
	if r.Hold.Seal != nil {
		text += ", asked to seal"
	} else if r.Hold.SealDeclined != "" {
		text += ", seal declined"
	}
	return text
}

func describeEntry(e rules.Entry) string {
	var parts []string
	add := func(has bool, format string, args ...any) {
		if has {
			parts = append(parts, fmt.Sprintf(format, args...))
		}
	}
	add(e.Empty(), "empty")
	add(e.Token != 0, "token %d", e.Token)
	add(e.Claiming, "claiming")
	add(e.Seal != rules.Unsealed, "sealed (%s)", e.Seal)
	add(e.Unsealable, "unsealable")
	for _, m := range e.Mounts {
		add(true, "%s %s", m.Path, m.State)
	}
	add(e.Reclaimed != "", "staging reclaimed")
	return strings.Join(parts, ", ")
}
