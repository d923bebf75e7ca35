package release

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/csi-fence/csi-fence/fencing/admin/internal/client"
	"github.com/csi-fence/csi-fence/fencing/admin/internal/poll"
	"github.com/csi-fence/csi-fence/fencing/admin/internal/shell"
	"github.com/csi-fence/csi-fence/fencing/internal/rules"
	"github.com/csi-fence/csi-fence/lease"
)

// requireSealable fails if the records show that a live proxy would not seal v, or would kill its writer in vain.
func requireSealable(v lease.Volume, proxy lease.Node) error {
	switch {
	case proxy.CannotSeal:
		return fmt.Errorf("node %s is alive, and %s. %s", proxy.Node, lease.ObstacleNoCgroupKill, stopInstead(v))
	case proxy.Mode == lease.ModeObserve:
		return fmt.Errorf("the proxy on node %s is in observe mode, where it seals nothing and refuses nothing. %s", proxy.Node, stopInstead(v))
	case v.Hold.Policy.WhyManual == lease.ObstacleUnsealable:
		return fmt.Errorf("node %s cannot release volume %s while it is mounted, because %s. Nothing was stopped. %s",
			proxy.Node, v.Subject, lease.ObstacleUnsealable, stopInstead(v))
	}
	return nil
}

func stopInstead(v lease.Volume) string {
	switch pods := rules.UsersOf(v.Hold); {
	case len(pods) == 1 && pods[0].Name != "":
		return "Stop the pod instead, and the volume is released once it is unmounted: " + shell.InSentence(shell.Kubectl(pods[0].Namespace, "delete", "pod", pods[0].Name)...)
	case len(pods) > 0:
		return "Stop its pods instead, and it is released once it is unmounted. It is held by " + rules.Holder(v)
	}
	return "Stop the pods that use it on that node instead, and it is released once it is unmounted"
}

func seal(ctx context.Context, c *client.Client, plan *Plan, limit time.Duration) (sealed []lease.Volume, err error) {
	var asked []lease.Volume
	for _, v := range plan.Seal {
		// A write that was interrupted may land all the same.
		if _, askErr := putIfUnchanged(ctx, c, v.AskedToSeal(plan.grounds)); askErr == nil || ctx.Err() != nil {
			asked = append(asked, v)
		} else {
			err = errors.Join(err, askErr)
		}
	}
	if len(asked) == 0 {
		return nil, err
	}
	c.Progress("Waiting for node " + plan.Node + " to seal. Ctrl-C ends the wait, and does not withdraw the request.")
	waited := poll.Until(ctx, limit, func() (bool, error) {
		for _, shown := range slices.Clone(asked) {
			v, readErr := lease.Get[lease.Volume](ctx, c.Store, shown.Name())
			if readErr != nil {
				return false, readErr
			}
			if v.HeldBy(shown.Hold.Journal) && v.Hold.Seal != nil {
				continue
			}
			asked = slices.DeleteFunc(asked, func(other lease.Volume) bool { return other.VolumeKey == shown.VolumeKey })
			if refusal := whyNotSealed(shown, v); refusal != nil {
				err = errors.Join(err, refusal)
			} else {
				// The proxy's own report can come after our taint, which the controller would then lift.
				err = errors.Join(err, markLost(ctx, c, shown, func(holder lease.Node) (rules.Taking, bool) {
					return rules.NewTaking(holder, []lease.Volume{shown}, plan.grounds), true
				}))
				sealed = append(sealed, v)
			}
		}
		return len(asked) == 0, nil
	})
	switch {
	case waited == nil:
		return sealed, err
	case ctx.Err() != nil:
		waited = fmt.Errorf("stopped waiting for node %s: %w", plan.Node, ctx.Err())
	case errors.Is(waited, poll.ErrTimeout):
		waited = fmt.Errorf("after %s, node %s has not sealed volume %s%s", limit, plan.Node, asked[0].Subject, sealDetail(ctx, c, asked[0]))
	}
	return sealed, errors.Join(err, fmt.Errorf("%w. The request is still in force: the proxy keeps the writer stopped until it has sealed and released the volume, "+
		"and the controller then moves the workload. To withdraw the request: %s", waited, cancelCommand(plan.Node, asked)))
}

// whyNotSealed reads the record of a volume whose request to seal has gone. It returns nil if the volume was released.
func whyNotSealed(shown, v lease.Volume) error {
	switch held := v.HeldBy(shown.Hold.Journal); {
	case held && v.Hold.SealDeclined != "":
		return fmt.Errorf("node %s has declined to seal volume %s, because %s. Its writers keep running. %s", v.Hold.Node, v.Subject, v.Hold.SealDeclined, stopInstead(v))
	case held && v.Token == shown.Token && v.Hold.Writer == shown.Hold.Writer:
		return fmt.Errorf("the request to seal volume %s was withdrawn, and node %s still holds it", v.Subject, v.Hold.Node)
	case v.LastRelease == nil || v.LastRelease.Token < shown.Token:
		return fmt.Errorf("the request to seal volume %s has gone from its record with no release; look again with csi-fence status", shown.Subject)
	}
	return nil
}

// sealDetail returns what the proxy says of its seal, as the end of a sentence.
func sealDetail(ctx context.Context, c *client.Client, v lease.Volume) string {
	proxy, err := lease.Get[lease.Node](ctx, c.Store, v.HolderKey().Name())
	if err != nil {
		return ""
	}
	for _, note := range proxy.Notes {
		if (note.Kind == lease.NoteSealed || note.Kind == lease.NoteReleasing) && note.Volume == v.Name() && note.Detail != "" {
			return fmt.Sprintf(" (%q)", note.Detail)
		}
	}
	return ""
}
