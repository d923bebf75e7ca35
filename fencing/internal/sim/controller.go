package sim

import (
	"context"
	"slices"
	"time"

	"github.com/csi-fence/csi-fence/fencing/internal/cluster"
	"github.com/csi-fence/csi-fence/fencing/internal/control"
	"github.com/csi-fence/csi-fence/fencing/internal/rules"
	"github.com/csi-fence/csi-fence/lease"
)

// controller is the latest leader.
type controller struct {
	link *link
	stop context.CancelFunc
}

// elect starts a controller that knows nothing, and returns the one before it, which believes that it leads until it is stopped.
func (w *world) elect(d *dice) (deposed controller) {
	deposed = w.controller
	ctx, stop := context.WithCancel(w.ctx)
	w.controller.stop = stop
	clock := newClock(d)
	go control.New(control.Config{
		Store: &client{link: deposed.link, life: ctx}, Kubernetes: &kubernetes{link: deposed.link, kubelets: map[string]rules.Kubelet{}},
		Trust: rules.Trust{OutOfService: true}, DetachAfter: detachAfter,
		Leading: func() bool { return true }, Now: clock.now, WallClock: time.Now, Log: w.logger(ctx, "controller"),
	}).Run(ctx)
	return deposed
}

// kubernetes is a controller's control.Kubernetes.
type kubernetes struct {
	*link
	view     rules.View
	kubelets map[string]rules.Kubelet
}

func (k *kubernetes) View() (rules.View, bool) {
	w := k.w
	w.Lock()
	defer w.Unlock()
	if k.cut.on() || k.flaky.on() && !w.dice("view").oneIn(4) {
		return k.view, k.view.Nodes != nil
	}
	k.view.Nodes, k.view.Pods = map[string]rules.Node{}, objectsOf(w.api.pods)
	for _, n := range w.nodes {
		k.view.Nodes[n.name] = n.object
	}
	k.view.Attachments = nil
	for _, a := range w.attachments() {
		k.view.Attachments = append(k.view.Attachments, a.object)
	}
	if k.view.PVs == nil {
		k.view.PVs, k.view.Claims = map[string]lease.Name{}, map[lease.Ref]lease.Name{}
		for _, v := range w.volumes {
			k.view.PVs[v.PV], k.view.Claims[v.Claim] = v.name, v.name
		}
	}
	if w.takesTurns {
		policies := map[string]lease.Policy{}
		for _, v := range w.volumes {
			policies[v.ID] = v.policy
		}
		k.view.Policy = func(v lease.Volume, _ lease.Policy) lease.Policy { return policies[v.ID] }
	}
	return k.view, true
}

func (k *kubernetes) CurrentNode(ctx context.Context, name string) (rules.Node, bool, error) {
	node, err := read(ctx, k.link, name, func() rules.Node { return k.w.node(name).object })
	return node, true, err
}

func (k *kubernetes) CurrentPod(ctx context.Context, wanted lease.Pod) (rules.Pod, bool, error) {
	pods, err := read(ctx, k.link, string(wanted.UID), func() []rules.Pod { return objectsOf(k.w.api.pods) })
	pod, exists := rules.FindPod(pods, wanted.UID)
	return pod, exists, err
}

func (k *kubernetes) SetTaint(ctx context.Context, name string, tainted bool) error {
	return k.call(ctx, name, func() error {
		k.w.tracef("the controller sets the taint of %s to %t", name, tainted)
		k.w.node(name).object.Tainted = tainted
		k.w.apiChanged()
		return nil
	})
}

func (k *kubernetes) Remove(ctx context.Context, p rules.Pod) error {
	return k.evict(ctx, p.UID, k.w.removePod)
}

func (k *kubernetes) Delete(ctx context.Context, p rules.Pod) error {
	return k.evict(ctx, p.UID, k.w.deletePod)
}

func (k *kubernetes) evict(ctx context.Context, uid lease.PodUID, how func(*pod, string)) error {
	return k.call(ctx, string(uid), func() error {
		if i := slices.IndexFunc(k.w.api.pods, func(p *pod) bool { return p.UID == uid }); i >= 0 {
			p := k.w.api.pods[i]
			k.w.judgeEviction(p)
			how(p, "the controller")
		}
		return nil
	})
}

func (k *kubernetes) Announce(event cluster.Event) {
	if event.Reason == cluster.EventDeadlock {
		k.w.do(func() { k.w.reach(CycleBroken) })
	}
}
