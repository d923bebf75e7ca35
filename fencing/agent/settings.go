package agent

import (
	"cmp"
	"context"
	"sync"

	"github.com/csi-fence/csi-fence/lease"
)

func (a *Agent) mode() lease.Mode {
	return cmp.Or(a.settings.Load().ModeFor(a.key.Driver), a.config.Mode)
}

func (a *Agent) observing() bool { return a.mode() == lease.ModeObserve }

// assuredMode is enforce only if the node would also enforce after a reboot with the store away.
func (a *Agent) assuredMode() lease.Mode {
	if cmp.Or(a.heart.standing.Load().Mode, a.config.Mode) == lease.ModeObserve {
		return lease.ModeObserve
	}
	return a.mode()
}

// rememberMode journals the cluster's override. It is for the heartbeat's goroutine.
func (a *Agent) rememberMode(complain func(error)) {
	standing := *a.heart.standing.Load()
	override := a.settings.Load().ModeFor(a.key.Driver)
	if override == standing.Mode {
		return
	}
	standing.Mode = override
	if standing.Terms != nil {
		// Under a promise nothing may wait for the disk. A switch to observe is journaled once it has ended the promise.
		if a.assuredMode() == lease.ModeEnforce {
			a.heart.standing.Store(&standing)
			nudge(a.heart.save)
		}
	} else if err := a.commitStanding(standing); err != nil {
		complain(err)
	} else {
		nudge(a.heart.wake)
	}
}

// followSettings follows the cluster's record in the background. It returns once it has seen it, or could not for now.
func (a *Agent) followSettings() {
	tried := make(chan struct{})
	once := sync.OnceFunc(func() { close(tried) })
	complain := a.complainer("cannot follow the cluster's settings")
	a.background(func(ctx context.Context) {
		lease.Follow(ctx, a.store, lease.Filter{Name: lease.ClusterName}, func(change lease.Change) {
			defer once()
			var record lease.Record
			if len(change.Records) > 0 {
				record = change.Records[0]
			}
			settings, err := lease.Decode[lease.Cluster](record)
			if err != nil {
				complain(err)
				settings.Mode = a.mode()
			}
			before := a.mode()
			if a.settings.Store(&settings); a.mode() != before {
				a.log.Info("mode changed", "mode", a.mode())
				a.eachVolume(a.wakeTender)
			}
			nudge(a.heart.wake)
		}, func(err error) {
			complain(err)
			once()
		})
	})
	pauseUntil(a.life, observePatience, tried)
}
