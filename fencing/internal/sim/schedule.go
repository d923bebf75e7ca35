package sim

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/csi-fence/csi-fence/fencing/internal/rules"
	"github.com/csi-fence/csi-fence/lease"
)

const (
	// recoveryLimit is how long the cluster has, once faults end, to serve every pod and clean up.
	recoveryLimit = 3 * time.Minute
	lookEvery     = 500 * time.Millisecond
)

// Script lays out a cluster and has things go wrong in it. It runs with the lock held, except while it sleeps.
type Script func(w *world, d *dice)

// Run plays a script, lets the cluster recover, and judges it throughout. Call it inside a synctest bubble.
// A verbose trace also has the logs and the journals. A violation that does not start with only is passed over.
func Run(script Script, seed uint64, newAgent NewAgent, verbose bool, only string) Outcome {
	ctx, end := context.WithCancel(context.Background())
	w := &world{
		ctx: ctx, seed: seed, began: time.Now(), newAgent: newAgent, verbose: verbose, only: only,
		failovers: []lease.Failover{lease.FailoverAuto, lease.FailoverAuto, lease.FailoverManual}, sizes: []int{2, 2, 2, 3},
		mesh:  mesh{severed: map[[2]*node]int{}, lag: map[*node]time.Duration{}},
		store: store{records: map[lease.Name]lease.Record{}}, outcome: Outcome{Reached: map[Situation]int{}},
	}
	w.controller.link = &link{w: w, name: "controller"}
	w.Lock()
	defer w.Unlock()
	script(w, w.dice("script"))
	w.recover()
	end()
	// A proxy that is waiting for the store notices only at its timeout.
	w.sleep(time.Minute)
	return w.outcome
}

func (w *world) sleep(d time.Duration) {
	w.Unlock()
	defer w.Lock()
	time.Sleep(d)
}

// until reports whether a condition came to hold in time, with no guarantee broken.
func (w *world) until(limit time.Duration, condition func() bool) bool {
	for deadline := w.now() + limit; w.outcome.Violation == "" && w.now() < deadline; w.sleep(lookEvery) {
		if condition() {
			return true
		}
	}
	return false
}

// recover shows that every waiter is served. Each workload is scaled down once its pod runs, to make way for the next.
func (w *world) recover() {
	w.until(time.Hour, func() bool { return w.faults == 0 })
	if len(w.ambushes) > 0 {
		// Coming back from a fault has steps of its own.
		w.sleep(2 * time.Second)
		w.ambushes = nil
		w.until(time.Hour, func() bool { return w.faults == 0 })
	}
	w.tracef("faults have ended")
	if !w.until(recoveryLimit, func() bool {
		for _, p := range w.api.pods {
			if c := w.node(p.Node).container(p.UID); p.wanted() && c != nil && c.served() {
				w.scaleDown(p)
			}
		}
		return len(w.api.workloads) == 0 && w.leftOver() == ""
	}) {
		w.violate("stuck: %s is still there %s after the last fault", w.leftOver(), recoveryLimit)
	}
}

func (w *world) scaleDown(p *pod) {
	w.api.workloads = slices.DeleteFunc(w.api.workloads, func(load *workload) bool { return load == p.workload })
	w.deletePod(p, "its workload, which was served")
}

func (w *world) addVolume(medium medium, staged bool, scope lease.Scope, failover lease.Failover) *volume {
	name := fmt.Sprint("v", len(w.volumes)+1)
	v := &volume{
		Subject: lease.Subject{VolumeKey: lease.VolumeKey{Driver: driverName, ID: name}, PV: name, Claim: lease.Ref{Namespace: "db", Name: name}},
		medium:  medium, staged: staged, policy: lease.Policy{Scope: scope, Failover: failover, Shared: medium == fileShare},
	}
	v.name, v.everAuto, w.volumes = v.Name(), failover == lease.FailoverAuto, append(w.volumes, v)
	w.tracef("%s is a %s (staged: %t), scope %s, failover %s", name, medium, staged, scope, failover)
	return v
}

func (w *world) addWorkload(kind string, uses ...use) *workload {
	load := &workload{name: string(rune('a' + len(w.api.workloads))), kind: kind, uses: uses}
	w.api.workloads = append(w.api.workloads, load)
	for _, u := range uses {
		w.tracef("%s %s uses %s (read-only: %t)", kind, load.name, u.PV, u.readOnly)
	}
	return load
}

func (w *world) addNode(name string) *node {
	n := &node{
		link: link{w: w, name: name}, object: rules.Node{Drivers: []string{driverName}}, frozenBy: map[lease.Name][]lease.PodUID{},
		journal: newDisk(),
	}
	n.kubelet = &kubelet{node: n, directories: map[string]bool{}}
	for _, v := range w.volumes {
		a := &attachment{volume: v, node: n}
		n.attached, n.kubelet.volumes = append(n.attached, a), append(n.kubelet.volumes, &managed{attachment: a})
	}
	w.nodes = append(w.nodes, n)
	return n
}

// start boots the nodes and the controller, once the volumes and the workloads are there.
func (w *world) start(d *dice, nodes int, terms lease.Promise) {
	w.terms = terms
	w.tracef("self-fence after %s, watchdog timeout %s", terms.SelfFenceAfter, terms.WatchdogTimeout)
	for i := range nodes {
		w.addNode(fmt.Sprint("n", i+1)).boot()
	}
	w.after(d.upTo(time.Second), func() { w.elect(w.dice("controller")) })
	w.after(time.Second, w.apiChanged)
}

func promise(selfFenceAfter, watchdogTimeout time.Duration) lease.Promise {
	return lease.Promise{SelfFenceAfter: selfFenceAfter * time.Second, WatchdogTimeout: watchdogTimeout * time.Second}
}

// Random draws a small cluster and a few faults. Each schedule has only some kinds of fault, so that those meet often.
func Random(w *world, d *dice) { w.random(d, allFaults, allSudden) }

// RandomBasic draws from a list of faults that never changes, so that a seed which once failed keeps its meaning.
func RandomBasic(w *world, d *dice) { w.random(d, basicFaults, sudden) }

// RandomStops does the same, with the ways of stopping a proxy added.
func RandomStops(w *world, d *dice) { w.random(d, stopFaults, sudden) }

func (w *world) random(d *dice, faults, ambushes []fault) {
	for range pick(d, 1, 1, 2) {
		v := w.addVolume(pick(d, filesystem, filesystem, filesystem, rawBlock, fileShare), !d.oneIn(3),
			pick(d, lease.ScopePod, lease.ScopePod, lease.ScopePod, lease.ScopeNode), pick(d, w.failovers...))
		v.republished = d.oneIn(4)
	}
	for i := range pick(d, 1, 2, 2) + w.moreWorkloads {
		var uses []use
		for _, v := range w.volumes {
			if len(uses) == 0 || !d.oneIn(4) {
				uses = append(uses, use{v, i > 0 && d.oneIn(4)})
			}
		}
		w.addWorkload(pick(d, "ReplicaSet", "ReplicaSet", "StatefulSet"), uses...)
	}
	w.start(d, pick(d, w.sizes...), pick(d, promise(1, 1), promise(3, 1), promise(3, 1), promise(4, 2), promise(4, 2), promise(12, 1)))

	var kinds []fault
	for range 4 {
		kinds = append(kinds, pick(d, faults...))
	}
	w.sleep(w.settling + pick(d, time.Second, 3*time.Second, 3*time.Second))
	for range 1 + d.below(5) {
		if d.oneIn(2) {
			w.ambushes = append(w.ambushes, &ambush{pick(d, ambushes...), step(d.below(int(steps))), pick(d, 0, 0, 1, d.below(6))})
		}
		w.sleep(d.upTo(500 * time.Millisecond))
		victim := pick(d, w.nodes...)
		if hold := pick(d, w.volumes...).record.Hold; hold != nil && !d.oneIn(4) {
			victim = w.node(hold.Node)
		}
		w.inflict(pick(d, kinds...), victim, w.aWhile(d))
		w.sleep(pick(d, d.upTo(time.Second), d.upTo(time.Second), d.upTo(w.terms.RunsOutAfter())))
	}
}
