package admin

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	authenticationv1 "k8s.io/api/authentication/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/csi-fence/csi-fence/fencing/internal/verdict"
	"github.com/csi-fence/csi-fence/lease"
)

// ReleaseOrder names either a claim with the token that the operator saw, or a node.
type ReleaseOrder struct {
	Claim lease.Ref
	Token lease.Token
	Node  string

	Reason string
	// By is used where Kubernetes does not say who the caller is.
	By string
	// NodeIsOff is the operator's word that the node writes no more. It is the only evidence for taking a volume unsealed.
	NodeIsOff bool
}

// ReleasePlan is what a release will do. It is tied to the revisions that it shows, and does nothing to any other.
type ReleasePlan struct {
	Node string
	// Seal are the volumes whose proxy will be asked to stop the writers.
	Seal []lease.Volume
	// Take are those that will be freed with no word from their proxy.
	Take []lease.Volume
	// Freed are those that an earlier release freed, and whose workload may have yet to move.
	Freed []lease.Volume
	// StillReady means that Kubernetes has not noticed that the node is off, if it is.
	StillReady bool

	grounds lease.Grounds
	proxies map[lease.NodeKey]lease.Node
}

// PlanRelease changes nothing. It watches the holder's heartbeat, which takes until it moves or counts as silent.
func (c *Client) PlanRelease(ctx context.Context, order ReleaseOrder) (*ReleasePlan, error) {
	plan := &ReleasePlan{Node: order.Node, grounds: lease.Grounds{Evidence: lease.EvidenceOperator, Reason: order.Reason, By: c.caller(ctx, order.By)}}
	held, err := c.findReleasable(ctx, order, plan)
	if err != nil || len(held) == 0 {
		return plan, err
	}
	var pulse verdict.Pulse
	holders, err := c.settle(ctx, &pulse, func(nodes []lease.Node) []lease.Node {
		return slices.DeleteFunc(nodes, func(n lease.Node) bool {
			return n.Node != plan.Node || !slices.ContainsFunc(held, func(v lease.Volume) bool { return v.HolderKey() == n.NodeKey })
		})
	})
	if err != nil {
		return nil, err
	}
	plan.proxies = map[lease.NodeKey]lease.Node{}
	for _, n := range holders {
		plan.proxies[n.NodeKey] = n
	}
	for _, v := range held {
		proxy, listed := plan.proxies[v.HolderKey()]
		if !listed {
			// A proxy whose record cannot be read is not a silent one.
			if _, err := lease.Get[lease.Node](ctx, c.Store, v.HolderKey().Name()); err != nil {
				return nil, err
			}
		}
		switch beating := pulse.Beating(proxy); {
		case beating && order.NodeIsOff:
			return nil, errNodeIsOn(plan.Node)
		case beating && proxy.CannotSeal:
			return nil, fmt.Errorf("node %s is alive, and %s; delete the pod instead", plan.Node, lease.ObstacleNoCgroupKill)
		case beating && proxy.Mode == lease.ModeObserve:
			return nil, fmt.Errorf("the proxy on node %s is in observe mode, where it seals nothing and refuses nothing; delete the pod instead", plan.Node)
		case beating:
			plan.Seal = append(plan.Seal, v)
		case order.NodeIsOff:
			plan.Take = append(plan.Take, v)
		default:
			return nil, fmt.Errorf("the proxy on node %s does not answer, so it cannot seal volume %s, and the writer may still run. "+
				"Power the node off or cut it off from its storage, then repeat this with --node-is-off", plan.Node, v.Subject)
		}
	}
	if c.Kube != nil && len(plan.Take) > 0 {
		node, err := c.Kube.CoreV1().Nodes().Get(ctx, plan.Node, metav1.GetOptions{})
		plan.StillReady = err == nil && isReady(node)
	}
	return plan, nil
}

func errNodeIsOn(node string) error {
	return fmt.Errorf("node %s is not off: its proxy's heartbeat moves. Repeat this without --node-is-off, and the proxy will stop the writer first", node)
}

func (c *Client) caller(ctx context.Context, fallback string) string {
	if c.Kube == nil {
		return fallback
	}
	review, err := c.Kube.AuthenticationV1().SelfSubjectReviews().Create(ctx, &authenticationv1.SelfSubjectReview{}, metav1.CreateOptions{})
	if err != nil {
		return fallback
	}
	return review.Status.UserInfo.Username
}

// findReleasable returns the held volumes that the order names, and notes their node in the plan.
func (c *Client) findReleasable(ctx context.Context, order ReleaseOrder, plan *ReleasePlan) ([]lease.Volume, error) {
	if order.Node != "" {
		volumes, damaged, err := lease.List[lease.Volume](ctx, c.Store)
		for _, damage := range damaged {
			c.Progress("Leaving out a volume that the node may hold: " + damage.Error())
		}
		volumes = slices.DeleteFunc(volumes, func(v lease.Volume) bool { return v.Hold == nil || v.Hold.Node != order.Node })
		if err == nil && len(volumes) == 0 {
			return nil, c.needProxyOn(ctx, order.Node)
		}
		slices.SortFunc(volumes, func(a, b lease.Volume) int { return strings.Compare(a.String(), b.String()) })
		return volumes, err
	}
	v, err := c.volumeOf(ctx, order.Claim)
	switch {
	case err != nil:
		return nil, err
	case v.Token != order.Token:
		return nil, fmt.Errorf("the token of volume %s is %d, not %d, so the holder that you meant may be gone; look again with csi-fence status", v.Subject, v.Token, order.Token)
	case v.Hold != nil:
		plan.Node = v.Hold.Node
		return []lease.Volume{v}, nil
	case v.LastRelease != nil && v.LastRelease.Evidence != lease.EvidenceUnmounted:
		plan.Node, plan.Freed = v.LastRelease.Node, []lease.Volume{v}
	}
	return nil, nil
}

// needProxyOn keeps a mistyped node, or the wrong store, from looking like a node that holds nothing.
func (c *Client) needProxyOn(ctx context.Context, node string) error {
	nodes, err := c.someProxies(ctx)
	if err == nil && !slices.Contains(nodeNames(nodes), node) {
		return c.noSuchProxy(ctx, fmt.Errorf("no proxy on node %q has a record, and no volume is held there; csi-fence status --nodes lists the nodes", node))
	}
	return err
}

// Release carries out a plan, and returns the volumes that it freed, with an error if any were not.
// It waits up to limit for seals.
func (c *Client) Release(ctx context.Context, plan *ReleasePlan, limit time.Duration) ([]lease.Volume, error) {
	taken, takeErr := c.take(ctx, plan)
	sealed, sealErr := c.seal(ctx, plan, limit)
	return slices.Concat(plan.Freed, taken, sealed), errors.Join(takeErr, sealErr)
}

func (c *Client) take(ctx context.Context, plan *ReleasePlan) (taken []lease.Volume, err error) {
	for _, v := range plan.Take {
		if err := c.markLost(ctx, plan.proxies[v.HolderKey()], v); err != nil {
			return taken, err
		}
		if v, err = c.putShown(ctx, v.Released(plan.grounds, c.Now())); err != nil {
			return taken, err
		}
		taken = append(taken, v)
	}
	return taken, nil
}

// markLost is also the last look at the heartbeat: the operator may have taken minutes to answer.
func (c *Client) markLost(ctx context.Context, seen lease.Node, v lease.Volume) error {
	errNothingToWrite := errors.New("nothing to write")
	_, err := lease.Update(ctx, c.Store, v.HolderKey().Name(), func(n *lease.Node) error {
		switch {
		case n.Revision == "":
			return errNothingToWrite
		case seen.Revision == "" || n.Beat != seen.Beat:
			return errNodeIsOn(n.Node)
		case slices.Contains(n.Lost, v.Name()):
			return errNothingToWrite
		}
		n.Lost = append(n.Lost, v.Name())
		return nil
	})
	if errors.Is(err, errNothingToWrite) {
		return nil
	}
	return err
}

func (c *Client) putShown(ctx context.Context, next lease.Volume) (lease.Volume, error) {
	v, err := lease.Put(ctx, c.Store, next)
	if errors.Is(err, lease.ErrConflict) {
		err = fmt.Errorf("volume %s has changed since it was shown, and was left alone; look again with csi-fence status", next.Subject)
	}
	return v, err
}

func (c *Client) seal(ctx context.Context, plan *ReleasePlan, limit time.Duration) (sealed []lease.Volume, err error) {
	var asked []lease.Volume
	for _, v := range plan.Seal {
		if _, askErr := c.putShown(ctx, v.AskedToSeal(plan.grounds)); askErr != nil {
			err = errors.Join(err, askErr)
		} else {
			asked = append(asked, v)
		}
	}
	if len(asked) > 0 {
		c.Progress("Waiting for node " + plan.Node + " to seal...")
	}
	waited := poll(ctx, limit, func() (bool, error) {
		for len(asked) > 0 {
			shown := asked[0]
			v, err := lease.Get[lease.Volume](ctx, c.Store, shown.Name())
			if err != nil || v.HeldBy(shown.Hold.Journal) && v.Hold.Seal != nil {
				return false, err
			}
			if v.LastRelease == nil || v.LastRelease.Token < shown.Token {
				return false, fmt.Errorf("the request to seal volume %s has gone from its record with no release; look again with csi-fence status", shown.Subject)
			}
			sealed, asked = append(sealed, v), asked[1:]
		}
		return true, nil
	})
	if errors.Is(waited, errOutOfTime) {
		waited = fmt.Errorf("after %s, node %s has not sealed volume %s%s. The request stands, and the proxy releases the volume once it has. "+
			"If it cannot, power the node off and repeat this with --node-is-off", limit, plan.Node, asked[0].Subject, c.sealTrouble(ctx, asked[0]))
	}
	return sealed, errors.Join(err, waited)
}

// sealTrouble returns what the proxy says of its seal, as the end of a sentence.
func (c *Client) sealTrouble(ctx context.Context, v lease.Volume) string {
	proxy, err := lease.Get[lease.Node](ctx, c.Store, v.HolderKey().Name())
	if err != nil {
		return ""
	}
	for _, note := range proxy.Notes {
		if note.Kind == lease.NoteSealed && note.Volume == v.Name() && note.Detail != "" {
			return fmt.Sprintf(" (%q)", note.Detail)
		}
	}
	return ""
}
