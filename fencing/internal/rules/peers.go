package rules

import (
	"cmp"
	"maps"
	"slices"
	"time"

	"github.com/csi-fence/csi-fence/lease"
)

// The controller chooses each node's witnesses. Safety does not rest on the choice: only what a node has named in its own heartbeat counts.

const (
	mostWitnesses = 4
	// mostWards keeps the few nodes of a small zone from being everybody's witnesses.
	mostWards = 16
	// mostChoices spreads the first choice in a large cluster over many rounds.
	mostChoices = 50
	// mostConsentRequests keeps the cluster's record small, since every proxy watches it.
	mostConsentRequests = 200
)

func peerOf(n lease.Node) lease.Peer { return lease.Peer{NodeKey: n.NodeKey, Endpoint: n.Endpoint} }

// ChoosePeers returns the records that should have other Peers, with those. A witness stays for as long as it is there.
// It leaves out a node that is not heard from, which would not learn of the change.
func ChoosePeers(r Records, view View, quiet func(lease.Node) time.Duration) (changed []lease.Node) {
	c := choice{view: view, able: map[lease.NodeKey]lease.Node{}, witnesses: map[lease.NodeKey][]lease.Peer{}, load: map[lease.NodeKey]int{}}
	var heard []lease.Node
	for _, n := range r.Nodes {
		if n.Endpoint.Key == "" {
			continue
		}
		if !Silent(n, quiet(n)) {
			c.able[n.NodeKey] = n
		}
		if Heard(n, quiet(n)) {
			heard = append(heard, n)
		}
		if n.Peers != nil {
			c.set(n, n.Peers.Witnesses)
		}
	}
	c.byDriver = map[string][]lease.Node{}
	for _, n := range c.able {
		c.byDriver[n.Driver] = append(c.byDriver[n.Driver], n)
	}
	for _, n := range heard {
		c.update(n)
	}
	wards := c.wards(r)
	for _, n := range heard {
		next := lease.Peers{Witnesses: c.witnesses[n.NodeKey], Wards: wards[n.NodeKey]}
		if n.Peers == nil || !slices.Equal(n.Peers.Witnesses, next.Witnesses) || !slices.Equal(n.Peers.Wards, next.Wards) {
			n.Peers = &next
			changed = append(changed, n)
		}
	}
	return changed
}

type choice struct {
	view View
	// able are the proxies that can be witnesses.
	able      map[lease.NodeKey]lease.Node
	byDriver  map[string][]lease.Node
	witnesses map[lease.NodeKey][]lease.Peer
	load      map[lease.NodeKey]int
	made      int
}

func (c *choice) set(n lease.Node, witnesses []lease.Peer) {
	for _, w := range c.witnesses[n.NodeKey] {
		c.load[w.NodeKey]--
	}
	for _, w := range witnesses {
		c.load[w.NodeKey]++
	}
	c.witnesses[n.NodeKey] = witnesses
}

func (c *choice) update(n lease.Node) {
	var next []lease.Peer
	for _, w := range c.witnesses[n.NodeKey] {
		if current, able := c.able[w.NodeKey]; able {
			next = append(next, peerOf(current))
		}
	}
	for len(next) < min(mostWitnesses, len(c.byDriver[n.Driver])-1) && c.made < mostChoices*mostWitnesses {
		best, found := c.best(n, next)
		if !found {
			break
		}
		next, c.made = append(next, peerOf(best)), c.made+1
	}
	// With no other node left, a promise without witnesses would gain nothing.
	if len(next) > 0 {
		c.set(n, next)
	}
}

// best spreads the witnesses over the zones. It takes one at most from the node's own if it can, so that the loss of that zone leaves enough to consent.
func (c *choice) best(n lease.Node, chosen []lease.Peer) (lease.Node, bool) {
	zoneOf := func(node string) string { return c.view.Nodes[node].Zone }
	crowding := map[string]int{zoneOf(n.Node): 3}
	for _, w := range chosen {
		if crowding[zoneOf(w.Node)] += 2; zoneOf(w.Node) == zoneOf(n.Node) {
			crowding[zoneOf(w.Node)] += 2 * mostWitnesses
		}
	}
	candidates := slices.DeleteFunc(slices.Clone(c.byDriver[n.Driver]), func(other lease.Node) bool {
		return other.Node == n.Node || c.load[other.NodeKey] >= mostWards || slices.ContainsFunc(chosen, func(w lease.Peer) bool { return w.Node == other.Node })
	})
	if len(candidates) == 0 {
		return lease.Node{}, false
	}
	return slices.MinFunc(candidates, func(a, b lease.Node) int {
		return cmp.Or(cmp.Compare(crowding[zoneOf(a.Node)], crowding[zoneOf(b.Node)]), cmp.Compare(c.load[a.NodeKey], c.load[b.NodeKey]), compareKeys(a.NodeKey, b.NodeKey))
	}), true
}

// wards returns, for each proxy, those that should name it and those that still do.
func (c *choice) wards(r Records) map[lease.NodeKey][]lease.Peer {
	wards := map[lease.NodeKey][]lease.Peer{}
	for _, n := range r.Nodes {
		witnesses := c.witnesses[n.NodeKey]
		if n.Witnessed != nil {
			witnesses = slices.Concat(witnesses, n.Witnessed.Witnesses)
		}
		// A witness answers to where a request came from, so a ward's new address changes nothing for it.
		ward := lease.Peer{NodeKey: n.NodeKey, Endpoint: lease.Endpoint{Key: n.Endpoint.Key}}
		for _, w := range witnesses {
			if !slices.Contains(wards[w.NodeKey], ward) {
				wards[w.NodeKey] = append(wards[w.NodeKey], ward)
			}
		}
	}
	for list := range maps.Values(wards) {
		slices.SortFunc(list, func(a, b lease.Peer) int { return compareKeys(a.NodeKey, b.NodeKey) })
	}
	return wards
}

func compareKeys(a, b lease.NodeKey) int {
	return cmp.Or(cmp.Compare(a.Node, b.Node), cmp.Compare(a.Journal, b.Journal))
}

// ConsentRequests asks for consent as soon as a node is late, so that it adds no time to a failover.
// The nodes that were heard last go first: those that have long had no consent may never get it.
func ConsentRequests(r Records, quiet func(lease.Node) time.Duration) (requests []lease.ConsentRequest) {
	late := slices.DeleteFunc(slices.Clone(r.Nodes), func(n lease.Node) bool { return n.Witnessed == nil || !Late(n, quiet(n)) })
	slices.SortStableFunc(late, func(a, b lease.Node) int { return cmp.Compare(quiet(a), quiet(b)) })
	for _, n := range late[:min(len(late), mostConsentRequests)] {
		requests = append(requests, lease.ConsentRequest{Ward: n.Name(), Beat: n.Beat, After: n.Witnessed.RunsOutAfter()})
	}
	slices.SortFunc(requests, func(a, b lease.ConsentRequest) int { return cmp.Compare(a.Ward, b.Ward) })
	return requests
}
