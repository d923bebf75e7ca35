package rules

import (
	"slices"

	"github.com/csi-fence/csi-fence/lease"
)

// View is what the API server says of the cluster.
type View struct {
	Nodes map[string]Node
	// Pods are those that have a claim.
	Pods []Pod
	// PVs maps each PV's name to its volume's record. Claims does so for each bound claim.
	PVs         map[string]lease.Name
	Claims      map[lease.Ref]lease.Name
	Attachments []Attachment
	// Policy returns what the annotations give a held volume now, with its holder's defaults. It is nil until they have been read.
	Policy func(v lease.Volume, defaults lease.Policy) lease.Policy
}

// Claims has the bound claims of each volume. Several PVs can have one handle, and so be one volume.
type Claims map[lease.Name][]lease.Ref

// ClaimsByVolume indexes the view's claims.
func (view View) ClaimsByVolume() Claims {
	claims := make(Claims, len(view.Claims))
	for claim, name := range view.Claims {
		claims[name] = append(claims[name], claim)
	}
	return claims
}

// Of returns every claim that leads to a volume. The record's own is among them even once its PV is gone.
func (c Claims) Of(v lease.Volume) []lease.Ref {
	claims := c[v.Name()]
	if slices.Contains(claims, v.Claim) {
		return claims
	}
	return append(slices.Clip(claims), v.Claim)
}

// Down returns the nodes on which no pod could start.
func (view View) Down() map[string]bool {
	down := map[string]bool{}
	for name, node := range view.Nodes {
		if node.KubeletSilent || node.NotReady || node.OutOfService {
			down[name] = true
		}
	}
	return down
}

// Node is what the API server says of a node.
type Node struct {
	// KubeletSilent is the node controller's finding that kubelet's heartbeats have stopped.
	KubeletSilent bool
	// NotReady is kubelet's own word, as when it shuts the node down.
	NotReady     bool
	OutOfService bool
	Tainted      bool
	Zone         string
	// Drivers are registered with its kubelet, and InUse is what that kubelet last said it had mounted.
	Drivers []string
	InUse   []lease.VolumeKey
	Bars    []Bar
}

// Records is the store's content, indexed.
type Records struct {
	Volumes []lease.Volume
	Nodes   []lease.Node
	Cluster lease.Cluster

	volumes map[lease.Name]int
	nodes   map[lease.NodeKey]int
	held    map[lease.NodeKey][]lease.Volume
}

// NewRecords indexes records. A proxy that holds a volume and has no record gets a blank one, which counts as silent
// like any other, unless its own is among the damaged.
func NewRecords(volumes []lease.Volume, nodes []lease.Node, cluster lease.Cluster, damaged []*lease.DamagedError) Records {
	r := Records{
		Volumes: volumes, Nodes: slices.Clip(nodes), Cluster: cluster,
		volumes: make(map[lease.Name]int, len(volumes)), nodes: make(map[lease.NodeKey]int, len(nodes)), held: map[lease.NodeKey][]lease.Volume{},
	}
	for i, n := range nodes {
		r.nodes[n.NodeKey] = i
	}
	for i, v := range volumes {
		r.volumes[v.Name()] = i
		if v.Hold == nil {
			continue
		}
		key := v.HolderKey()
		r.held[key] = append(r.held[key], v)
		if _, known := r.nodes[key]; !known && !slices.ContainsFunc(damaged, func(d *lease.DamagedError) bool { return d.Name == key.Name() }) {
			r.nodes[key] = len(r.Nodes)
			r.Nodes = append(r.Nodes, lease.Node{NodeKey: key, Stopped: true, Interval: assumedInterval})
		}
	}
	return r
}

// Volume returns the record so named.
func (r Records) Volume(name lease.Name) (lease.Volume, bool) {
	if i, ok := r.volumes[name]; ok {
		return r.Volumes[i], true
	}
	return lease.Volume{}, false
}

// Proxy returns a proxy's record, or a blank one.
func (r Records) Proxy(key lease.NodeKey) lease.Node {
	if i, ok := r.nodes[key]; ok {
		return r.Nodes[i]
	}
	return lease.Node{}
}

// HeldBy returns the volumes that a proxy holds.
func (r Records) HeldBy(key lease.NodeKey) []lease.Volume { return r.held[key] }

func hasNote(n lease.Node, kind lease.NoteKind, volume lease.Name) bool {
	return slices.ContainsFunc(n.Notes, func(note lease.Note) bool { return note.Kind == kind && note.Volume == volume })
}
