package lease

import "time"

// NodeKey identifies one proxy. A machine that reuses a node's name has another journal, and so another record.
type NodeKey struct {
	Driver  string    `json:"driver"`
	Node    string    `json:"node"`
	Journal JournalID `json:"journal"`
}

// Name returns the name of the proxy's record.
func (k NodeKey) Name() Name { return hashedName(KindNode, k.Driver, k.Node, string(k.Journal)) }

// HolderKey returns the key of the proxy that holds v.
func (v Volume) HolderKey() NodeKey {
	return NodeKey{Driver: v.Driver, Node: v.Hold.Node, Journal: v.Hold.Journal}
}

// Node is the record of one proxy: its heartbeat, its promise, and what it has to report.
type Node struct {
	Revision Revision `json:"-"`
	NodeKey
	Epoch Epoch `json:"epoch"`
	// Beat grows with each heartbeat. Only the proxy changes it.
	Beat int64 `json:"beat"`
	// Interval is the longest that a healthy proxy waits between heartbeats.
	Interval  time.Duration `json:"interval"`
	RenewedAt time.Time     `json:"renewedAt"`
	Version   string        `json:"version"`
	Mode      Mode          `json:"mode"`
	// DefaultMode is the proxy's --mode, which applies while there is no override. Empty means unknown.
	DefaultMode Mode `json:"defaultMode,omitempty"`
	// Defaults are the proxy's --scope and --failover. An empty scope goes by the access mode.
	Defaults Policy `json:"defaults"`
	// Stopped marks the last heartbeat of a proxy that shut down.
	Stopped bool `json:"stopped,omitempty"`
	// Watchdog is whether the proxy was given one.
	Watchdog bool `json:"watchdog,omitempty"`
	// Virtual marks a node that says it is a virtual machine. It is for people to read.
	Virtual bool `json:"virtual,omitempty"`
	// CannotSeal marks a node that cannot freeze and kill pods. Its proxy turns down a request to seal.
	CannotSeal bool `json:"cannotSeal,omitempty"`
	// AppliesEdits marks a proxy that changes the policy of a volume while it holds it.
	AppliesEdits bool `json:"appliesEdits,omitempty"`

	// Promise never runs out if Witnessed is set: see WithWitnesses, and use Terms.
	Promise   *Promise   `json:"promise,omitempty"`
	Witnessed *Witnessed `json:"witnessed,omitempty"`
	// NoPromise is why the proxy would not promise, even for an auto volume.
	NoPromise Obstacle `json:"noPromise,omitempty"`
	// Maintenance is the ID of the open window that the proxy has seen.
	Maintenance string `json:"maintenance,omitempty"`
	// Fenced is set by the controller once the promise of Epoch has run out.
	Fenced bool `json:"fenced,omitempty"`

	// Endpoint is zero unless the proxy has a witness port.
	Endpoint Endpoint `json:"endpoint,omitzero"`
	Peers    *Peers   `json:"peers,omitempty"`
	// Consents answer the cluster's ConsentRequests: each is the heartbeat of a ward that this proxy never vouches for again.
	Consents map[Name]int64 `json:"consents,omitempty"`

	// Lost lists volumes that were taken from this proxy, or are about to be, and may still be mounted there.
	// Whoever takes one adds it first; the proxy removes it. The node is tainted while there are any.
	Lost  []Name `json:"lost,omitempty"`
	Notes []Note `json:"notes,omitempty"`
	// Stays says why volumes that should fail over are still held by this silent proxy.
	// The controller writes it, for people to read, and the next heartbeat drops it.
	Stays map[Name]Obstacle `json:"stays,omitempty"`
	// SeenSilent means that the controller has watched this heartbeat stand still for longer than SilentAfter. The next one drops it.
	SeenSilent bool `json:"seenSilent,omitempty"`
}

// Promise says: SelfFenceAfter after I sent this heartbeat, unless a later one is acknowledged, I seal my auto volumes,
// and from then on I feed the watchdog only if the seal is confirmed.
type Promise struct {
	SelfFenceAfter  time.Duration `json:"selfFenceAfter"`
	WatchdogTimeout time.Duration `json:"watchdogTimeout"`
}

// RunsOutAfter is how long a promise must stand unrenewed before its writers are certainly stopped.
// The watchdog counts twice, because a proxy that hangs and then dies feeds it once more in closing.
// The last second is for clocks that run at different rates.
func (p Promise) RunsOutAfter() time.Duration {
	return p.SelfFenceAfter + 2*p.WatchdogTimeout + time.Second
}

// SilentAfter is how long a heartbeat may stand still before the proxy counts as silent.
func (n Node) SilentAfter() time.Duration { return 3 * n.Interval }

// NoteKind is what a Note reports.
type NoteKind string

// The kinds of note.
const (
	// NoteWaiting is a pod that was refused the volume.
	NoteWaiting NoteKind = "waiting"
	// NoteReleasing is an unmount that has not finished, or whose pod still has processes.
	NoteReleasing NoteKind = "releasing"
	// NoteTwoWriters is a mount without the token, adopted or admitted in observe mode, while somebody else has it.
	NoteTwoWriters NoteKind = "two-writers"
	// NoteUnrecorded is a mount that the volume's record does not show yet, or no longer shows, as after a restore.
	NoteUnrecorded NoteKind = "unrecorded"
	// NoteSealed is a volume that the proxy keeps every pod of its node from writing.
	NoteSealed NoteKind = "sealed"
	// NoteDamaged is a volume whose journal entry or record cannot be read.
	NoteDamaged NoteKind = "damaged"
)

// Note is something that a proxy reports about one volume.
type Note struct {
	Kind   NoteKind  `json:"kind"`
	Volume Name      `json:"volume"`
	Pod    Pod       `json:"pod,omitzero"`
	Since  time.Time `json:"since"`
	Detail string    `json:"detail,omitempty"`
}

func (n Node) outline() Record {
	return Record{Name: n.Name(), Revision: n.Revision, Holder: n.Node, Fields: map[string]string{"driver": n.Driver}}
}
