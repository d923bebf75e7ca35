package volume

import (
	"time"

	"github.com/csi-fence/csi-fence/fencing/internal/rules"
	"github.com/csi-fence/csi-fence/lease"
)

// Event is something that has happened. Each one's apply is beside the code that waits for it.
type Event interface{ apply(*step) }

// What kubelet, the store, the node and time bring.
type (
	// CallArrived is one of kubelet's calls. PV is empty where its path does not tell.
	CallArrived struct {
		Call    CallID
		Op      Op
		Key     lease.VolumeKey
		PV      string
		Want    rules.Want
		Timeout time.Duration
		// Replayable marks a stage that the agent could repeat.
		Replayable bool
	}
	// CallCancelled means that kubelet no longer waits. The call still gets its Reply.
	CallCancelled struct{ Call CallID }
	// Loaded is the volume's file in the journal, read at the start and again while it is damaged.
	Loaded struct {
		Entry   rules.Entry
		Spilled bool
		Err     error
	}
	// WaiterLoaded is a path that an earlier run of the proxy had refused.
	WaiterLoaded rules.Waiter
	// Scanned comes every reconcile interval, with the mounts in kubelet's directory that the entry lacks.
	Scanned struct {
		Key   lease.VolumeKey
		Found []Found
		// Loaded is set if the entry was damaged. One that was moved away is thus never seen without its mounts.
		Loaded *Loaded
	}
	// RecordChanged is from the watch on this node's records. Revision is empty for a record that is not this node's.
	RecordChanged struct {
		Revision lease.Revision
		Snapshot bool
	}
	// RecordDoubted has the record read again: the store was restored, or the node's record lists the volume as Lost.
	RecordDoubted struct{ Lost bool }
	// NodeChanged is a change of the node's mode, epoch or promise, or of the controller's hints.
	NodeChanged struct{}
	// Tick comes at State.WakeAt.
	Tick struct{}
)

// The outcomes of effects.
type (
	// DriverAnswered follows Forward. Failure is the gRPC code of an error: the driver's text can quote secrets.
	DriverAnswered struct {
		Call    CallID
		Failure string
	}
	// Inspected follows Inspect.
	Inspected struct{ Paths []PathStatus }
	// PodsListed follows ListPods.
	PodsListed struct {
		Call CallID
		Pods []rules.Pod
		Err  error
	}
	// PolicyRead follows ReadPolicy.
	PolicyRead struct {
		Subject lease.Subject
		Policy  lease.Policy
		Pods    []rules.Pod
		// Earlier are the claims of the same driver that waiting pods use with this one, and that are taken before it.
		Earlier []lease.Ref
		Err     error
	}
	// PolicyReread follows RereadPolicy.
	PolicyReread struct {
		Held, Wanted lease.Policy
		Err          error
	}
	// StoreAnswered follows ReadRecord and WriteRecord.
	StoreAnswered struct {
		Record lease.Volume
		Err    error
	}
	// HolderChanged follows WatchHolder.
	HolderChanged struct{ Call CallID }
	// JournalWritten follows WriteJournal.
	JournalWritten struct {
		Write WriteJournal
		Err   error
	}
	// SealStepDone follows DoSealStep. Writable is what CheckReadOnly has found.
	SealStepDone struct {
		Writable bool
		Err      error
	}
	// Examined follows Examine, and says why the volume could not be sealed.
	Examined struct{ Why error }
	// OpenersFound follows FindOpeners. Err is why it is unknown whether the volume is open.
	OpenersFound struct {
		Openers []rules.Opener
		Err     error
	}
)

func (Tick) apply(*step) {}
