package rules

import (
	"slices"
	"testing"
	"time"

	"github.com/csi-fence/csi-fence/lease"
)

// refused is a world in which both nodes' proxies report a wait for every volume.
func refused(volumes []lease.Volume, pods ...Pod) (Records, View) {
	var proxies []lease.Node
	for _, node := range []string{"n1", "n2"} {
		for _, v := range volumes {
			key := lease.NodeKey{Driver: v.Driver, Node: node, Journal: proxyOn(node).Journal}
			i := slices.IndexFunc(proxies, func(n lease.Node) bool { return n.NodeKey == key })
			if i < 0 {
				i, proxies = len(proxies), append(proxies, with(proxyOn(node), func(n *lease.Node) { n.NodeKey = key }))
			}
			proxies[i].Notes = append(proxies[i].Notes, lease.Note{Kind: lease.NoteWaiting, Volume: v.Name()})
		}
	}
	return world(volumes, proxies, pods...)
}

func cyclesOf(r Records, view View) []Cycle { return Cycles(r, view, never) }

func TestTheYoungestOwnedPodOfACycleGivesWay(t *testing.T) {
	old, young := pendingOn("n1", "old", 2, "x", "y"), pendingOn("n2", "young", 1, "x", "y")
	split := []lease.Volume{named("x", heldOn("n1", manual, 5, "old")), named("y", heldOn("n2", manual, 5, ""))}

	cycles := cyclesOf(refused(split, old, young))
	if len(cycles) != 1 || cycles[0].Victim.Name != "young" || !slices.Equal(ids(cycles[0].Yields), []string{"y"}) {
		t.Errorf("got %+v", cycles)
	}
	young.OwnerKind = ""
	if cycles = cyclesOf(refused(split, old, young)); len(cycles) != 1 || cycles[0].Victim.Name != "old" {
		t.Errorf("with the youngest unowned: got %+v", cycles)
	}
	oneNode := []lease.Volume{split[0], named("y", heldOn("n1", manual, 5, "young"))}
	if cycles = cyclesOf(refused(oneNode, old, pendingOn("n1", "young", 1, "x", "y"))); len(cycles) != 1 || !slices.Equal(podNames(cycles[0].Pods), []string{"young", "old"}) {
		t.Errorf("on one node: got %+v", cycles)
	}
	if cycles = cyclesOf(refused([]lease.Volume{split[0], named("y", split[0])}, old, young)); len(cycles) != 0 {
		t.Errorf("a plain wait gave %+v", cycles)
	}
}

// Deleting the pod would only pass x to its neighbour, whose replacement is then the youngest of the same cycle.
func TestAPodWhoseVolumeWouldStayOnItsNodeGivesWayLast(t *testing.T) {
	split := []lease.Volume{named("x", heldOn("n1", manual, 5, "young")), named("y", heldOn("n2", manual, 5, "old"))}
	old, young, neighbour := pendingOn("n2", "old", 3, "x", "y"), pendingOn("n1", "young", 2, "x", "y"), pendingOn("n1", "neighbour", 1, "x", "y")
	for name, c := range map[string]struct {
		pods   []Pod
		victim string
	}{
		"alone on its node":            {[]Pod{old, young}, "young"},
		"with a neighbour":             {[]Pod{old, young, neighbour}, "old"},
		"both have one":                {[]Pod{old, young, neighbour, pendingOn("n2", "other", 0, "x", "y")}, "old"},
		"the other is a Job's":         {[]Pod{with(old, func(p *Pod) { p.OwnerKind = "Job" }), young, neighbour}, "old"},
		"the other has no owner":       {[]Pod{with(old, func(p *Pod) { p.OwnerKind = "" }), young, neighbour}, "young"},
		"a neighbour that could start": {[]Pod{old, young, pendingOn("n1", "neighbour", 1, "x", "z")}, "young"},
	} {
		if cycles := cyclesOf(refused(split, c.pods...)); len(cycles) != 1 || cycles[0].Victim.Name != c.victim {
			t.Errorf("%s: got %+v", name, cycles)
		}
	}
	split[1].Driver = "another"
	if cycles := cyclesOf(refused(split, old, young, neighbour)); len(cycles) != 1 || cycles[0].Victim.Name != "young" {
		t.Errorf("two drivers keep no order, but got %+v", cycles)
	}
}

func TestAPodIsNotSparedForAVolumeThatTheCycleDoesNotAwait(t *testing.T) {
	held := []lease.Volume{named("a", heldOn("n1", manual, 5, "young")), named("b", heldOn("n1", manual, 5, "young")), named("c", heldOn("n2", manual, 5, "job"))}
	job := with(pendingOn("n2", "job", 3, "a", "c"), func(p *Pod) { p.OwnerKind = "Job" })
	cycles := cyclesOf(refused(held, job, pendingOn("n1", "young", 2, "a", "b", "c"), pendingOn("n1", "neighbour", 1, "b", "c")))
	if len(cycles) != 1 || cycles[0].Victim.Name != "young" {
		t.Errorf("got %+v", cycles)
	}
}

func TestPendingPodsAreInACycleOnlyIfEachIsKnownToWait(t *testing.T) {
	x, y := named("x", heldOn("n1", manual, 5, "old")), named("y", heldOn("n2", manual, 5, "young"))
	attachedTo := func(nodes ...string) func(*lease.Node, *View) {
		return func(proxy *lease.Node, view *View) {
			proxy.Notes = nil
			for _, node := range nodes {
				view.Attachments = append(view.Attachments, Attachment{Name: attachmentName(y, node)})
			}
		}
	}
	for name, c := range map[string]struct {
		// edit changes what is known of old's wait for y.
		edit   func(*lease.Node, *View)
		cycles int
	}{
		"its proxy has refused it":     {func(*lease.Node, *View) {}, 1},
		"nothing was refused":          {attachedTo(), 0},
		"it is attached elsewhere":     {attachedTo("n2"), 1},
		"it is attached to both nodes": {attachedTo("n1", "n2"), 0},
		"its proxy only observes":      {func(proxy *lease.Node, _ *View) { proxy.Mode = lease.ModeObserve }, 0},
		"the node is not wrapped":      {func(proxy *lease.Node, view *View) { attachedTo("n2")(proxy, view); proxy.Node = "n3" }, 0},
		"no container mounts it":       {func(_ *lease.Node, view *View) { view.Pods[0].Claims[1].Unmounted = true }, 0},
		"it was admitted as a second writer": {func(proxy *lease.Node, _ *View) {
			proxy.Notes = append(proxy.Notes, lease.Note{Kind: lease.NoteTwoWriters, Volume: y.Name()})
		}, 0},
	} {
		r, view := refused([]lease.Volume{x, y}, pendingOn("n1", "old", 2, "x", "y"), pendingOn("n2", "young", 1, "x", "y"))
		c.edit(&r.Nodes[0], &view)
		if cycles := cyclesOf(r, view); len(cycles) != c.cycles {
			t.Errorf("%s: got %+v", name, cycles)
		}
	}
}

func TestADebuggersWaitHoldsUpOnlyAPodThatHasYetToStart(t *testing.T) {
	x, y := named("x", heldOn("n1", manual, 5, "old")), named("y", heldOn("n2", manual, 5, "young"))
	for pending, want := range map[bool]int{true: 1, false: 0} {
		old := with(pendingOn("n1", "old", 2, "x", "y"), func(p *Pod) { p.Pending, p.Claims[1].DebugOnly = pending, true })
		r, view := refused([]lease.Volume{x, y}, old, pendingOn("n2", "young", 1, "x", "y"))
		r.Nodes[0].Notes = []lease.Note{{Kind: lease.NoteWaiting, Volume: y.Name(), Pod: old.Pod}}
		if cycles := cyclesOf(r, view); len(cycles) != want {
			t.Errorf("pending %t: got %+v", pending, cycles)
		}
	}
}

func TestOnlyTheLiveProxyOfAReinstalledNodeCounts(t *testing.T) {
	split := []lease.Volume{named("x", heldOn("n1", manual, 5, "old")), named("y", heldOn("n2", manual, 5, "young"))}
	enforcer, observer := proxyOn("n1").Journal, lease.JournalID("another")
	for name, c := range map[string]struct {
		silent lease.JournalID
		cycles int
	}{
		"the enforcer lives":        {observer, 1},
		"the observer lives":        {enforcer, 0},
		"it is not yet known which": {"", 0},
	} {
		for _, skew := range []time.Duration{-time.Hour, time.Hour} {
			r, view := refused(split, pendingOn("n1", "old", 2, "x", "y"), pendingOn("n2", "young", 1, "x", "y"))
			r.Nodes = append(r.Nodes, with(proxyOn("n1"), func(n *lease.Node) {
				n.Journal, n.Mode, n.RenewedAt = observer, lease.ModeObserve, r.Nodes[0].RenewedAt.Add(skew)
			}))
			quiet := func(n lease.Node) time.Duration {
				if n.Node == "n1" && n.Journal == c.silent {
					return time.Hour
				}
				return 0
			}
			if cycles := Cycles(r, view, quiet); len(cycles) != c.cycles {
				t.Errorf("%s, and the observer's clock is off by %v: got %+v", name, skew, cycles)
			}
		}
	}
}
