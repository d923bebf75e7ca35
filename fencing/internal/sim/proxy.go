package sim

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/netip"
	"slices"
	"strings"
	"time"

	"github.com/csi-fence/csi-fence/fencing"
	"github.com/csi-fence/csi-fence/fencing/internal/cluster"
	"github.com/csi-fence/csi-fence/fencing/internal/peer"
	"github.com/csi-fence/csi-fence/fencing/internal/rules"
	"github.com/csi-fence/csi-fence/lease"
)

// Agent is the code under test.
type Agent interface {
	fencing.Gate
	Run(context.Context) error
	Close() error
}

// NewAgent builds an agent that does all its I/O through ports.
type NewAgent func(Ports) (Agent, error)

// Ports are one run of one node's proxy.
type Ports struct {
	Node    string
	Pod     lease.PodUID
	Promise lease.Promise
	Store   lease.Store
	Journal journal
	Machine machine
	Driver  driver
	Cluster apiServer
	// WitnessAddress is zero in a cluster with no witnesses.
	WitnessAddress netip.AddrPort
	Listen         func(netip.AddrPort) (peer.Socket, error)
	WallClock      func() time.Time
	Log            *slog.Logger
	// Violate fails the schedule.
	Violate func(error)
}

var errDead = errors.New("the process is dead")

// process is one run of a proxy. Its goroutines cannot be killed, so once its life ends, nothing that they do has any effect.
type process struct {
	node      *node
	life      context.Context
	kill      context.CancelFunc
	terminate context.CancelFunc
	// told is whether it has got SIGTERM.
	told  bool
	clock clock
	boot  int
	// agent is nil until the process listens.
	agent    Agent
	seenPods []rules.Pod
	store    *client
	socket   *socket
	// pod is the proxy's own.
	pod pod
}

// act changes the model, if the process is still alive.
func (p *process) act(change func() error) error {
	p.node.w.Lock()
	defer p.node.w.Unlock()
	if p.life.Err() != nil {
		return errDead
	}
	return change()
}

func (n *node) startProxy() {
	w := n.w
	if n.shuttingDown {
		return
	}
	uid, address := lease.PodUID(fmt.Sprint("proxy-", n.proxyPods)), n.witnessAddress()
	p := &process{node: n, clock: n.clock, boot: n.boots, pod: pod{Pod: rules.Pod{Pod: lease.Pod{UID: uid}, Grace: proxyGrace}}}
	p.life, p.kill = context.WithCancel(w.ctx)
	ctx, terminate := context.WithCancel(p.life)
	p.terminate, p.store, n.proxy = terminate, &client{link: &n.link, node: n, life: p.life}, p
	w.tracef("the proxy of %s starts", n.name)
	go func() {
		agent, err := w.newAgent(Ports{
			Node: n.name, Promise: w.terms, Pod: p.pod.UID, Store: p.store, WitnessAddress: address, Listen: p.listen,
			Journal: journal{p}, Machine: machine{p}, Driver: driver{p}, Cluster: apiServer{p},
			WallClock: func() time.Time { return time.Now().Add(time.Duration(n.wallStep.Load())) }, Log: p.logger(),
			Violate: func(err error) {
				_ = p.act(func() error { w.violate("an invariant is broken on %s: %v", n.name, err); return nil })
			},
		})
		if err == nil {
			w.do(func() { p.agent = agent })
			context.AfterFunc(p.life, func() { _ = agent.Close() })
			err = agent.Run(ctx)
		}
		_ = p.act(func() error {
			if err != nil && !n.journal.full.on() {
				w.violate("the proxy of %s gave up: %v", n.name, err)
			}
			w.tracef("the proxy of %s exits", n.name)
			p.exit()
			return nil
		})
	}()
}

// die closes the process's files, and has another started.
func (p *process) die(downtime time.Duration) {
	n := p.node
	if p.kill(); p.pod.Deleted || p.pod.gone {
		n.proxyPods++
	}
	if n.proxy = nil; n.watchdog.holder == p {
		n.watchdog.holder = nil
		n.feed()
	}
	n.w.lasting(downtime, n.thisBoot(n.startProxy))
}

// callProxy is one of kubelet's calls.
func (n *node) callProxy(ctx context.Context, request fencing.Request, a *attachment, m mount, undo bool, answered func(error)) {
	w, p := n.w, n.proxy
	if p == nil || p.agent == nil || p.life.Err() != nil {
		n.later(quick, func() { answered(errNoProxy) })
		return
	}
	handle := p.agent.Publish
	switch {
	case undo && m.pod == "":
		handle = p.agent.Unstage
	case undo:
		handle = p.agent.Unpublish
	case m.pod == "":
		if handle = p.agent.Stage; w.takesTurns {
			ctx = fencing.WithReplay(ctx, func(ctx context.Context) error {
				w.do(func() { w.reach(Restaged) })
				return p.drive(ctx, a, m, false)
			})
		}
	}
	go func() {
		ctx, cancel := context.WithTimeout(ctx, callDeadline)
		defer cancel()
		defer context.AfterFunc(p.life, cancel)()
		var err error
		defer w.do(func() {
			if p.life.Err() != nil {
				err = errReset
			}
			answered(err)
		})
		err = handle(ctx, request, func(ctx context.Context) error { return p.drive(ctx, a, m, undo) })
	}()
}

// await is the world's, for something that a dead process cannot start.
func (p *process) await(ctx context.Context, start func(reply func(error))) error {
	return p.node.w.await(ctx, func(reply func(error)) {
		if p.life.Err() != nil {
			reply(errDead)
			return
		}
		start(reply)
	})
}

func (p *process) drive(ctx context.Context, a *attachment, m mount, undo bool) error {
	return p.await(ctx, func(reply func(error)) { a.drive(m, undo, reply) })
}

type driver struct{ *process }

func (driver) Name(context.Context) (string, error) { return driverName, nil }

func (d driver) Undo(ctx context.Context, volumeID string, m rules.Mount) error {
	w := d.node.w
	if err := d.act(func() error {
		w.tracef("the proxy of %s reclaims %s for %s", d.node.name, volumeID, mount{pod: m.Pod.UID})
		w.reach(MountReclaimed)
		if m.IsStaging() {
			d.node.attachment(w.volume(volumeID)).unstages++
		}
		return nil
	}); err != nil {
		return err
	}
	return d.drive(ctx, d.node.attachment(w.volume(volumeID)), mount{path: m.Path, pod: m.Pod.UID}, true)
}

func (w *world) volume(id string) *volume {
	return w.volumes[slices.IndexFunc(w.volumes, func(v *volume) bool { return v.ID == id })]
}

type apiServer struct{ *process }

func (s apiServer) Describe(ctx context.Context, key lease.VolumeKey, _ string, _ bool) (lease.Subject, lease.Policy, error) {
	v := s.node.w.volume(key.ID)
	policy, err := read(ctx, &s.node.link, key.ID, func() lease.Policy { return v.policy })
	return v.Subject, policy, err
}

func (s apiServer) Reread(ctx context.Context, subject lease.Subject, _ lease.Policy) (lease.Policy, error) {
	return read(ctx, &s.node.link, "policy of "+subject.ID, func() lease.Policy { return s.node.w.volume(subject.ID).policy })
}

func (s apiServer) EarlierClaims(_ context.Context, subject lease.Subject) (earlier []lease.Ref) {
	for _, v := range s.node.w.volumes {
		if s.node.w.takesTurns && v.Claim.Name < subject.Claim.Name {
			earlier = append(earlier, v.Claim)
		}
	}
	return earlier
}

func (s apiServer) Pods() (pods []rules.Pod, known bool) {
	s.node.w.do(func() { pods = s.pods() })
	return pods, pods != nil
}

func (s apiServer) CurrentPods(ctx context.Context) ([]rules.Pod, error) {
	return read(ctx, &s.node.link, "pods", func() []rules.Pod { return objectsOf(s.node.w.podsOn(s.node)) })
}

func (s apiServer) ShuttingDown(ctx context.Context) (bool, error) {
	return read(ctx, &s.node.link, "node", func() bool { return s.node.announced })
}

func (apiServer) Announce(cluster.Event) {}

func (p *process) logger() *slog.Logger {
	return p.node.w.logger(p.life, p.node.name)
}

// logger puts a process's log into a verbose trace.
func (w *world) logger(life context.Context, name string) *slog.Logger {
	if !w.verbose {
		return slog.New(slog.DiscardHandler)
	}
	return slog.New(slog.NewTextHandler(logWriter{w, life, name}, nil))
}

type logWriter struct {
	w    *world
	life context.Context
	name string
}

func (l logWriter) Write(line []byte) (int, error) {
	if _, message, _ := strings.Cut(strings.TrimSpace(string(line)), "msg="); l.life.Err() == nil {
		l.w.do(func() { l.w.tracef("    %s logs %.240s", l.name, message) })
	}
	return len(line), nil
}
