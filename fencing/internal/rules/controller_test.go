package rules

import (
	"reflect"
	"slices"
	"testing"
	"time"

	"github.com/csi-fence/csi-fence/lease"
)

func proxyOn(node string) lease.Node {
	return lease.Node{Revision: "r", NodeKey: heldOn(node, manual, 0, "").HolderKey(), Epoch: 1, Interval: 10 * time.Second, Mode: lease.ModeEnforce}
}

var promising = with(proxyOn("n1"), func(n *lease.Node) {
	n.Promise = &lease.Promise{SelfFenceAfter: 15 * time.Second, WatchdogTimeout: 10 * time.Second}
})

func named(name string, v lease.Volume) lease.Volume {
	v.ID, v.PV, v.Claim.Name = name, name, name
	return v
}

func podOn(node, name string, claims ...string) Pod {
	pod := Pod{Pod: podNamed(name), Node: node, OwnerKind: "ReplicaSet", Grace: 30 * time.Second}
	for _, claim := range claims {
		pod.Claims = append(pod.Claims, ClaimUse{Name: claim})
	}
	return pod
}

func pendingOn(node, name string, age int64, claims ...string) Pod {
	return with(podOn(node, name, claims...), func(p *Pod) { p.Pending, p.Created = true, time.Unix(100-age, 0) })
}

func world(volumes []lease.Volume, nodes []lease.Node, pods ...Pod) (Records, View) {
	view := View{Nodes: map[string]Node{"n1": {}, "n2": {}}, Pods: pods, PVs: map[string]lease.Name{}, Claims: map[lease.Ref]lease.Name{}}
	for _, v := range volumes {
		view.PVs[v.PV], view.Claims[v.Claim] = v.Name(), v.Name()
	}
	return NewRecords(volumes, nodes, lease.Cluster{}, nil), view
}

func ids(volumes []lease.Volume) (names []string) {
	for _, v := range volumes {
		names = append(names, v.ID)
	}
	return names
}

func podNames(pods []Pod) (names []string) {
	for _, pod := range pods {
		names = append(names, pod.Name)
	}
	return names
}

func TestAPromiseRunsOutOnlyInFullAndOnlyForItsOwnVolumes(t *testing.T) {
	resumed := named("resumed", heldOn("n1", auto, 5, "a"))
	resumed.Hold.Epoch = 2
	held := []lease.Volume{named("auto", heldOn("n1", auto, 5, "a")), named("manual", heldOn("n1", manual, 5, "a")), resumed}
	r, _ := world(held, nil)
	if _, due := PromiseRanOut(promising, r, 36*time.Second-1, time.Hour); due {
		t.Error("ran out early")
	}
	if _, due := PromiseRanOut(proxyOn("n1"), r, time.Hour, time.Hour); due {
		t.Error("silence counted as evidence")
	}
	if _, due := PromiseRanOut(promising, r, time.Hour, 5*time.Second); due {
		t.Error("ran out when the other nodes had only just come back")
	}
	taking, due := PromiseRanOut(promising, r, 36*time.Second, 27*time.Second)
	if !due || !taking.Node.Fenced || !slices.Equal(ids(taking.Volumes), []string{"auto"}) || !slices.Equal(taking.Node.Lost, []lease.Name{held[0].Name()}) {
		t.Errorf("got %+v", taking)
	}
	if again, due := PromiseRanOut(taking.Node, r, 0, 0); !due || len(again.Node.Lost) != 1 {
		t.Errorf("a new leader got %+v, %v", again, due)
	}
}

func TestDeclaredDead(t *testing.T) {
	held := []lease.Volume{named("auto", heldOn("n1", auto, 5, "a")), named("manual", heldOn("n1", manual, 5, "a"))}
	tainted := NodeStatus{Quiet: 30 * time.Second, Exists: true, Node: Node{OutOfService: true, KubeletSilent: true}}
	deleted := NodeStatus{Quiet: 30 * time.Second, DownBefore: true}
	all := Trust{OutOfService: true, NodeDeletion: true}
	for name, c := range map[string]struct {
		proxy  lease.Node
		status NodeStatus
		trust  Trust
		taken  []string
	}{
		"tainted and silent":         {proxyOn("n1"), tainted, all, []string{"auto", "manual"}},
		"a promise is waited out":    {promising, tainted, all, []string{"manual"}},
		"the taint is not trusted":   {proxyOn("n1"), tainted, Trust{NodeDeletion: true}, nil},
		"the proxy is alive":         {proxyOn("n1"), with(tainted, func(w *NodeStatus) { w.Quiet = 29 * time.Second }), all, nil},
		"kubelet is alive":           {proxyOn("n1"), with(tainted, func(w *NodeStatus) { w.Node.KubeletSilent = false }), all, nil},
		"silent, and nobody said so": {proxyOn("n1"), with(tainted, func(w *NodeStatus) { w.Node.OutOfService = false }), all, nil},
		"deleted once silent":        {proxyOn("n1"), deleted, all, []string{"auto", "manual"}},
		"deleted while alive":        {proxyOn("n1"), with(deleted, func(w *NodeStatus) { w.DownBefore = false }), all, nil},
		"deletion is not trusted":    {proxyOn("n1"), deleted, Trust{OutOfService: true}, nil},
	} {
		if taking, due := DeclaredDead(c.proxy, held, c.status, c.trust); due != (c.taken != nil) || !slices.Equal(ids(taking.Volumes), c.taken) {
			t.Errorf("%s: took %v", name, ids(taking.Volumes))
		}
	}
}

func TestDeclaredOff(t *testing.T) {
	v := heldOn("n1", manual, 5, "a")
	seen := with(proxyOn("n1"), func(n *lease.Node) { n.Revision, n.Beat = "1", 7 })
	taking, due := DeclaredOff(with(seen, func(n *lease.Node) { n.Revision = "2" }), seen, v, lease.Grounds{})
	if !due || taking.Node.Revision != "2" || !slices.Equal(taking.Node.Lost, []lease.Name{v.Name()}) {
		t.Errorf("with no new heartbeat: due is %t, and the record is %+v", due, taking.Node)
	}
	if _, due := DeclaredOff(with(seen, func(n *lease.Node) { n.Beat++ }), seen, v, lease.Grounds{}); due {
		t.Error("took a volume from a proxy that has sent a heartbeat since")
	}
	if _, due := DeclaredOff(with(seen, func(n *lease.Node) { n.Beat = 0 }), lease.Node{}, v, lease.Grounds{}); due {
		t.Error("took a volume from a proxy whose record has appeared since")
	}
}

func TestFindStuckWriter(t *testing.T) {
	v := heldOn("n1", manual, 5, "old")
	old := podOn("n1", "old", "data")
	deleted := with(old, func(p *Pod) { p.Deleted, p.Grace = true, time.Hour })
	successor := with(podOn("n2", "new", "data"), func(p *Pod) { p.Pending = true })
	reader := func(claims ...string) Pod {
		return with(podOn("n1", "reader", claims...), func(p *Pod) { p.Claims[0].ReadOnly = true })
	}
	withScratch := with(reader("data", "scratch"), func(p *Pod) { p.Claims[1].Ephemeral = true })
	lister := with(podOn("n1", "lister", "data", "other"), func(p *Pod) { p.Claims[0].Unmounted = true })
	unmounting := with(proxyOn("n1"), func(n *lease.Node) { n.Notes = []lease.Note{{Kind: lease.NoteReleasing, Volume: v.Name()}} })
	for name, c := range map[string]struct {
		proxy       lease.Node
		users       []Pod
		maintenance *lease.Maintenance
		after       time.Duration
		awaited     bool
	}{
		"a pod that is wanted":        {proxyOn("n1"), []Pod{old, successor}, nil, 0, false},
		"Failed is not deleted":       {proxyOn("n1"), []Pod{with(old, func(p *Pod) { p.Terminal = true }), successor}, nil, 0, false},
		"its own grace counts":        {proxyOn("n1"), []Pod{deleted, successor}, nil, time.Hour + kubeletMargin, true},
		"nobody waits":                {proxyOn("n1"), []Pod{deleted}, nil, time.Hour + kubeletMargin, false},
		"a StatefulSet waits unseen":  {proxyOn("n1"), []Pod{with(deleted, func(p *Pod) { p.OwnerKind = "StatefulSet" })}, nil, time.Hour + kubeletMargin, true},
		"force-deleted":               {proxyOn("n1"), []Pod{successor}, nil, assumedGrace + kubeletMargin, true},
		"a reader beside it":          {proxyOn("n1"), []Pod{deleted, successor, reader("data")}, nil, time.Hour + kubeletMargin, true},
		"one that writes elsewhere":   {proxyOn("n1"), []Pod{deleted, successor, reader("data", "other")}, nil, 0, false},
		"also if it only lists this":  {proxyOn("n1"), []Pod{deleted, successor, lister}, nil, 0, false},
		"or only its own scratch":     {proxyOn("n1"), []Pod{deleted, successor, withScratch}, nil, time.Hour + kubeletMargin, true},
		"kubelet is unmounting it":    {unmounting, []Pod{deleted, successor}, nil, 0, false},
		"never during maintenance":    {proxyOn("n1"), []Pod{deleted, successor}, &lease.Maintenance{}, 0, false},
		"never of an observing proxy": {with(proxyOn("n1"), func(n *lease.Node) { n.Mode = lease.ModeObserve }), []Pod{deleted, successor}, nil, 0, false},
	} {
		got, ok := FindStuckWriter(v, []lease.Ref{claim}, c.proxy, c.users, lease.Cluster{Maintenance: c.maintenance})
		if ok != (c.after != 0) || got.After != c.after || got.Awaited != c.awaited {
			t.Errorf("%s: got %+v, %v", name, got, ok)
		}
	}
	v.Hold.Policy.Shared = true
	if _, ok := FindStuckWriter(v, []lease.Ref{claim}, proxyOn("n1"), []Pod{deleted, successor, reader("data", "other")}, lease.Cluster{}); !ok {
		t.Error("the reader of a shared volume, who would lose nothing, keeps it from being sealed")
	}
}

func TestAllClaimsOfOneHandleAreOneVolume(t *testing.T) {
	v := named("a", heldOn("n1", byNode, 5, ""))
	deleted := with(podOn("n1", "deleted", "a"), func(p *Pod) { p.Deleted, p.OwnerKind = true, "StatefulSet" })
	healthy := with(podOn("n1", "healthy", "b"), func(p *Pod) { p.Namespace = "other" })
	r, view := world([]lease.Volume{v}, []lease.Node{proxyOn("n1")}, deleted, healthy)
	view.PVs["b"], view.Claims[lease.Ref{Namespace: "other", Name: "b"}] = v.Name(), v.Name()
	view.Attachments = []Attachment{{Node: "n1", PV: "b"}}

	if _, ok := FindStuckWriter(v, view.ClaimsByVolume().Of(v), proxyOn("n1"), view.Pods, lease.Cluster{}); ok {
		t.Error("asked for a seal under the other claim's writer")
	}
	lost := v.Released(lease.Grounds{}, time.Time{})
	move := PlanMove("n1", []lease.Volume{lost}, r, view)
	if !slices.Equal(podNames(move.Remove), []string{"deleted", "healthy"}) || len(move.Detach) != 1 || len(move.Detach[0].Attachments) != 1 {
		t.Errorf("once the volume is lost: got %+v", move)
	}
}

func TestPlanMove(t *testing.T) {
	lost, kept, back := named("lost", free(5)), named("kept", heldOn("n1", manual, 5, "two")), named("back", heldOn("n1", auto, 5, "resumed"))
	proxy := with(proxyOn("n1"), func(n *lease.Node) { n.Lost = []lease.Name{lost.Name(), back.Name()} })
	pods := []Pod{podOn("n1", "one", "lost"), podOn("n1", "resumed", "back"), podOn("n2", "successor", "lost")}
	plan := func(proxy lease.Node, pods ...Pod) Move {
		r, view := world([]lease.Volume{lost, kept, back}, []lease.Node{proxy}, pods...)
		view.Attachments = []Attachment{{Name: "old", Node: "n1", PV: "lost"}, {Name: "new", Node: "n2", PV: "lost"}, {Name: "other", Node: "n1", PV: "kept"}}
		return PlanMove("n1", LostByNode(r, never)["n1"], r, view)
	}

	want := Move{Node: "n1", Taint: true, Remove: pods[:1], Detach: []Detachment{{Volume: lost.VolumeKey, Attachments: []Attachment{{Name: "old", Node: "n1", PV: "lost"}}}}}
	if got := plan(proxy, pods...); !reflect.DeepEqual(got, want) {
		t.Errorf("got %+v", got)
	}
	listsKept := with(podOn("n1", "lister", "lost", "kept"), func(p *Pod) { p.Claims[1].Unmounted = true })
	if got := plan(proxy, listsKept); !slices.Equal(podNames(got.Remove), []string{"lister"}) {
		t.Errorf("a pod that only lists another volume: got %+v", got)
	}
	two := podOn("n1", "two", "lost", "kept")
	if got := plan(proxy, two); !reflect.DeepEqual(got, Move{Node: "n1", Taint: true, Stranded: []Pod{two}}) {
		t.Errorf("a pod that still writes another volume: got %+v", got)
	}
	proxy.Notes = []lease.Note{{Kind: lease.NoteSealed, Volume: lost.Name()}}
	if got := plan(proxy, two); !reflect.DeepEqual(got, Move{Node: "n1", Taint: true, Delete: []Pod{two}}) {
		t.Errorf("once its node is back: got %+v", got)
	}
	lost.LastRelease = &lease.Release{Shared: true}
	if got := plan(proxy, with(two, func(p *Pod) { p.Claims[0].Unmounted = true })); !reflect.DeepEqual(got, Move{Node: "n1", Taint: true}) {
		t.Errorf("a pod that only lists a shared volume: got %+v", got)
	}
}

func TestAPodThatOnlyListsALostClaimMovesOnlyIfItKeepsItAttached(t *testing.T) {
	lost, kept := named("lost", free(5)), named("kept", heldOn("n1", manual, 5, "writer"))
	proxy := with(proxyOn("n1"), func(n *lease.Node) { n.Notes = []lease.Note{{Kind: lease.NoteSealed, Volume: lost.Name()}} })
	lister := func(name string, claims ...string) Pod {
		return with(podOn("n1", name, claims...), func(p *Pod) { p.Claims[0].Unmounted = true })
	}
	for name, c := range map[string]struct {
		attachments []Attachment
		inUse       []lease.VolumeKey
		moved       []string
	}{
		"its driver attaches nothing": {},
		"it is attached elsewhere":    {attachments: []Attachment{{Node: "n2", PV: "lost"}}},
		"it is attached here":         {attachments: []Attachment{{Node: "n1", PV: "lost"}}, moved: []string{"idle", "writer"}},
		"it is being detached":        {attachments: []Attachment{{Node: "n1", PV: "lost", Deleting: true}}, moved: []string{"idle", "writer"}},
		"the Node has it in use":      {inUse: []lease.VolumeKey{lost.VolumeKey}, moved: []string{"idle", "writer"}},
	} {
		r, view := world([]lease.Volume{lost, kept}, []lease.Node{proxy}, lister("idle", "lost"), lister("writer", "lost", "kept"))
		view.Attachments, view.Nodes["n1"] = c.attachments, Node{InUse: c.inUse}
		if move := PlanMove("n1", []lease.Volume{lost}, r, view); !slices.Equal(podNames(slices.Concat(move.Remove, move.Delete, move.Stranded)), c.moved) {
			t.Errorf("%s: got %+v", name, move)
		}
	}
}

func TestAWritersTurnGoesOnlyToAPodThatItWaitsFor(t *testing.T) {
	volumes := []lease.Volume{named("a", heldOn("n1", manual, 5, "")), with(named("b", heldOn("n1", manual, 5, "")), func(v *lease.Volume) { v.Hold = nil })}
	b := volumes[1].Name()
	var proxies []lease.Node
	for _, node := range []string{"n1", "n2", "n3"} {
		proxies = append(proxies, with(proxyOn(node), func(n *lease.Node) { n.Notes = []lease.Note{{Kind: lease.NoteWaiting, Volume: b}} }))
	}
	readsB := with(podOn("n1", "runs-on-a-and-reads-b", "a", "b"), func(p *Pod) { p.Claims[1].ReadOnly = true })
	for _, c := range []struct {
		onFirstNode []Pod
		want        string
	}{
		{[]Pod{pendingOn("n1", "has-a", 1, "a", "b")}, "n1"},
		{[]Pod{podOn("n1", "runs-on-a", "a"), pendingOn("n1", "unrelated", 1, "b")}, "n3"},
		{[]Pod{readsB, pendingOn("n1", "unrelated", 1, "b")}, "n3"},
	} {
		r, view := world(volumes, proxies, append(c.onFirstNode, pendingOn("n2", "oldest", 3, "a", "b"), pendingOn("n3", "second", 2, "b"))...)
		if got := NextWriters(r, view, func(lease.Node) bool { return true })[b]; got != c.want {
			t.Errorf("with %v: %q is next, want %s", podNames(c.onFirstNode), got, c.want)
		}
	}
}

func never(lease.Node) time.Duration  { return 0 }
func always(lease.Node) time.Duration { return time.Hour }

func TestNodesPromiseOnlyWhereAnotherCouldTakeOverSafely(t *testing.T) {
	stopped := with(proxyOn("n2"), func(n *lease.Node) { n.Stopped = true })
	for name, c := range map[string]struct {
		second lease.Node
		quiet  func(lease.Node) time.Duration
		is     lease.Obstacle
	}{
		"two enforcing nodes":    {proxyOn("n2"), never, ""},
		"a proxy being replaced": {stopped, never, ""},
		"one that stays away":    {stopped, always, lease.ObstacleUnwrapped},
		"one that observes":      {with(proxyOn("n2"), func(n *lease.Node) { n.Mode = lease.ModeObserve }), never, lease.ObstacleUnwrapped},
		"one never wrapped":      {proxyOn("n9"), never, lease.ObstacleUnwrapped},
		"the other is fenced":    {with(proxyOn("n2"), func(n *lease.Node) { n.Fenced = true }), never, lease.ObstacleOneNode},
	} {
		r, view := world(nil, []lease.Node{proxyOn("n1"), c.second})
		view.Nodes["n2"] = Node{Drivers: []string{"d"}}
		if got, examined := Findings(r, view, c.quiet)["d"]; got != c.is || !examined {
			t.Errorf("%s: got %q", name, got)
		}
	}
}

func TestOnlyUnusedRecordsAreCollected(t *testing.T) {
	volumes := []lease.Volume{named("gone", free(5)), named("held", heldOn("n8", manual, 5, "")), named("lost", free(5)), named("exists", free(5))}
	mourning := with(proxyOn("n1"), func(n *lease.Node) { n.Lost = []lease.Name{volumes[2].Name()} })
	r, view := world(volumes, []lease.Node{mourning, proxyOn("n8"), proxyOn("n9")})
	view.PVs = map[string]lease.Name{"exists": volumes[3].Name()}
	if got := ids(UnusedVolumes(r, view)); !slices.Equal(got, []string{"gone"}) {
		t.Errorf("volumes: got %v", got)
	}
	for _, n := range r.Nodes {
		if Retired(n, r, view, always) != (n.Node == "n9") || Retired(n, r, view, never) {
			t.Errorf("node %s was misjudged", n.Node)
		}
	}
}

func TestAMachineIsNotTaintedForWhatItsNamesakeLost(t *testing.T) {
	lost := named("lost", free(5))
	old := with(proxyOn("n1"), func(n *lease.Node) { n.Journal, n.Lost = "old", []lease.Name{lost.Name()} })
	r, _ := world([]lease.Volume{lost}, []lease.Node{old, proxyOn("n1")})
	onlyOldIsSilent := func(n lease.Node) time.Duration {
		return map[lease.JournalID]time.Duration{"old": time.Hour}[n.Journal]
	}
	if len(LostByNode(r, onlyOldIsSilent)) != 0 || len(LostByNode(r, always)) != 1 {
		t.Fatal("the wrong machine was blamed")
	}
}

func TestTheTaintGivesWayToAProxyThatHasToComeBack(t *testing.T) {
	r, view := world(nil, []lease.Node{with(proxyOn("n1"), func(n *lease.Node) { n.Lost = []lease.Name{"volume-x"} })})
	if !TaintKeepsProxyAway("n1", r, view, always) || TaintKeepsProxyAway("n1", r, view, never) {
		t.Error("misjudged a node that is up")
	}
	if view.Nodes["n1"] = (Node{KubeletSilent: true}); TaintKeepsProxyAway("n1", r, view, always) {
		t.Error("untainted a node that is down")
	}
}
