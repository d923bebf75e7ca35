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
