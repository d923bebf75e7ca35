package release

import (
	"context"
	"fmt"
	"slices"
	"strings"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/csi-fence/csi-fence/fencing/admin/internal/client"
	"github.com/csi-fence/csi-fence/fencing/admin/internal/finding"
	"github.com/csi-fence/csi-fence/fencing/admin/internal/locate"
	"github.com/csi-fence/csi-fence/fencing/admin/internal/objects"
	"github.com/csi-fence/csi-fence/fencing/admin/internal/proxies"
	"github.com/csi-fence/csi-fence/fencing/internal/verdict"
	"github.com/csi-fence/csi-fence/lease"
)

// Order is the internal form of admin.ReleaseOrder, which documents the fields.
type Order struct {
	Claim lease.Ref
	Token lease.Token
	Node  string

	Reason    string
	By        string
	NodeIsOff bool
}

// Plan is the internal form of admin.ReleasePlan, which documents the fields.
type Plan struct {
	Node       string
	Seal       []lease.Volume
	Take       []lease.Volume
	Freed      []lease.Volume
	Kept       []lease.Volume
	StillReady bool
	Replaced   bool
	LiveDriver string

	grounds lease.Grounds
	proxies map[lease.NodeKey]lease.Node
}

// NewPlan implements admin.Client.PlanRelease.
func NewPlan(ctx context.Context, c *client.Client, order Order) (*Plan, error) {
	plan := &Plan{Node: order.Node, grounds: lease.Grounds{Evidence: lease.EvidenceOperator, Reason: order.Reason, By: c.Caller(ctx, order.By)}}
	held, err := findReleasable(ctx, c, order, plan)
	if err != nil || len(held)+len(plan.Freed) == 0 {
		return plan, err
	}
	live, err := liveProxies(ctx, c, plan, held)
	if err != nil {
		return nil, err
	}
	if err := plan.assignVolumes(held, live, order.NodeIsOff); err != nil {
		return nil, err
	}
	if c.Kube != nil && len(plan.Take) > 0 && !plan.Replaced {
		node, err := c.Kube.CoreV1().Nodes().Get(ctx, plan.Node, metav1.GetOptions{})
		plan.StillReady = err == nil && objects.IsReady(node)
	}
	return plan, nil
}

// liveProxies returns the node's live proxies. It waits for those that hold nothing only if a holder is not live.
func liveProxies(ctx context.Context, c *client.Client, plan *Plan, held []lease.Volume) (live []lease.NodeKey, err error) {
	var heartbeats verdict.Heartbeats
	watched, err := proxies.AwaitKnown(ctx, c, &heartbeats, func(nodes []lease.Node) []lease.Node {
		nodes = slices.DeleteFunc(nodes, func(n lease.Node) bool { return n.Node != plan.Node })
		if len(plan.Freed) > 0 {
			freed := plan.Freed[0]
			return slices.DeleteFunc(nodes, func(n lease.Node) bool { return n.Driver != freed.Driver || n.Journal == freed.LastRelease.Journal })
		}
		live := slices.DeleteFunc(slices.Clone(nodes), func(n lease.Node) bool { return !heartbeats.Live(n) })
		if slices.ContainsFunc(held, func(v lease.Volume) bool { return !slices.Contains(keysOf(live), v.HolderKey()) }) {
			return nodes
		}
		return live
	})
	if err != nil {
		return nil, err
	}
	plan.proxies = map[lease.NodeKey]lease.Node{}
	for _, n := range watched {
		plan.proxies[n.NodeKey] = n
	}
	for _, v := range held {
		// A proxy whose record cannot be read is not a silent one.
		if _, listed := plan.proxies[v.HolderKey()]; !listed {
			if _, err := lease.Get[lease.Node](ctx, c.Store, v.HolderKey().Name()); err != nil {
				return nil, err
			}
		}
	}
	return keysOf(slices.DeleteFunc(watched, func(n lease.Node) bool { return !heartbeats.Live(n) })), nil
}

func keysOf(nodes []lease.Node) []lease.NodeKey {
	keys := make([]lease.NodeKey, len(nodes))
	for i, n := range nodes {
		keys[i] = n.NodeKey
	}
	return keys
}

// assignVolumes decides how each held volume is released, or refuses the whole order.
func (p *Plan) assignVolumes(held []lease.Volume, live []lease.NodeKey, nodeIsOff bool) error {
	var answering, replaced, silent []lease.Volume
	for _, v := range held {
		switch {
		case slices.Contains(live, v.HolderKey()):
			answering = append(answering, v)
		case slices.ContainsFunc(live, func(key lease.NodeKey) bool { return key.Driver == v.Driver }):
			replaced = append(replaced, v)
		default:
			silent = append(silent, v)
		}
	}
	if len(silent) > 0 && len(live) > 0 {
		p.LiveDriver = live[0].Driver
	}
	switch {
	case len(held) == 0:
		p.Replaced = len(live) > 0
	case p.LiveDriver != "" && (!nodeIsOff || len(silent) < len(held)):
		return fmt.Errorf("node %s is on, since the proxy of driver %s there sends heartbeats. That of driver %s does not, so it cannot seal volume %s, "+
			"and the writer may still run. Bring that proxy back. If it is gone for good, unmount the volume there, and release its claim alone with --node-is-off",
			p.Node, p.LiveDriver, silent[0].Driver, silent[0].Subject)
	case len(silent) > 0 && !nodeIsOff:
		return fmt.Errorf("the proxy on node %s does not answer, so it cannot seal volume %s, and the writer may still run. If the node is on, bring its proxy back. "+
			"Otherwise make sure that it is powered off or cut off from its storage, then repeat this with --node-is-off", p.Node, silent[0].Subject)
	case len(silent) > 0:
		p.Take = silent
	case len(replaced) > 0 && !nodeIsOff:
		return fmt.Errorf("volume %s is held by an earlier proxy of node %s, and the one that runs there now cannot release it. %s "+
			"If so, repeat this with --node-is-off, which does not touch the volumes of the current proxy", replaced[0].Subject, p.Node, finding.CheckEarlierWriter)
	case len(replaced) > 0:
		p.Take, p.Kept, p.Replaced = replaced, answering, true
	case nodeIsOff:
		return errNodeIsOn(p.Node)
	default:
		p.Seal = answering
	}
	for _, v := range p.Seal {
		if err := requireSealable(v, p.proxies[v.HolderKey()]); err != nil {
			return err
		}
	}
	return nil
}

func errNodeIsOn(node string) error {
	return fmt.Errorf("node %s is not off: its proxy still sends heartbeats. Repeat this without --node-is-off, and the proxy will stop the writer first", node)
}

// findReleasable returns the held volumes that the order names, and notes their node in the plan.
func findReleasable(ctx context.Context, c *client.Client, order Order, plan *Plan) ([]lease.Volume, error) {
	if order.Node != "" {
		volumes, damaged, err := lease.List[lease.Volume](ctx, c.Store)
		for _, damage := range damaged {
			c.Progress("Leaving out a volume that the node may hold: " + damage.Error())
		}
		volumes = slices.DeleteFunc(volumes, func(v lease.Volume) bool { return v.Hold == nil || v.Hold.Node != order.Node })
		if err == nil && len(volumes) == 0 {
			return nil, proxies.RequireOn(ctx, c, order.Node)
		}
		slices.SortFunc(volumes, func(a, b lease.Volume) int { return strings.Compare(a.String(), b.String()) })
		return volumes, err
	}
	v, err := locate.Volume(ctx, c, order.Claim)
	switch {
	case err != nil:
		return nil, err
	case v.Token != order.Token:
		return nil, fmt.Errorf("the token of volume %s is %d, not %d, so the holder that you meant may be gone; look again with csi-fence status", v.Subject, v.Token, order.Token)
	case v.Hold != nil:
		plan.Node = v.Hold.Node
		return []lease.Volume{v}, nil
	case v.LastRelease != nil && v.LastRelease.Evidence != lease.EvidenceUnmounted && v.LastRelease.Evidence != lease.EvidenceScopeOff:
		plan.Node, plan.Freed = v.LastRelease.Node, []lease.Volume{v}
	}
	return nil, nil
}
