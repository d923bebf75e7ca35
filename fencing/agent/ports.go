package agent

import (
	"context"
	"errors"
	"net/netip"
	"time"

	"github.com/csi-fence/csi-fence/fencing/internal/cluster"
	"github.com/csi-fence/csi-fence/fencing/internal/host"
	"github.com/csi-fence/csi-fence/fencing/internal/peer"
	"github.com/csi-fence/csi-fence/fencing/internal/promise"
	"github.com/csi-fence/csi-fence/fencing/internal/rules"
	"github.com/csi-fence/csi-fence/fencing/internal/volume"
	"github.com/csi-fence/csi-fence/lease"
)

// ports are all of the agent's I/O. The simulation supplies its own.
type ports struct {
	virtual   bool
	store     lease.Store
	journal   journalPort
	machine   machinePort
	driver    driverPort
	cluster   clusterPort
	listen    func(netip.AddrPort) (peer.Socket, error)
	wallClock func() time.Time
	// volumeStepped and promiseStepped let the simulation check the invariants after every step. They may be nil.
	volumeStepped  func(lease.Name, volume.Event, volume.Node, []volume.Effect, rules.VolumeStatus)
	promiseStepped func(promise.Event, promise.Node, []promise.Effect, rules.Self)
}

// journalPort is a *journal.Journal.
type journalPort interface {
	Identity() (lease.NodeKey, error)
	Create(driver, node string) (lease.NodeKey, error)
	Promise() (promise rules.PromiseState, spilled bool, err error)
	WritePromise(rules.FileOp, rules.PromiseState) error
	Witness() (witness rules.WitnessState, spilled bool, err error)
	WriteWitness(rules.FileOp, rules.WitnessState) error
	Waiters() ([]rules.Waiter, error)
	SaveWaiters([]rules.Waiter) error
	Volumes() ([]lease.Name, error)
	Load(lease.Name) (entry rules.Entry, spilled bool, err error)
	WriteEntry(rules.FileOp, rules.Entry) error
	Close() error
}

// machinePort is a *host.Machine. Only Quiesce, ShutDown and Unseal touch the storage, and can hang with it.
type machinePort interface {
	Now() rules.Instant
	Boot() (string, error)

	Mounted(path string) (bool, error)
	Pinned(target string) (bool, error)
	Inline(target string) bool
	Forgotten(path string) bool
	Scan(driver string, known func(path string) bool) ([]host.Found, error)
	Pod(lease.PodUID) (rules.PodState, error)
	KubeletStopped() bool
	RemoveStaging(path string) error
	MakeStaging(path string) error

	Backing(path string) (rules.Backing, error)
	Open(rules.Backing) (bool, error)
	Openers(rules.Backing) []rules.Opener

	CanSeal() bool
	WhyUnsealable(host.Volume) error
	KillPods(host.Volume) error
	Quiesce(host.Volume) error
	Unsealed(host.Volume) bool
	ShutDown(host.Volume) error
	Unprotect(host.Volume) error
	Unseal(host.Volume) error

	HasWatchdog() bool
	WatchdogArmedBy(lease.JournalID) bool
	OpenWatchdog(owner lease.JournalID, timeout time.Duration) (host.Watchdog, error)
}

// driverPort is for the calls that the agent makes by itself.
type driverPort interface {
	Name(context.Context) (string, error)
	// Undo unstages or unpublishes.
	Undo(ctx context.Context, volumeID string, m rules.Mount) error
}

// clusterPort is a *cluster.Node.
type clusterPort interface {
	Describe(ctx context.Context, key lease.VolumeKey, pv string, shared bool) (lease.Subject, lease.Policy, error)
	Reread(ctx context.Context, subject lease.Subject, held lease.Policy) (lease.Policy, error)
	EarlierClaims(context.Context, lease.Subject) []lease.Ref
	Pods() (pods []rules.Pod, known bool)
	CurrentPods(context.Context) ([]rules.Pod, error)
	ShuttingDown(context.Context) (bool, error)
	Announce(cluster.Event)
}

// noCluster stands in where there is no Kubernetes to ask.
type noCluster struct{ defaults lease.Policy }

func (c noCluster) Describe(_ context.Context, key lease.VolumeKey, pv string, shared bool) (lease.Subject, lease.Policy, error) {
	return lease.Subject{VolumeKey: key, PV: pv}, cluster.DefaultPolicy(c.defaults, shared), nil
}

func (c noCluster) Reread(_ context.Context, _ lease.Subject, held lease.Policy) (lease.Policy, error) {
	return cluster.DefaultPolicy(c.defaults, held.Shared), nil
}

func (noCluster) EarlierClaims(context.Context, lease.Subject) []lease.Ref { return nil }
func (noCluster) Pods() ([]rules.Pod, bool)                                { return nil, false }
func (noCluster) CurrentPods(context.Context) ([]rules.Pod, error)         { return nil, errors.ErrUnsupported }
func (noCluster) ShuttingDown(context.Context) (bool, error)               { return false, nil }
func (noCluster) Announce(cluster.Event)                                   {}
