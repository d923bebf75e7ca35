package agent

import (
	"context"
	"maps"
	"slices"

	"github.com/csi-fence/csi-fence/fencing/internal/promise"
	"github.com/csi-fence/csi-fence/fencing/internal/rules"
	"github.com/csi-fence/csi-fence/fencing/internal/volume"
	"github.com/csi-fence/csi-fence/lease"
)

// keepScanning catches what no call and no watch tells of.
func (a *Agent) keepScanning(ctx context.Context) {
	for pauseUntil(ctx, a.config.ReconcileInterval, nil) {
		a.tellPromise(a.scanMachine())
		a.scan()
	}
}

func (a *Agent) scanMachine() promise.Scanned {
	return promise.Scanned{CanSeal: a.machine.CanSeal(), HasWatchdog: a.machine.HasWatchdog()}
}

// scan reads the damaged entries again, and looks in kubelet's directory for mounts that no entry has.
func (a *Agent) scan() {
	known, events := map[string]bool{}, map[lease.Name]volume.Scanned{}
	var damaged []lease.Name
	a.ask(func() {
		for name, status := range a.statuses {
			for _, mount := range status.Entry.Mounts {
				known[mount.Path] = true
			}
			if events[name] = (volume.Scanned{}); status.Damaged {
				damaged = append(damaged, name)
			}
		}
	})
	for _, name := range damaged {
		events[name] = volume.Scanned{Loaded: a.load(name)}
	}
	mounts, err := a.machine.Scan(a.key.Driver, func(path string) bool { return known[path] })
	a.warn("cannot read all of kubelet's directory", err)
	for _, found := range mounts {
		mount := rules.Mount{Path: found.Path, Pod: lease.Pod{UID: found.Parsed.Pod}, ReadOnly: found.ReadOnly, State: rules.Mounted}
		if !found.Present {
			mount.State = rules.Prepared
		}
		key := lease.VolumeKey{Driver: a.key.Driver, ID: found.VolumeID}
		event := events[key.Name()]
		event.Key, event.Found = key, append(event.Found, volume.Found{Mount: mount, PV: found.Parsed.PV})
		events[key.Name()] = event
	}
	a.post(func() {
		a.base.Scanned = err == nil
		for _, name := range slices.Sorted(maps.Keys(events)) {
			a.stepVolume(name, events[name])
		}
	})
}

func (a *Agent) followOwnRecords(ctx context.Context) {
	lease.Follow(ctx, a.store, lease.Filter{Journal: a.key.Journal}, func(change lease.Change) {
		a.post(func() {
			revisions := map[lease.Name]lease.Revision{}
			if change.Snapshot {
				for name := range a.volumes {
					revisions[name] = ""
				}
			}
			for _, record := range change.Records {
				revisions[record.Name] = record.Revision
			}
			for _, name := range slices.Sorted(maps.Keys(revisions)) {
				a.stepVolume(name, volume.RecordChanged{Revision: revisions[name], Snapshot: change.Snapshot})
			}
		})
	}, a.warner("cannot follow this node's records"))
}

// followSettings calls tried whenever it has seen the cluster's record, or could not for now.
func (a *Agent) followSettings(ctx context.Context, tried func()) {
	const failure = "cannot follow the cluster's settings"
	lease.Follow(ctx, a.store, lease.Filter{Name: lease.ClusterName}, func(change lease.Change) {
		settings, err := lease.Decode[lease.Cluster](append(change.Records, lease.Record{})[0])
		a.warn(failure, err)
		a.tellPromise(promise.SettingsRead{Settings: settings, Damaged: err != nil})
		a.post(func() { a.takeHints(settings) })
		tried()
	}, func(err error) {
		a.warn(failure, err)
		tried()
	})
}

// takeHints wakes the volumes that the controller has something to say about.
func (a *Agent) takeHints(settings lease.Cluster) {
	a.base.Next, a.base.Edited = settings.Next, settings.Edited
	for _, name := range slices.Concat(settings.Edited, slices.Sorted(maps.Keys(settings.Next))) {
		if a.volumes[name] != nil {
			a.stepVolume(name, volume.NodeChanged{})
		}
	}
}
