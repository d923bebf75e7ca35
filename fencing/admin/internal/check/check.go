// Package check tells whether a node or the control plane can be taken down now.
package check

import (
	"context"
	"errors"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/csi-fence/csi-fence/fencing/admin/internal/client"
	"github.com/csi-fence/csi-fence/fencing/admin/internal/finding"
	"github.com/csi-fence/csi-fence/fencing/admin/internal/leader"
	"github.com/csi-fence/csi-fence/fencing/admin/internal/objects"
	"github.com/csi-fence/csi-fence/fencing/admin/internal/poll"
	"github.com/csi-fence/csi-fence/fencing/admin/internal/proxies"
	"github.com/csi-fence/csi-fence/fencing/admin/internal/status"
	"github.com/csi-fence/csi-fence/fencing/internal/verdict"
	"github.com/csi-fence/csi-fence/lease"
)

// Result is the internal form of admin.Safety, which documents the fields.
type Result struct {
	Safe     bool
	Findings finding.List
}

// Question is what the caller has done on purpose.
type Question struct {
	// Drained names a node that must hold nothing.
	Drained           string
	WithoutController bool
}

// Run implements admin.Client.Check.
func Run(ctx context.Context, c *client.Client, question Question, wait time.Duration) (safety Result, err error) {
	var heartbeats verdict.Heartbeats
	waited := poll.Until(ctx, wait, func() (bool, error) {
		if safety, err = checkOnce(ctx, c, &heartbeats, question); safety.Safe || wait <= 0 || errors.Is(err, errNoSuchNode) {
			return true, nil
		}
		if err != nil {
			c.Progress("Waiting: " + err.Error())
		} else {
			c.Progress("Waiting: " + safety.Findings[0].Message)
		}
		return false, nil
	})
	if waited != nil && !errors.Is(waited, poll.ErrTimeout) {
		return Result{}, waited
	}
	return safety, err
}

var errNoSuchNode = errors.New("there is no such node")

func checkOnce(ctx context.Context, c *client.Client, heartbeats *verdict.Heartbeats, question Question) (Result, error) {
	sighting := leader.Look(ctx, c)
	for {
		if _, err := proxies.AwaitKnown(ctx, c, heartbeats, func(all []lease.Node) []lease.Node { return verdict.Running(all, heartbeats.Silent) }); err != nil {
			*heartbeats = verdict.Heartbeats{} // No proxy could send a heartbeat while the store was down.
			return Result{}, err
		}
		around, err := lookAround(ctx, c, sighting)
		if err != nil {
			return Result{}, err
		}
		facts, err := status.NodeFacts(ctx, c)
		if err != nil {
			return Result{}, err
		}
		// A proxy that started since has yet to be watched.
		if slices.ContainsFunc(verdict.Running(facts.Records.Nodes, heartbeats.Silent), func(n lease.Node) bool { return !heartbeats.Known(n) }) {
			continue
		}
		facts.Silent = func(n lease.Node) bool { return !heartbeats.Live(n) }
		return judgeSafety(facts, around, question)
	}
}

// surroundings are what Kubernetes says of the controller and the nodes.
type surroundings struct {
	controller leader.State
	nodes      []*corev1.Node
	// unseen is what the caller may not read.
	unseen []string
}

func lookAround(ctx context.Context, c *client.Client, sighting leader.Sighting) (s surroundings, err error) {
	if c.Kube == nil {
		return s, nil
	}
	if s.controller, err = sighting.Confirm(ctx, c); err != nil {
		return s, err
	} else if s.controller == leader.Unknown {
		s.unseen = append(s.unseen, "whether a controller is running")
	}
	if s.nodes, err = objects.List[corev1.Node](ctx, c.Kube.CoreV1().Nodes().List, metav1.ListOptions{}); apierrors.IsForbidden(err) {
		s.unseen, err = append(s.unseen, "whether Kubernetes can reach every node"), nil
	}
	return s, err
}
