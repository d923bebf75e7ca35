package rules

import (
	"reflect"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/csi-fence/csi-fence/fencing"
	"github.com/csi-fence/csi-fence/lease"
)

// The clock is before every token here, so that each new token is the last plus one.
var (
	me     = Self{NodeKey: lease.NodeKey{Driver: "d", Node: "n1", Journal: "j1"}, Epoch: 1, Heard: true, Now: time.UnixMilli(1)}
	claim  = lease.Ref{Namespace: "db", Name: "data"}
	data   = lease.Subject{VolumeKey: lease.VolumeKey{Driver: "d", ID: "v"}, PV: "pv", Claim: claim}
	manual = lease.Policy{Scope: lease.ScopePod, Failover: lease.FailoverManual}
	auto   = lease.Policy{Scope: lease.ScopePod, Failover: lease.FailoverAuto}
	byNode = lease.Policy{Scope: lease.ScopeNode, Failover: lease.FailoverManual}
	shared = lease.Policy{Scope: lease.ScopePod, Failover: lease.FailoverManual, Shared: true}
	off    = lease.Policy{Scope: lease.ScopeOff, Failover: lease.FailoverManual}

	staging = Mount{Path: "staging", State: Mounted}
)

func podNamed(name string) lease.Pod {
	if name == "" {
		return lease.Pod{}
	}
	return lease.Pod{Ref: lease.Ref{Namespace: "db", Name: name}, UID: lease.PodUID(name)}
}

func writer(name string) Mount { return Mount{Path: name, Pod: podNamed(name), State: Mounted} }
func reader(name string) Mount { return with(writer(name), func(m *Mount) { m.ReadOnly = true }) }
func in(state MountState, m Mount) Mount {
	return with(m, func(m *Mount) { m.State = state })
}

func with[T Mount | Entry | Self | lease.Volume | lease.Node | Pod | NodeStatus | Attachment | Bar | Witnesses](value T, edit func(*T)) T {
	edit(&value)
	return value
}

func entry(policy lease.Policy, token lease.Token, mounts ...Mount) Entry {
	e := Entry{Subject: data, Policy: policy, Token: token, Mounts: mounts}
	if writers := e.Writers(); len(writers) > 0 && token != 0 && policy.Scope == lease.ScopePod {
		e.Writer = writers[0]
	}
	return e
}

func free(token lease.Token) lease.Volume {
	return lease.Volume{Revision: "r", Subject: data, Token: token}
}

func heldOn(node string, policy lease.Policy, token lease.Token, writer string) lease.Volume {
	return with(free(token), func(v *lease.Volume) {
		v.Hold = &lease.Hold{Node: node, Journal: lease.JournalID("j" + node[1:]), Epoch: 1, Policy: policy, Writer: podNamed(writer)}
	})
}

var (
	overdue   = with(me, func(s *Self) { s.Overdue = true })
	observing = with(me, func(s *Self) { s.Observing = true })
	newEpoch  = with(me, func(s *Self) { s.Epoch = 2 })
)

func TestScreen(t *testing.T) {
	running := entry(manual, 5, staging, writer("a"))
	sealed := Refuse{Reason: fencing.Sealed}
	for name, c := range map[string]struct {
		entry   Entry
		want    Want
		present bool
		self    Self
		is      Decision
	}{
		"a repeat needs no store":              {running, Want{Mount: writer("a")}, true, me, Repeat{}},
		"a mount that vanished is no repeat":   {running, Want{Mount: writer("a")}, false, me, Consult{}},
		"a reader cannot repeat as a writer":   {entry(manual, 5, reader("a")), Want{Mount: writer("a")}, true, me, Consult{}},
		"a second writer is refused at once":   {running, Want{Mount: writer("b")}, false, me, Refuse{Reason: fencing.Held, Holder: podNamed("a")}},
		"even while the first is in doubt":     {entry(manual, 5, in(InDoubt, writer("a"))), Want{Mount: writer("b")}, false, me, Refuse{Reason: fencing.Held, Holder: podNamed("a")}},
		"even while its processes linger":      {entry(manual, 5, in(Unmounted, writer("a"))), Want{Mount: writer("b")}, false, me, Refuse{Reason: fencing.Held, Holder: podNamed("a")}},
		"a reader may join the writer":         {running, Want{Mount: reader("b")}, false, me, Consult{}},
		"not on a single-writer volume":        {running, Want{Mount: reader("b"), Access: fencing.SingleWriter}, false, me, Refuse{Reason: fencing.SecondTarget, Holder: podNamed("a")}},
		"pods share under scope node":          {entry(byNode, 5, writer("a")), Want{Mount: writer("b")}, false, me, Consult{}},
		"a sealed volume has no repeats":       {running.Sealed(SealPromise), Want{Mount: writer("a")}, true, me, sealed},
		"nor has one that is about to be":      {entry(auto, 5, writer("a")), Want{Mount: writer("a")}, true, overdue, sealed},
		"a deadline is nothing to manual":      {running, Want{Mount: writer("a")}, true, overdue, Repeat{}},
		"a bare stage alone may have rebooted": {entry(manual, 5, in(Prepared, staging)), Want{Mount: staging}, false, me, Consult{}},
		"a bare stage in use has not":          {entry(manual, 5, in(Prepared, staging), writer("a")), Want{Mount: staging}, false, me, Repeat{}},
		"nothing is published from a reclaimed staging path": {
			with(Entry{}, func(e *Entry) { e.Reclaimed = "staging" }), Want{Mount: writer("a"), StagingPath: "staging"}, false, me, sealed},
	} {
		if got := Screen(c.entry, c.want, c.present, c.self); got != c.is {
			t.Errorf("%s: got %#v", name, got)
		}
	}
}

func TestAdmitHoldsBack(t *testing.T) {
	elsewhere := heldOn("n2", manual, 5, "a")
	namesake := heldOn("n1", manual, 5, "a")
	namesake.Hold.Journal = "an earlier machine's"
	for name, c := range map[string]struct {
		entry  Entry
		want   Mount
		record lease.Volume
		self   Self
		is     Decision
	}{
		"a stage waits for another node":          {entry(manual, 0), staging, elsewhere, me, Wait{}},
		"so does a reader":                        {entry(manual, 0), reader("b"), elsewhere, me, Wait{}},
		"and a machine with the holder's name":    {entry(manual, 0), writer("a"), namesake, me, Wait{}},
		"turning the scope off frees nothing":     {entry(off, 0), writer("b"), elsewhere, me, Wait{}},
		"scope off needs no hold":                 {entry(off, 0), writer("b"), free(5), me, Pass{}},
		"nor does a shared volume's reader":       {entry(shared, 0), reader("b"), heldOn("n2", shared, 5, "a"), me, Pass{}},
		"its writer does":                         {entry(shared, 0), writer("b"), heldOn("n2", shared, 5, "a"), me, Wait{}},
		"a lost staging mount is not used again":  {entry(manual, 5, staging), writer("b"), free(5), me, Refuse{Reason: fencing.Sealed}},
		"auto needs an acknowledged heartbeat":    {entry(auto, 0), staging, free(5), with(me, func(s *Self) { s.Heard = false }), Refuse{Reason: fencing.Unavailable}},
		"and a deadline that has not passed":      {entry(auto, 0), staging, free(5), overdue, Refuse{Reason: fencing.Unavailable}},
		"an adopted writer counts as the holder":  {entry(manual, 0, writer("a")), writer("b"), free(5), me, Refuse{Reason: fencing.Held, Holder: podNamed("a")}},
		"a volume that is asked for is not given": {entry(manual, 5, staging), writer("b"), heldOn("n1", manual, 5, "").AskedToSeal(lease.Grounds{}), me, Refuse{Reason: fencing.Sealed}},
	} {
		if got := Admit(c.entry, Want{Mount: c.want}, c.record, c.self); got != c.is {
			t.Errorf("%s: got %#v", name, got)
		}
	}
}

func TestAdmitTakes(t *testing.T) {
	for name, c := range map[string]struct {
		entry  Entry
		want   Mount
		record lease.Volume
		token  lease.Token
		writer string
	}{
		"a free volume":                        {entry(manual, 0), staging, free(5), 6, ""},
		"the writer's token after the hold":    {entry(manual, 5, staging), writer("a"), heldOn("n1", manual, 5, ""), 6, "a"},
		"over a writer not yet released":       {entry(manual, 5, staging), writer("b"), heldOn("n1", manual, 5, "a"), 6, "b"},
		"its own write that had no answer":     {entry(manual, 5, staging), writer("a"), heldOn("n1", manual, 6, "a"), 6, "a"},
		"after its own release landed":         {entry(manual, 5), writer("a"), free(5), 6, "a"},
		"a reader, to cancel a stray release":  {entry(manual, 5, writer("a")), reader("b"), heldOn("n1", manual, 5, "a"), 5, "a"},
		"a second pod under scope node":        {entry(byNode, 5, writer("a")), writer("b"), heldOn("n1", byNode, 5, ""), 5, ""},
		"above its own token, after a restore": {entry(manual, 5, staging), writer("a"), free(2), 6, "a"},
	} {
		take, ok := Admit(c.entry, Want{Mount: c.want}, c.record, me).(Take)
		if next := take.Next; !ok || !next.HeldBy("j1") || next.Token != c.token || next.Hold.Writer != podNamed(c.writer) || next.Sequence != c.record.Sequence+1 {
			t.Errorf("%s: got %+v, held by %+v", name, next, next.Hold)
		}
	}
}

func TestAGrantLapsesWithItsEpochOrDeadline(t *testing.T) {
	record, want := heldOn("n1", auto, 6, "a"), Want{Mount: writer("a")}
	if e, ok := Granted(entry(auto, 0), want, record, me); !ok || !e.Promised() || e.Token != 6 {
		t.Errorf("in time: got %+v, %v", e, ok)
	}
	for _, self := range []Self{overdue, newEpoch} {
		if _, ok := Granted(entry(auto, 0), want, record, self); ok {
			t.Errorf("granted to %+v", self)
		}
	}
}

func TestSettleWithoutWriting(t *testing.T) {
	running, mine := entry(manual, 5, staging, writer("a")), heldOn("n1", manual, 5, "a")
	asked := mine.AskedToSeal(lease.Grounds{Evidence: lease.EvidenceSealed})
	claiming := with(entry(auto, 0, writer("a")), func(e *Entry) { e.Claiming = true })
	for name, c := range map[string]struct {
		entry  Entry
		record lease.Volume
		self   Self
		is     Step
	}{
		"a running writer":                     {running, mine, me, Agreed{}},
		"another journal's record is left":     {entry(manual, 0), heldOn("n2", manual, 5, "a"), me, Agreed{}},
		"a recorded release of mine is a loss": {running, free(5), me, Raise{SealLost}},
		"so is a higher token":                 {running, heldOn("n2", manual, 6, "b"), me, Raise{SealLost}},
		"an older holder is not":               {running, heldOn("n2", manual, 4, "b"), me, Contested{}},
		"two writers at adoption both run":     {entry(manual, 0, writer("a")), heldOn("n2", manual, 6, "b"), me, Contested{}},
		"observe mode stops nothing":           {running, heldOn("n2", manual, 6, "b"), observing, Contested{}},
		"a request to seal":                    {running, asked, me, Raise{SealAsked}},
		"no seal that cannot work":             {running, asked, with(me, func(s *Self) { s.CannotSeal = true }), Write{Next: with(mine, func(v *lease.Volume) { v.Sequence = 2 })}},
		"no release before it is confirmed":    {running.Sealed(SealAsked), asked, me, Stay{}},
		"no resume without a heartbeat":        {entry(auto, 5, writer("a")).Sealed(SealPromise), heldOn("n1", auto, 5, "a"), overdue, Stay{}},
		"a claim that may have been released":  {claiming.Sealed(SealPromise), free(9), me, Raise{SealLost}},
		"mounts with no policy yet stay held":  {entry(lease.Policy{}, 0, writer("a")), mine, me, Stay{}},
	} {
		if got := Settle(c.entry, c.record, false, c.self); !reflect.DeepEqual(got, c.is) {
			t.Errorf("%s: got %#v", name, got)
		}
	}
}

func write(t *testing.T, e Entry, r lease.Volume, self Self) Write {
	t.Helper()
	step, ok := Settle(e, r, true, self).(Write)
	if !ok {
		t.Fatalf("got %#v, want a write", Settle(e, r, true, self))
	}
	return step
}

func TestTheTokenGoesWithTheWriterAndTheHoldWithTheLastMount(t *testing.T) {
	next := write(t, entry(manual, 5, staging), heldOn("n1", manual, 5, "a"), me).Next
	if !next.HeldBy("j1") || next.Hold.Writer.UID != "" || next.LastRelease.Writer != podNamed("a") {
		t.Fatalf("after the unpublish: %+v", next)
	}
	next = write(t, entry(manual, 5), next, me).Next
	if release := next.LastRelease; next.Hold != nil || next.Token != 5 || release.Evidence != lease.EvidenceUnmounted || release.Writer != podNamed("a") {
		t.Fatalf("after the unstage: %+v", next)
	}
}

func TestARestoredRecordIsTakenAgainWithTheSameToken(t *testing.T) {
	for _, restored := range []lease.Volume{{}, free(2), heldOn("n1", manual, 2, "old")} {
		if next := write(t, entry(manual, 5, writer("a")), restored, me).Next; next.Token != 5 || next.Hold.Writer != podNamed("a") {
			t.Errorf("from %+v: got %+v", restored, next)
		}
	}
}

func TestAConfirmedSealIsReleasedOnTheGroundsThatWereGiven(t *testing.T) {
	grounds := lease.Grounds{Evidence: lease.EvidenceOperator, Reason: "why", By: "who"}
	e := entry(manual, 5, writer("a")).Sealed(SealAsked)
	step := write(t, e, heldOn("n1", manual, 5, "a").AskedToSeal(grounds), me)
	if step.Next.Hold != nil || step.Next.LastRelease.Grounds != grounds || step.Written(e, me).Seal != SealLost {
		t.Fatalf("got %+v", step)
	}
}

func TestARequestLapsesOnceKubeletHasStoppedThePod(t *testing.T) {
	asked := heldOn("n1", manual, 5, "a").AskedToSeal(lease.Grounds{Evidence: lease.EvidenceSealed})
	if next := write(t, entry(manual, 5, staging), asked, me).Next; next.Hold.Seal != nil {
		t.Fatalf("got %+v", next.Hold)
	}
}

func TestAResumeWritesItsEpochAndThawsOnlyIfThatStillHolds(t *testing.T) {
	e := entry(auto, 5, writer("a")).Sealed(SealPromise)
	step := write(t, e, heldOn("n1", auto, 5, "a"), newEpoch)
	if step.Next.Hold.Epoch != 2 || step.Next.Token != 5 || step.Written(e, newEpoch).Seal != Unsealed {
		t.Fatalf("got %+v", step.Next.Hold)
	}
	for _, late := range []Self{with(newEpoch, func(s *Self) { s.Overdue = true }), with(me, func(s *Self) { s.Epoch = 3 })} {
		if step.Written(e, late).Seal != SealPromise {
			t.Errorf("thawed for %+v", late)
		}
	}
}

func TestOnlyAProvablyGoneMountIsDropped(t *testing.T) {
	for name, c := range map[string]struct {
		state MountState
		seen  MountStatus
		stays bool
	}{
		"gone, and no processes":     {Mounted, MountStatus{Pod: PodEmpty}, false},
		"gone, and the pod runs":     {Mounted, MountStatus{Pod: PodRunning}, true},
		"gone, and a subPath is not": {Mounted, MountStatus{Pod: PodGone, Pinned: true}, true},
		"still there":                {Unmounted, MountStatus{Present: true, Pod: PodGone}, true},
		"may yet appear":             {InDoubt, MountStatus{Pod: PodGone}, true},
		"may still be being written": {Unmounting, MountStatus{Pod: PodGone}, true},
	} {
		m := in(c.state, writer("a"))
		if e := entry(manual, 5, m).Inspected(m, c.seen, me.Now); e.NeedsHold() != c.stays {
			t.Errorf("%s: got %+v", name, e.Mounts)
		}
	}
}

func TestMayReclaim(t *testing.T) {
	a := writer("a")
	for name, c := range map[string]struct {
		entry Entry
		seen  MountStatus
		is    Reclaim
	}{
		"a force-deleted pod that runs":  {entry(manual, 5, a), MountStatus{Present: true, Pod: PodRunning}, ReclaimNever},
		"a subPath that kubelet left":    {entry(manual, 5, a), MountStatus{Present: true, Pod: PodGone, Pinned: true}, ReclaimNever},
		"where no cgroup can be seen":    {entry(manual, 5, a), MountStatus{Present: true, Pod: PodUnseen}, ReclaimNever},
		"a pod that is gone":             {entry(manual, 5, a), MountStatus{Present: true, Pod: PodGone}, ReclaimIfUnwanted},
		"a pod that only the seal stops": {entry(manual, 5, a).Sealed(SealLost), MountStatus{Present: true, Pod: PodEmpty}, ReclaimNever},
		"staging that is in use":         {entry(manual, 5, staging, a), MountStatus{Present: true, Pod: PodGone}, ReclaimNever},
		"staging that was lost":          {entry(manual, 5, staging).Sealed(SealLost), MountStatus{Present: true, Pod: PodGone}, ReclaimAfterPause},
		"a doubt that blocks a seal":     {entry(auto, 5, in(InDoubt, a)).Sealed(SealPromise), MountStatus{Present: false, Pod: PodEmpty}, ReclaimNow},
		"a volume that is not fenced":    {entry(off, 0, a), MountStatus{Present: true, Pod: PodGone}, ReclaimNever},
	} {
		if got := MayReclaim(c.entry, c.entry.Mounts[0], c.seen); got != c.is {
			t.Errorf("%s: got %d", name, got)
		}
	}
}

func TestOnlyTheLastUnmountOfASealedVolumeShutsItDown(t *testing.T) {
	both := entry(auto, 5, staging, writer("a"))
	if UnmountShutsDown(both.Without("a"), "staging", me) || UnmountShutsDown(both.Sealed(SealPromise), "a", me) {
		t.Error("shut down a volume that can go on")
	}
	if !UnmountShutsDown(both.Without("a"), "staging", overdue) || !UnmountShutsDown(both.Sealed(SealLost), "a", me) {
		t.Error("let an unmount write")
	}
}

func TestASealStopsOnlyTheReadersThatStandInItsWay(t *testing.T) {
	gone, doubtful := in(Unmounted, reader("r")), in(InDoubt, reader("r"))
	nothing, absent, busy := SealBlockers{}, SealBlockers{Absent: []string{"r"}}, SealBlockers{Busy: true}
	for name, c := range map[string]struct {
		entry Entry
		found SealBlockers
		want  bool
	}{
		"mounted":                       {entry(auto, 5, reader("r")), nothing, false},
		"unmounted, with staging left":  {entry(auto, 5, staging, gone), nothing, false},
		"unmounted, with a writer left": {entry(auto, 5, writer("a"), gone), nothing, false},
		"unmounted, with nothing left":  {entry(auto, 5, gone), nothing, true},
		"unmounted, and being unstaged": {entry(auto, 5, in(Unmounting, staging), gone), nothing, true},
		"being unmounted":               {entry(auto, 5, staging, in(Unmounting, reader("r"))), nothing, true},
		"being unmounted, from a share": {entry(shared, 5, writer("a"), in(Unmounting, reader("r"))), nothing, false},
		"in doubt, and mounted":         {entry(auto, 5, staging, doubtful), nothing, false},
		"in doubt, and absent":          {entry(auto, 5, staging, doubtful), absent, true},
		"on a busy filesystem":          {entry(auto, 5, staging, reader("r")), busy, true},
		"on a busy one that is lost":    {entry(auto, 5, staging, reader("r")).Sealed(SealLost), busy, false},
	} {
		want := c.entry.Writers()
		if c.want {
			want = append(want, podNamed("r"))
		}
		if got := c.entry.PodsToKill(c.found); !slices.Equal(got, want) {
			t.Errorf("%s: stops %v, want %v", name, got, want)
		}
	}
}

func TestOnlyAnAcknowledgementExtendsOrWithdrawsAPromise(t *testing.T) {
	terms := &lease.Promise{SelfFenceAfter: 15}
	made := PromiseState{}.Sending(terms, 100)
	if made.Overdue(114) || !made.Overdue(115) {
		t.Fatalf("sending a first promise gave %+v", made)
	}
	if !made.Sending(terms, 110).Overdue(115) || !made.Sending(nil, 110).Overdue(115) {
		t.Error("a heartbeat counted before it was acknowledged")
	}
	if renewed := made.Acknowledged(lease.Node{Promise: terms}, 110, ""); renewed.Overdue(124) || !renewed.Overdue(125) {
		t.Errorf("the deadline does not count from the sending: %+v", renewed)
	}
	if made.Acknowledged(lease.Node{}, 110, "").Overdue(1000) || !made.OnBoot("another").Overdue(0) {
		t.Error("a withdrawal or a reboot was missed")
	}
}

func TestTheEpochMovesOnAfterAFenceOrALostRecord(t *testing.T) {
	state, stored := PromiseState{Epoch: 3}, lease.Node{Revision: "r", Epoch: 3}
	fenced := with(stored, func(n *lease.Node) { n.Fenced = true })
	if got := []lease.Epoch{state.NextEpoch(stored), state.NextEpoch(fenced), state.NextEpoch(lease.Node{})}; !reflect.DeepEqual(got, []lease.Epoch{3, 4, 4}) {
		t.Fatalf("got %v", got)
	}
}

func TestARefusalGivesTheRemedy(t *testing.T) {
	record := heldOn("n1", manual, 5, "pg-7c9f-x2k4z")
	of := func(replicaSet string) Pod {
		return Pod{Pod: podNamed("new"), OwnerKind: "ReplicaSet", OwnerName: replicaSet}
	}
	for waiter, want := range map[string]string{
		"pg-55d8":        "Deployment pg uses RollingUpdate, it will wait forever: set strategy.type to Recreate",
		"pg-7c9f":        "persistentVolumeClaim.readOnly",
		"pg-backup-55d8": "persistentVolumeClaim.readOnly",
	} {
		got := HeldMessage(data, record, of(waiter), with(me, func(s *Self) { s.Pods = []Pod{{Pod: record.Hold.Writer}} }))
		if !strings.Contains(got, want) || !strings.HasPrefix(got, "volume db/data is held by pod db/pg-7c9f-x2k4z on node n1 (token 5, since") {
			t.Errorf("%s: got %q", waiter, got)
		}
	}
}

func TestAnUnsealableVolumeLeavesThePromiseOnlyOnceItsRecordSaysManual(t *testing.T) {
	e := with(entry(auto, 5, writer("a")), func(e *Entry) { e.Unsealable = true })
	step := write(t, e, heldOn("n1", auto, 5, "a"), me)
	if policy := step.Next.Hold.Policy; policy.Failover != lease.FailoverManual || policy.WhyManual != lease.ObstacleUnsealable {
		t.Fatalf("got %+v", policy)
	}
	if !e.Promised() || step.Written(e, me).Promised() {
		t.Fatal("the promise ended at the wrong time")
	}
}

func TestAPolicyIsFixedOnceItWasReadFromAPV(t *testing.T) {
	held := entry(manual, 5, staging)
	guessed := with(held, func(e *Entry) { e.PV = "" })
	if held.Described(data, off).Policy != manual || guessed.Described(data, off).Policy != off {
		t.Fatal("the wrong policy was replaced")
	}
}
