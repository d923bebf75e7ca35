package verdict

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	storagev1 "k8s.io/api/storage/v1"

	"github.com/csi-fence/csi-fence/lease"
)

// ProxyState is what a proxy's record says of it.
type ProxyState string

// The states of a proxy.
const (
	Live    ProxyState = "live"
	Silent  ProxyState = "silent"
	Stopped ProxyState = "stopped"
	// Absent is a proxy with no record.
	Absent ProxyState = "absent"
)

// Proxy is one driver on one node, wrapped or not.
type Proxy struct {
	Node    string     `json:"node"`
	Driver  string     `json:"driver"`
	Wrapped bool       `json:"wrapped"`
	State   ProxyState `json:"state"`
	Version string     `json:"version,omitempty"`
	Mode    lease.Mode `json:"mode,omitempty"`
	// ModeOverridden means that csi-fence mode has set the mode, and not the proxy's own --mode.
	ModeOverridden bool `json:"modeOverridden,omitempty"`
	// Heartbeat is by the node's own clock.
	Heartbeat time.Time      `json:"heartbeat,omitzero"`
	Watchdog  bool           `json:"watchdog"`
	Promising bool           `json:"promising"`
	NoPromise lease.Obstacle `json:"noPromise,omitempty"`
	Fenced    bool           `json:"fenced,omitempty"`
	// Witnesses has the nodes that its promise names, with commas between them. Unwitnessed marks a promise with none, where other proxies have a port.
	Witnesses   string `json:"witnesses,omitempty"`
	Unwitnessed bool   `json:"unwitnessed,omitempty"`
	// Held counts the node's volumes of this driver, under any journal.
	Held int `json:"held"`
	// Lost counts volumes that were taken from the node and may still be mounted there.
	Lost int `json:"lost,omitempty"`
	// Releasing is what the proxy says of the release that has taken it longest, if any is slow.
	Releasing string `json:"releasing,omitempty"`
	// Windows marks a node that cannot be wrapped.
	Windows bool `json:"windows,omitempty"`
}

type place struct{ node, driver string }

// coverage is how far one driver is wrapped.
type coverage struct {
	wrapped                       []lease.Node
	unwrapped, observing, windows []string
}

// latestProxies picks the record that speaks for each node and driver.
func latestProxies(records []lease.Node, silent func(lease.Node) bool) map[place]lease.Node {
	places := map[place]lease.Node{}
	for _, n := range records {
		at := place{n.Node, n.Driver}
		rival, taken := places[at]
		beats, rivalBeats := !n.Stopped && !silent(n), taken && !rival.Stopped && !silent(rival)
		if !taken || beats && !rivalBeats || beats == rivalBeats && n.RenewedAt.After(rival.RenewedAt) {
			places[at] = n
		}
	}
	return places
}

// placeProxies has a record for each node that runs a driver. Where there is none, it is the zero value.
func placeProxies(records []lease.Node, csiNodes []*storagev1.CSINode, silent func(lease.Node) bool) map[place]lease.Node {
	places, runs := latestProxies(records, silent), map[place]bool{}
	for _, csiNode := range csiNodes {
		for _, driver := range csiNode.Spec.Drivers {
			at := place{csiNode.Name, driver.Name}
			runs[at] = true
			if _, taken := places[at]; !taken {
				places[at] = lease.Node{}
			}
		}
	}
	// A node that no longer runs the driver mounts nothing of it.
	maps.DeleteFunc(places, func(at place, n lease.Node) bool { return n.Stopped && !runs[at] })
	return places
}

// ProxyRecord returns the record that speaks for a node and driver, or one with only the driver if there is none.
func (j *Judge) ProxyRecord(node, driver string) lease.Node {
	n := j.places[place{node, driver}]
	n.Driver = driver
	return n
}

// Latest is Running with the proxies that have stopped, since they may start again.
func Latest(records []lease.Node, silent func(lease.Node) bool) []lease.Node {
	places := latestProxies(records, silent)
	latest := make([]lease.Node, 0, len(places))
	for _, at := range sortedPlaces(places) {
		latest = append(latest, places[at])
	}
	return latest
}

// Running returns the record that speaks for each node and driver, unless that proxy has stopped.
// It leaves out what an earlier journal of the node left behind.
func Running(records []lease.Node, silent func(lease.Node) bool) []lease.Node {
	return slices.DeleteFunc(Latest(records, silent), func(n lease.Node) bool { return n.Stopped })
}

func sortedPlaces(places map[place]lease.Node) []place {
	return slices.SortedFunc(maps.Keys(places), func(a, b place) int {
		return cmp.Or(cmp.Compare(a.node, b.node), cmp.Compare(a.driver, b.driver))
	})
}

func (j *Judge) coverDrivers() map[string]coverage {
	drivers := map[string]coverage{}
	for _, at := range sortedPlaces(j.places) {
		c, n := drivers[at.driver], j.places[at]
		switch {
		case j.windows[at.node] != nil:
			c.windows = append(c.windows, at.node)
		case n.Node == "" || n.Stopped:
			c.unwrapped = append(c.unwrapped, at.node)
		default:
			c.wrapped = append(c.wrapped, n)
			if n.Mode != lease.ModeEnforce {
				c.observing = append(c.observing, at.node)
			}
		}
		drivers[at.driver] = c
	}
	return drivers
}

// Proxies returns each driver of each node, sorted by node.
func (j *Judge) Proxies() []Proxy {
	held := map[place]int{}
	for _, v := range j.volumes {
		if v.Hold != nil {
			held[place{v.Hold.Node, v.Driver}]++
		}
	}
	withPorts := map[string]bool{}
	for at, n := range j.places {
		withPorts[at.driver] = withPorts[at.driver] || n.Endpoint.Key != ""
	}
	proxies := make([]Proxy, 0, len(j.places))
	for _, at := range sortedPlaces(j.places) {
		n := j.places[at]
		state := j.stateOf(n)
		proxies = append(proxies, Proxy{
			Node: at.node, Driver: at.driver, Wrapped: state == Live || state == Silent, State: state,
			Version: n.Version, Mode: n.Mode, Heartbeat: n.RenewedAt,
			ModeOverridden: n.Mode != "" && j.facts.Records.Cluster.ModeFor(at.driver) == n.Mode,
			Watchdog:       n.Watchdog, Promising: n.Promise != nil, NoPromise: n.NoPromise, Fenced: n.Fenced,
			Witnesses: witnessesOf(n), Unwitnessed: n.Promise != nil && n.Witnessed == nil && withPorts[at.driver],
			Held: held[at], Lost: len(n.Lost), Releasing: slowestRelease(n), Windows: j.windows[at.node] != nil,
		})
	}
	return proxies
}

func witnessesOf(n lease.Node) string {
	if n.Witnessed == nil {
		return ""
	}
	var names []string
	for _, w := range n.Witnessed.Witnesses {
		names = append(names, w.Node)
	}
	slices.Sort(names)
	return strings.Join(names, ",")
}

func slowestRelease(n lease.Node) string {
	notes := slices.DeleteFunc(slices.Clone(n.Notes), func(note lease.Note) bool { return note.Kind != lease.NoteReleasing })
	if len(notes) == 0 || n.Stopped {
		return ""
	}
	return slices.MinFunc(notes, func(a, b lease.Note) int { return a.Since.Compare(b.Since) }).Detail
}

func (j *Judge) stateOf(n lease.Node) ProxyState {
	switch {
	case n.Node == "":
		return Absent
	case n.Stopped:
		return Stopped
	case j.facts.Silent(n):
		return Silent
	default:
		return Live
	}
}

// Some names the first few things of one kind, by name, and counts the rest: "nodes a, b, c and 4 more".
func Some(noun string, names []string) string {
	const most = 3
	names = slices.Sorted(slices.Values(names))
	switch {
	case len(names) == 1:
		return noun + " " + names[0]
	case len(names) <= most:
		return noun + "s " + strings.Join(names, ", ")
	default:
		return fmt.Sprintf("%ss %s and %d more", noun, strings.Join(names[:most], ", "), len(names)-most)
	}
}
