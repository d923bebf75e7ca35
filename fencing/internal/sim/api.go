package sim

import (
	"fmt"
	"slices"
	"time"

	"github.com/csi-fence/csi-fence/fencing/internal/rules"
	"github.com/csi-fence/csi-fence/lease"
)

// Kubernetes' own delays, shortened in proportion to the promise.
const (
	grace       = 2 * time.Second
	silentAfter = 8 * time.Second
	evictAfter  = 20 * time.Second
)

// api is the API server, with the scheduler and the controllers of workloads and nodes.
type api struct {
	workloads []*workload
	pods      []*pod
	created   int
}

// workload keeps one pod. A ReplicaSet replaces it as soon as it is being deleted, a StatefulSet once it is gone.
type workload struct {
	name, kind string
	uses       []use
	// node is set for one that runs nowhere else.
	node *node
}

type use struct {
	*volume
	readOnly bool
}

// pod is the object. Its processes are a container, which can outlive it.
type pod struct {
	rules.Pod
	workload *workload
	gone     bool
}

func (p *pod) wanted() bool { return !p.Deleted && !p.gone }

// apiChanged lets the controllers and the kubelets react.
func (w *world) apiChanged() {
	w.after(w.dice("api").upTo(100*time.Millisecond), func() {
		for _, load := range w.api.workloads {
			if !slices.ContainsFunc(w.api.pods, func(p *pod) bool { return p.workload == load && (!p.Deleted || load.kind == "StatefulSet") }) {
				w.schedule(load)
			}
		}
		w.reconcileAttachments()
		for _, n := range w.nodes {
			n.kubelet.poke()
		}
	})
}

func (w *world) schedule(load *workload) {
	ready := slices.DeleteFunc(slices.Clone(w.nodes), func(n *node) bool { return n.object.Tainted || n.object.KubeletSilent || n.object.OutOfService })
	if i := slices.IndexFunc(w.nodes, func(n *node) bool { return len(n.object.Bars) > 0 }); i >= 0 && w.ignoreTaints && !w.dice("toleration").oneIn(8) {
		ready = w.nodes[i : i+1]
	}
	if load.node != nil {
		ready = []*node{load.node}
	}
	if len(ready) == 0 {
		return
	}
	w.api.created++
	name := fmt.Sprint(load.name, "-", w.api.created)
	p := &pod{workload: load, Pod: rules.Pod{
		Pod:  lease.Pod{Ref: lease.Ref{Namespace: "db", Name: name}, UID: lease.PodUID(name)},
		Node: pick(w.dice("scheduler", name), ready...).name, Created: time.Now(), Pending: true, Grace: grace, OwnerKind: load.kind,
	}}
	for _, u := range load.uses {
		p.Claims = append(p.Claims, rules.ClaimUse{Name: u.Claim.Name, ReadOnly: u.readOnly})
	}
	w.api.pods = append(w.api.pods, p)
	w.tracef("pod %s is scheduled on %s", name, p.Node)
}

func (w *world) deletePod(p *pod, why string) {
	if p.wanted() {
		w.tracef("pod %s is deleted by %s", p.Name, why)
		p.Deleted = true
		w.apiChanged()
	}
}

func (w *world) removePod(p *pod, why string) {
	if !p.gone {
		w.tracef("pod %s is removed by %s", p.Name, why)
		p.gone = true
		w.api.pods = slices.DeleteFunc(w.api.pods, func(other *pod) bool { return other == p })
		w.apiChanged()
	}
}

func (w *world) podsOn(n *node) []*pod {
	return slices.DeleteFunc(slices.Clone(w.api.pods), func(p *pod) bool { return p.Node != n.name })
}

func objectsOf(pods []*pod) []rules.Pod {
	objects := make([]rules.Pod, len(pods))
	for i, p := range pods {
		objects[i] = p.Pod
	}
	return objects
}

// silence stops kubelet's heartbeats, and has the node controller react in time.
func (n *node) silence() (end func()) {
	w, resume := n.w, both(n.silent.begin(), n.w.suffer(&n.kubeletAway))
	if n.silent.reasons == 1 {
		n.silences, n.silentSince = n.silences+1, w.now()
		ifStill := func(d time.Duration, react func()) {
			silence := n.silences
			w.after(d, func() {
				if n.silent.on() && n.silences == silence {
					react()
				}
			})
		}
		ifStill(silentAfter, func() { n.object.KubeletSilent = true })
		ifStill(evictAfter, func() {
			for _, p := range w.podsOn(n) {
				w.deletePod(p, "the node controller")
			}
		})
	}
	return func() {
		if resume(); !n.silent.on() {
			n.object.KubeletSilent = false
			w.apiChanged()
		}
	}
}
