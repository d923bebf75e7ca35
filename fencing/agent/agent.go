// Package agent is the fence on one node, for one driver. It implements fencing.Gate.
//
// Every mount goes journal, store, driver; every release goes driver, journal, store.
// Losing the store stops no writer, except under a promise (see lease.Promise), and never holds up an unmount.
//
// This package decides nothing. It feeds events to two pure state machines, volume and promise, and carries out their effects.
package agent

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/netip"
	"sync"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"google.golang.org/grpc"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/kubernetes"

	"github.com/csi-fence/csi-fence/fencing/internal/cluster"
	"github.com/csi-fence/csi-fence/fencing/internal/host"
	"github.com/csi-fence/csi-fence/fencing/internal/journal"
	"github.com/csi-fence/csi-fence/fencing/internal/peer"
	"github.com/csi-fence/csi-fence/fencing/internal/promise"
	"github.com/csi-fence/csi-fence/lease"
)

const (
	storeTimeout = 5 * time.Second
	// kubeletTimeout stands in for a deadline that a call lacks.
	kubeletTimeout = 2 * time.Minute
	// requestsAtOnce is how many requests the mounts may have at the store, well inside one HTTP/2 connection.
	// Let in all at once, the mounts of a node that has just booted would time each other out.
	requestsAtOnce = 32
)

// Config is everything that an Agent needs. Only Pod, Kubernetes, Watchdog and WitnessAddress may be left out.
type Config struct {
	Node, Version string
	StateDir      string
	// Pod is the proxy's own. It tells a rollout from a shutdown, and how long the proxy has to stop.
	Pod lease.PodUID

	KubeletDir, CgroupRoot, HostProc, SealDir, Watchdog string

	Mode lease.Mode
	// Defaults is the policy of a volume with no annotations. An empty scope goes by the access mode.
	Defaults lease.Policy
	Promise  lease.Promise
	// WitnessAddress is where the driver's other proxies reach this one, over UDP. With it the node has witnesses, and is one.
	WitnessAddress netip.AddrPort

	HeartbeatInterval, ReconcileInterval time.Duration

	Store  lease.Store
	Driver *grpc.ClientConn
	// Kubernetes gives policy, names and Events. Without it every volume has the Defaults.
	Kubernetes kubernetes.Interface
	Log        *slog.Logger
	Metrics    prometheus.Registerer
}

func (c Config) validate() error {
	switch watchdog := c.Promise.WatchdogTimeout; {
	case c.Node == "" || c.StateDir == "":
		return errors.New("the node's name and the state directory are required")
	case c.HeartbeatInterval <= 0 || c.ReconcileInterval <= 0:
		return errors.New("the heartbeat and reconcile intervals must be positive")
	case watchdog < time.Second || watchdog%time.Second != 0:
		return fmt.Errorf("the watchdog timeout (%s) must be a whole number of seconds, which is all that a device takes", watchdog)
	case c.Promise.SelfFenceAfter < time.Second:
		return fmt.Errorf("self-fence-after (%s) must be at least 1s: %d heartbeats have to fit in it", c.Promise.SelfFenceAfter, promise.HeartbeatsPerPromise)
	}
	return nil
}

// Agent is the fence on one node.
type Agent struct {
	config Config
	ports
	log     *slog.Logger
	metrics *metrics
	// key is known before the first step, and before ready is closed.
	key lease.NodeKey

	// life ends with Close. It outlasts Run's context, since a promise has to be kept while it is being withdrawn.
	life    context.Context
	endLife context.CancelFunc
	// tasks are what Close waits for: the mailbox, the log and the journal's writes.
	tasks                   sync.WaitGroup
	ready, stopping, exited chan struct{}

	mailbox chan func()
	// machines is for the mailbox's goroutine alone.
	machines
	recalled recalled
	// peers is nil without a witness port.
	peers       *peer.Port
	turns       chan struct{}
	saveWaiters chan struct{}
	logs        chan *slog.Record
	warnings    sync.Map
	lastCall    atomic.Int64
}

// New locks the state directory. It needs neither the driver nor the store to be up.
func New(ctx context.Context, config Config) (*Agent, error) {
	if err := config.validate(); err != nil {
		return nil, err
	}
	state, err := journal.Open(ctx, config.StateDir, config.SealDir)
	if err != nil {
		return nil, err
	}
	machine := host.New(host.Config{
		KubeletDir: config.KubeletDir, CgroupRoot: config.CgroupRoot, Proc: config.HostProc, SealDir: config.SealDir, Watchdog: config.Watchdog,
	})
	a, err := newAgent(config, ports{
		store: config.Store, journal: state, driver: csiDriver{config.Driver}, cluster: noCluster{config.Defaults}, listen: listenUDP, wallClock: time.Now,
		machine: machine, virtual: machine.IsVirtual(),
	})
	if err != nil {
		return nil, errors.Join(err, state.Close())
	}
	if config.Kubernetes != nil {
		a.cluster = cluster.NewNode(a.life, config.Kubernetes, config.Node, config.Defaults, a.warner("cannot follow the node's pods"))
	}
	return a, nil
}

func newAgent(config Config, p ports) (a *Agent, err error) {
	a = &Agent{
		config: config, ports: p, log: config.Log, machines: newMachines(config.ReconcileInterval),
		ready: make(chan struct{}), stopping: make(chan struct{}), exited: make(chan struct{}), mailbox: make(chan func(), mailboxSize),
		turns: make(chan struct{}, requestsAtOnce), saveWaiters: make(chan struct{}, 1), logs: make(chan *slog.Record, logBacklog),
	}
	if a.key, err = a.journal.Identity(); err != nil {
		return nil, err
	}
	if a.key.Journal != "" && a.key.Node != config.Node {
		return nil, fmt.Errorf("state directory %s belongs to node %s: if this machine is a clone of that one, delete the directory", config.StateDir, a.key.Node)
	}
	if a.recalled, err = a.readJournal(); err != nil {
		return nil, err
	}
	a.life, a.endLife = context.WithCancel(context.Background())
	a.metrics = newMetrics(config.Metrics)
	a.store = timedStore{a.store, a.metrics.storeSeconds}
	a.tasks.Go(a.serveMailbox)
	a.tasks.Go(a.writeLogs)
	return a, nil
}

// Run works until ctx ends. Then it withdraws the node's promise, or else keeps it, and returns. It releases nothing.
func (a *Agent) Run(ctx context.Context) (err error) {
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	context.AfterFunc(ctx, func() { close(a.stopping) })
	if a.key.Journal == "" {
		driver, ok := a.awaitDriver(ctx)
		if !ok {
			return nil
		}
		if a.key, err = a.journal.Create(driver, a.config.Node); err != nil {
			return err
		}
	}
	a.log.Info("starting", "driver", a.key.Driver, "node", a.key.Node, "journal", a.key.Journal, "version", a.config.Version)

	var sources sync.WaitGroup
	defer sources.Wait()
	running, end := context.WithCancel(a.life)
	defer end()
	// A promise that has run out is kept first, whether or not the driver and the store are up.
	config := a.promiseConfig()
	receive := func() {}
	if a.recalled.witness != nil {
		receive = a.openWitnessPort(&config)
	}
	waitersAreNewer := a.startMachines(config)
	go receive()
	a.metrics.observe(a, a.config.Metrics)
	context.AfterFunc(ctx, func() { a.tellPromise(promise.Terminated{}) })
	if !waitersAreNewer {
		sources.Go(func() { a.keepSavingWaiters(running) })
	}
	a.scan()
	sources.Go(func() { a.keepScanning(running) })
	sources.Go(func() { a.followOwnRecords(running) })
	settingsTried := make(chan struct{})
	sources.Go(func() { a.followSettings(running, sync.OnceFunc(func() { close(settingsTried) })) })

	// Gated calls are let in once the mode is as current as the store allows, and the driver is the journal's.
	pauseUntil(ctx, 2*time.Second, settingsTried)
	if driver, ok := a.awaitDriver(ctx); ok && driver != a.key.Driver {
		err = fmt.Errorf("state directory %s belongs to driver %s, not %q: each driver needs a state directory of its own", a.config.StateDir, a.key.Driver, driver)
		stop()
	} else if ok {
		close(a.ready)
	}
	select {
	case <-a.exited:
	case <-a.life.Done():
	}
	return err
}

// Close unlocks the state directory. Call it when Run has returned and no gated call is open.
func (a *Agent) Close() error {
	a.endLife()
	a.tasks.Wait()
	return a.journal.Close()
}

// Ready reports whether gated calls are being answered. It does not depend on the store.
func (a *Agent) Ready() bool { return closed(a.ready) && !closed(a.stopping) }

func (a *Agent) awaitDriver(ctx context.Context) (name string, ok bool) {
	err := wait.PollUntilContextCancel(ctx, 100*time.Millisecond, true, func(ctx context.Context) (done bool, err error) {
		ctx, cancel := context.WithTimeout(ctx, storeTimeout)
		defer cancel()
		name, err = a.driver.Name(ctx)
		a.warn("waiting for the driver", err)
		return err == nil, nil
	})
	return name, err == nil
}

// pauseUntil is a pause that wake can cut short. It reports whether ctx is still alive.
func pauseUntil(ctx context.Context, d time.Duration, wake <-chan struct{}) bool {
	select {
	case <-ctx.Done():
	case <-time.After(d):
	case <-wake:
	}
	return ctx.Err() == nil
}

func closed(signal <-chan struct{}) bool {
	select {
	case <-signal:
		return true
	default:
		return false
	}
}
