package control

import (
	"context"
	"fmt"
	"maps"
	"strings"
	"time"

	"github.com/csi-fence/csi-fence/fencing/internal/cluster"
	"github.com/csi-fence/csi-fence/fencing/internal/rules"
	"github.com/csi-fence/csi-fence/lease"
)

// explainAfter keeps a failover that takes its usual time from being reported as stuck.
const explainAfter = 5 * time.Second

type heldBack struct {
	heldToken
	why lease.Obstacle
}

// explainStays tells each silent proxy's record, and each claim, why its volumes do not move.
func (c *Controller) explainStays(ctx context.Context, holders []silentHolder, r rules.Records, view rules.View) {
	defer c.memory.heldBack.sweep()
	ofDetach := map[lease.Name]lease.Obstacle{}
	for _, h := range holders {
		maps.Copy(ofDetach, h.Detach.Stays)
	}
	writes := 0
	for _, n := range r.Nodes {
		// Writing the record sooner could get in the way of the write that takes its volumes.
		silent := rules.Silent(n, c.heartbeats.quiet(n)-explainAfter)
		stays, missing := map[lease.Name]lease.Obstacle{}, c.missingConsent(n, r)
		for _, v := range r.HeldBy(n.NodeKey) {
			why := ofDetach[v.Name()]
			if v.Hold.Policy.Failover == lease.FailoverAuto {
				why = c.obstacleToAuto(n, missing)
			}
			if why != "" && c.memory.heldBack.lasted(heldBack{tokenOf(v), why}, c.heartbeats.now()) >= explainAfter {
				stays[v.Name()] = why
				c.announceSeldom(topic{volume: v.Name(), why: why}, stayEvent(v, why, missing, view))
			} else if why == "" && silent && !v.Detaching() && (v.Hold.Policy.Failover != lease.FailoverAuto || n.Promise == nil) {
				c.announceSeldom(topic{volume: v.Name()}, strandedEvent(v))
			}
		}
		if n.Revision != "" && writes < callsAtOnce && (!maps.Equal(stays, n.Stays) || silent && !n.Stopped && !n.SeenSilent) {
			n.Stays, n.SeenSilent = stays, n.SeenSilent || silent
			if writes++; !c.attempt(ctx, "explain the volumes of "+n.Node, func(ctx context.Context) error {
				_, err := lease.Put(ctx, c.Store, n)
				return err
			}) {
				writes = callsAtOnce // All nodes may be silent because writes hang.
			}
		}
	}
}

// obstacleToAuto returns what keeps a promise from running out, once its time has passed.
func (c *Controller) obstacleToAuto(n lease.Node, missingConsent []string) lease.Obstacle {
	switch quiet := c.heartbeats.quiet(n); {
	case len(missingConsent) > 0:
		return lease.ObstacleNoConsent
	case rules.LostItsWitnesses(n) && rules.Silent(n, quiet):
		return lease.ObstacleNoWitnessList
	case rules.Late(n, quiet) && quiet >= n.Terms().RunsOutAfter() && c.heartbeats.othersWrote(n) == 0:
		return lease.ObstacleAllSilent
	default:
		return ""
	}
}

func stayEvent(v lease.Volume, why lease.Obstacle, missingConsent []string, view rules.View) cluster.Event {
	message := fmt.Sprintf("volume %s stays on node %s, whose proxy sends no heartbeats, because %s.", v.Subject, v.Hold.Node, why)
	if why == lease.ObstacleNoConsent {
		message += " No consent from: " + strings.Join(missingConsent, ", ")
	} else if a := view.AttachmentOf(v); a.Deleting {
		message += " See kubectl describe volumeattachment " + a.Name
	}
	return cluster.Event{Reason: cluster.EventCannotMove, Volume: v.Subject, Pods: rules.UsersOf(v.Hold), Message: message}
}

func strandedEvent(v lease.Volume) cluster.Event {
	return cluster.Event{Reason: cluster.EventStranded, Volume: v.Subject, Pods: rules.UsersOf(v.Hold), Message: fmt.Sprintf(
		"volume %s is held by %s, whose proxy sends no heartbeats. The volume does not fail over by itself, because its writer may still run. "+
			"Bring the node and its proxy back. If the machine is off, free the volume with csi-fence release --node-is-off.", v.Subject, rules.Holder(v))}
}
