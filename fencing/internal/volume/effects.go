package volume

import (
	"log/slog"
	"time"

	"github.com/csi-fence/csi-fence/fencing"
	"github.com/csi-fence/csi-fence/fencing/internal/cluster"
	"github.com/csi-fence/csi-fence/fencing/internal/host"
	"github.com/csi-fence/csi-fence/fencing/internal/rules"
	"github.com/csi-fence/csi-fence/lease"
)

// Effect is something for the agent to do. The effects of a step may run in any order, and take any time.
// One that names a Call of kubelet's is cut short when that call ends.
type Effect interface{ effect() }

// Effects that end in an event.
type (
	// Forward passes kubelet's call to the driver. With Reclaim there is no such call, and the agent makes its own.
	Forward struct {
		Call     CallID
		VolumeID string
		Reclaim  *rules.Mount
		// Unprotect is a device to make writable first, since it is shut down and its driver may insist.
		Unprotect *host.Volume
		// Yield marks an unstage after which kubelet will not remove the directory, so the agent does.
		Yield bool
	}
	// Inspect looks at paths on the node. It never touches the storage.
	Inspect struct{ Paths []PathQuery }
	// ListPods asks the API server for the node's pods.
	ListPods struct {
		Call    CallID
		Timeout time.Duration
	}
	// ReadPolicy reads the volume's names and policy, and with ListPods the node's pods too.
	ReadPolicy struct {
		Call             CallID
		Key              lease.VolumeKey
		PV               string
		Shared, ListPods bool
	}
	// RereadPolicy reads what the annotations give a held volume now.
	RereadPolicy struct {
		Subject lease.Subject
		Held    lease.Policy
	}
	// ReadRecord reads the volume's record.
	ReadRecord struct{ Call CallID }
	// WriteRecord is a compare-and-swap.
	WriteRecord struct {
		Call CallID
		Next lease.Volume
	}
	// WatchHolder waits until the record is no longer at Revision.
	WatchHolder struct {
		Call     CallID
		Revision lease.Revision
	}
	// WriteJournal writes the volume's file.
	WriteJournal rules.FileWrite[rules.Entry]
	// DoSealStep may hang for as long as the storage does.
	DoSealStep struct {
		Step   SealStep
		Target host.Volume
	}
	// Examine asks whether the volume could be sealed.
	Examine host.Volume
	// FindOpeners looks for the processes that keep an unmounted volume open.
	FindOpeners rules.Backing
)

// Effects that end in no event.
type (
	// Reply ends kubelet's call. With no Refusal it gets the driver's answer, or OK if the driver was not asked.
	Reply struct {
		Call    CallID
		Refusal *fencing.Refusal
		// StageFirst has the agent replay the volume's stage, and then bring this publish again.
		StageFirst bool
	}
	// SaveWaiters means that State.Waiters has changed.
	SaveWaiters struct{}
	// Announce sends a Kubernetes Event.
	Announce cluster.Event
	// Log writes a line of the log.
	Log struct {
		Level   slog.Level
		Message string
		Attrs   []slog.Attr
	}
	// Count adds to a metric. Value is for Waits alone.
	Count struct {
		Metric Metric
		Label  string
		Value  time.Duration
	}
)

// Metric is what Count counts.
type Metric int

// The metrics.
const (
	Grants Metric = iota
	Refusals
	Releases
	Seals
	Waits
)

func (Forward) effect()      {}
func (Inspect) effect()      {}
func (ListPods) effect()     {}
func (ReadPolicy) effect()   {}
func (RereadPolicy) effect() {}
func (ReadRecord) effect()   {}
func (WriteRecord) effect()  {}
func (WatchHolder) effect()  {}
func (WriteJournal) effect() {}
func (DoSealStep) effect()   {}
func (Examine) effect()      {}
func (FindOpeners) effect()  {}
func (Reply) effect()        {}
func (SaveWaiters) effect()  {}
func (Announce) effect()     {}
func (Log) effect()          {}
func (Count) effect()        {}
