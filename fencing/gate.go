// Package fencing is the vocabulary between the proxy, which speaks gRPC, and the agent, which decides.
//
// A Gate guarantees that a fenced volume is mounted on at most one node and writable by at most one pod,
// provided that every node of its driver is wrapped and enforcing, and that whoever declares a node dead is right.
// It assumes nothing of wall clocks. Automatic failover assumes that monotonic clocks run at nearly one rate.
package fencing

import (
	"context"
	"fmt"
)

// Names that csi-fence reads from, or puts on, Kubernetes objects.
const (
	// ScopeAnnotation sets a lease.Scope, on a PVC, PV or StorageClass.
	ScopeAnnotation = "csi-fence.io/scope"
	// FailoverAnnotation sets a lease.Failover, on a PV or StorageClass.
	FailoverAnnotation = "csi-fence.io/failover"
	// WrappedLabel is on every pod that has the sidecar.
	WrappedLabel = "csi-fence.io/wrapped"
	// LostTaint keeps new pods off a node until it has unmounted the volumes that it lost.
	LostTaint = "csi-fence.io/lost"
)

// Access is how widely kubelet says that a volume may be used.
type Access int

// The kinds of access.
const (
	// SingleNode is ReadWriteOnce.
	SingleNode Access = iota
	// SingleWriter is ReadWriteOncePod, where the driver knows it.
	SingleWriter
	// MultiNode is ReadWriteMany and ReadOnlyMany.
	MultiNode
)

// Request is all that a Gate sees of a call. Secrets, mount flags and volume context are left out on purpose.
type Request struct {
	VolumeID string
	// Path is the staging path for Stage and Unstage, and the target path for Publish and Unpublish.
	Path string
	// StagingPath is set for a Publish that follows a Stage.
	StagingPath string
	ReadOnly    bool
	Access      Access
}

// Forward passes the call to the driver, unchanged, and returns the driver's error.
type Forward func(context.Context) error

// Gate decides which of kubelet's calls reach the driver. Each method forwards at most once.
// It returns the driver's error as it came, a *Refusal, or nil.
type Gate interface {
	Stage(context.Context, Request, Forward) error
	Publish(context.Context, Request, Forward) error
	Unpublish(context.Context, Request, Forward) error
	Unstage(context.Context, Request, Forward) error
	Expand(context.Context, Request, Forward) error
}

// Reason is why a call was refused.
type Reason string

// The reasons.
const (
	// Held means that another pod or node has the volume.
	Held Reason = "held"
	// SecondTarget means that a SingleWriter volume is published elsewhere on this node.
	SecondTarget Reason = "second-target"
	// Sealed means that this node stopped the volume's writers, and its mount may not be used.
	Sealed Reason = "sealed"
	// Unavailable means that the store, the policy or the journal cannot be reached for now.
	Unavailable Reason = "unavailable"
	// Damaged means that a record, a journal entry or an annotation needs repair.
	Damaged Reason = "damaged"
	// DriverLied means that the mount table contradicts the driver's OK.
	DriverLied Reason = "driver-lied"
	// Invalid means that kubelet would never send the request.
	Invalid Reason = "invalid"
)

// Refusal is a Gate's no. Its message says what, who, and what to do next.
type Refusal struct {
	Reason  Reason
	Message string
}

// Refuse returns a Refusal with a formatted message.
func Refuse(reason Reason, format string, args ...any) *Refusal {
	return &Refusal{Reason: reason, Message: fmt.Sprintf(format, args...)}
}

func (r *Refusal) Error() string { return r.Message }
