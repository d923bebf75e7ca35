package main

// mutant weakens one rule, by replacing text that occurs once in a file.
type mutant struct {
	name  string
	edits []edit
	// violation is how the failure must start, if not with two writers.
	violation string
	// test is the scripted one that must fail, where random schedules would not tell.
	test string
}

type edit struct{ file, old, new string }

const (
	watchdog   = "fencing/internal/promise/watchdog.go"
	heartbeat  = "fencing/internal/promise/heartbeat.go"
	gate       = "fencing/internal/rules/gate.go"
	record     = "fencing/internal/rules/record.go"
	evidence   = "fencing/internal/rules/evidence.go"
	exit       = "fencing/internal/promise/exit.go"
	seal       = "fencing/internal/volume/seal.go"
	attachment = "fencing/internal/rules/attachment.go"
	ward       = "fencing/internal/promise/ward.go"
	witness    = "fencing/internal/promise/witness.go"
	quorum     = "fencing/internal/rules/witness.go"
	policyEdit = "fencing/internal/rules/edit.go"
	detach     = "fencing/internal/rules/detach.go"

	stopped = "a healthy writer was"
	stuck   = "stuck"

	latestReset  = "TestSimulatedControllerWaitsForTheLatestPossibleReset"
	underDetach  = "TestSimulatedFaultsBreakNoGuaranteeUnderDetach"
	withEdits    = "TestSimulatedFaultsBreakNoGuaranteeWithEdits"
	withAWitness = "TestSimulatedNodeThatIsCutOffWithAWitnessKeepsWriting"
	takingTurns  = "TestSimulatedConsentIsForOneHeartbeatAndForGood"
)

var mutants = []mutant{
	{name: "arm-on-ack", edits: []edit{{heartbeat, "case h.next.Promise == nil:", "case true:"}}},
	{name: "repeat-while-releasing", edits: []edit{{"fencing/internal/volume/mount.go", "if m.commitFor(c, *m.entry()) {",
		"if r := m.store.record; r.HeldBy(m.node.Journal) && r.Token == d.Next.Token { c.revision = r.Revision; m.enter(c, granting) } else if m.commitFor(c, *m.entry()) {"}}},
	{name: "repeat-while-sealed", edits: []edit{{gate, "IsSealed(e, self) && gates(e.Policy, want.Mount)", "false"}}},
	{name: "resume-keeps-epoch", edits: []edit{
		{record, "hold.Writer, hold.Since = r.Hold.Writer, r.Hold.Since", "hold.Writer, hold.Since, hold.Epoch = r.Hold.Writer, r.Hold.Since, r.Hold.Epoch"},
		{gate, " && s.Epoch == epoch", ""},
	}},
	{name: "resume-without-hb", edits: []edit{{gate, "s.Heard && !s.Overdue && s.Epoch == epoch", "true"}}},
	{name: "stale-resume-ack", edits: []edit{{record, " && self.mayTake(w.Next.Hold.Policy, w.Next.Hold.Epoch)", ""}}},
	{name: "no-watchdog", edits: []edit{{watchdog, "finished := !m.Promising()", "finished := true"}, {heartbeat, "case w.armed && w.err == nil:", "case true:"}}},
	{name: "deadline-not-journalled", edits: []edit{{"fencing/agent/recall.go", "r.promise = rules.NewFile(",
		"state.Boot, state.Deadline = a.base.Boot, a.machine.Now().Add(a.config.Promise.SelfFenceAfter); r.promise = rules.NewFile("}}},
	{name: "from-reply", edits: []edit{{heartbeat, "Acknowledged(stored, h.since,", "Acknowledged(stored, m.clock.Now,"}}},
	{name: "withdraw-on-send", edits: []edit{{heartbeat, "case h.next.Promise == nil:", "case h.next.Promise == nil: h.unsent = true; m.takeBackUnsent()"}}},
	{name: "fence-no-cas", test: "TestSimulatedHeartbeatThatTheControllerHasNotSeenStopsItsFence", edits: []edit{{"fencing/internal/control/release.go",
		"_, err := lease.Put(ctx, c.Store, t.Node)",
		"_, err := lease.Update(ctx, c.Store, t.Node.Name(), func(n *lease.Node) error { n.Fenced, n.Lost = t.Node.Fenced, t.Node.Lost; return nil })"}}},
	{name: "ctl-skips-reset", test: latestReset,
		edits: []edit{{"fencing/internal/rules/evidence.go", "quiet < n.Terms().RunsOutAfter()", "quiet < n.Terms().SelfFenceAfter"}}},
	{name: "no-reset", edits: []edit{{watchdog, "!m.promise().Overdue(m.clock.Now) || m.sealsConfirmed()", "true"}}},

	{name: "close-does-not-count", test: latestReset, edits: []edit{{"lease/node.go", "2*p.WatchdogTimeout", "p.WatchdogTimeout"}}},
	{name: "unmount-without-shutdown", edits: []edit{{"fencing/agent/volume_effects.go", "done.Err = a.machine.ShutDown(target)", ""}}},
	{name: "release-while-pod-runs", edits: []edit{{"fencing/internal/rules/mounts.go", "seen.inUse() && gates(e.Policy, m)", "false"}}},
	{name: "token-from-clock", violation: "the token", edits: []edit{{"lease/volume.go", "max(t+1, Token(now.UnixMilli()))", "Token(now.UnixMilli())"}}},
	{name: "release-while-open", edits: []edit{{"fencing/agent/volume_effects.go", "status.Open = open || err != nil", "_, _ = open, err"}}},
	{name: "unmount-ends-flush", test: "TestSimulatedUnmountDuringAFlushConfirmsNoSeal", edits: []edit{{"fencing/internal/rules/mounts.go", "case seen.Flushing &&", "case false &&"}}},

	{name: "release-before-detach", test: underDetach, edits: []edit{{attachment, "a.Kept && a.Deleting && !a.Managed && !a.Attached", "a.Kept && a.Deleting"}}},
	{name: "finalizer-gone-counts", test: underDetach, edits: []edit{{attachment, "!a.Managed && !a.Attached", "!a.Managed"}}},
	{name: "vanished-counts", test: underDetach, edits: []edit{{detach, "case a.Detached() &&", `case a.Name == "" || a.Detached() &&`}}},
	{name: "taint-beats-detach", test: underDetach, edits: []edit{{detach, ` && (a.Name == "" || a.Deleting && !a.Managed)`, ""}}},
	{name: "bar-ends-with-detach", test: underDetach, edits: []edit{{attachment, " && !slices.Contains(proxy.Lost, b.Volume)", ""}}},

	{name: "vouch-from-reply", test: "TestSimulatedVouchCountsFromItsRequest", edits: []edit{{ward, "max(w.vouches[from], vouch.Sent)", "m.clock.Now"}}},
	{name: "consent-no-wait", test: withAWitness, edits: []edit{{witness, "max(w.started, w.vouched[request.Ward])", "w.started"}}},
	{name: "forgets-vouch", test: withAWitness, edits: []edit{{witness, "started: now}", "started: now - now}"}}},
	{name: "small-quorum", test: withAWitness, edits: []edit{{quorum, "vouchesNeeded(witnesses) + 1", "vouchesNeeded(witnesses)"}}},
	{name: "forgets-consent", test: takingTurns, edits: []edit{{"fencing/agent/witness.go", "r.file.Set(state)", "state.Refusals = nil; r.file.Set(state)"}}},
	{name: "old-consent", test: takingTurns, edits: []edit{{quorum, "beat != n.Beat", "beat > n.Beat"}}},
	{name: "one-set", test: "TestSimulatedChangeOfWitnessesNeedsBothSets", edits: []edit{{quorum, "	if w.Changing {", "if false {"}}},

	{name: "auto-in-record-first", test: withEdits, edits: []edit{{policyEdit, "if wanted.Failover == lease.FailoverAuto {", "if false {"}}},
	{name: "manual-in-entry-first", test: withEdits, edits: []edit{{policyEdit, "if wanted.Failover == lease.FailoverAuto {", "if true {"}}},
	{name: "narrow-under-two-writers", test: withEdits, edits: []edit{{policyEdit, " && writers > 1", " && writers < 0"}}},
	{name: "replay-unblocks-early", violation: "%s is published", test: "TestSimulatedTurnsOutlastAnErraticDriver", edits: []edit{{gate, "if want.Replayed {", "if false {"}}},

	{name: "detach-ignores-kubelet", violation: stopped, test: underDetach, edits: []edit{
		{"fencing/internal/control/detach.go", "&& current == h.kubelet", "&& (current == h.kubelet || true)"},
		{detach, "	if !missed(s.Proxy, n.Interval) {", "if s.Kubelet = s.Proxy; !missed(s.Proxy, n.Interval) {"},
	}},
	{name: "detach-needs-no-roll-call", violation: stopped, test: underDetach, edits: []edit{{detach, " && s.OthersWrote >= min(after*2/5, longestProof)", ""}}},
	{name: "seal-at-first-failure", violation: stopped, edits: []edit{{heartbeat, "h.notBefore = m.clock.Now.Add(min(retryPause, m.interval()))",
		"p := *m.promise(); p.Deadline = min(p.Deadline, m.clock.Now); m.journal.Set(p); h.notBefore = m.clock.Now.Add(min(retryPause, m.interval()))"}}},
	{name: "seal-at-half-time", violation: stopped, edits: []edit{{"fencing/internal/rules/promise.go",
		"s.Deadline = sent.Add(s.Terms.SelfFenceAfter)", "s.Deadline = sent.Add(s.Terms.SelfFenceAfter / 2)"}}},
	{name: "seal-on-rollout", violation: stopped, edits: []edit{{exit, "m.exit.stage = watchingKubelet", "m.exit.sealing = true; m.stopHeartbeats(keepingPromise)"}}},
	{name: "seal-manual-too", violation: stopped, edits: []edit{{"fencing/internal/rules/entry.go", "e.Policy.Failover == lease.FailoverAuto && e.Holds()", "e.Holds()"}}},
	{name: "blame-silent-nodes", violation: "a healthy", test: "TestSimulatedSilenceOfAllProxiesMovesNothing",
		edits: []edit{{evidence, " || othersWrote < othersMustWriteFor(*n.Terms())", ""}}},
	{name: "no-seal-when-forced", violation: "a healthy node was reset", test: "TestSimulatedForcedDeletionOfTheProxyResetsNoNode",
		edits: []edit{{exit, "late && m.Promising() && !x.sealing", "false"}}},
	{name: "seal-waits-for-disk", violation: "the seal waited", test: "TestSimulatedDiskThatHangsAtTheDeadlineResetsNoNode",
		edits: []edit{{seal, "if !s.applied || pass.running {", "if !s.applied || pass.running || m.journal.Busy() {"}}},
	{name: "slow-disk-spills-nothing", violation: "a healthy writer", test: "TestSimulatedDiskThatHangsStopsNoWriter",
		edits: []edit{{"fencing/internal/rules/file.go", "case !saved && f.memory", "case f.err != nil && !saved && f.memory"}}},

	{name: "withdraw-on-shutdown", violation: stuck, test: "TestSimulatedLossOfANodeFailsOverInTime",
		edits: []edit{{exit, "m.exit.stage = watchingKubelet", "m.stopHeartbeats(withdrawing)"}}},
	{name: "release-at-power-off", violation: stuck, test: "TestSimulatedLossOfANodeFailsOverInTime",
		edits: []edit{{"fencing/internal/volume/inspect.go", "Kubelet: e.Promised()", "Kubelet: false"}}},
	{name: "promise-never-runs-out", violation: stuck, test: "TestSimulatedLossOfANodeFailsOverInTime", edits: []edit{{evidence, "if n.Promise == nil ||", "if true ||"}}},
	{name: "never-resume", violation: stuck, edits: []edit{{record, "Resume: e.Seal != Unsealed", "Resume: false"}}},
	{name: "never-abandon", violation: stuck, test: "TestSimulatedUnstageThatKeepsFailing",
		edits: []edit{{"fencing/internal/rules/mounts.go", "return failures.Count >= abandonAfter", "return false && failures.Count >= abandonAfter"}}},
	{name: "finalizer-stays", violation: stuck, test: underDetach, edits: []edit{{"fencing/internal/control/detach.go", "if !a.Kept ||", "if true ||"}}},
	{name: "never-reclaim", violation: stuck, edits: []edit{{"fencing/internal/volume/reclaim.go", "if !sure ||", "if !sure || true ||"}}},
}
