package promise

import (
	"cmp"
	"reflect"
	"slices"

	"github.com/csi-fence/csi-fence/fencing/internal/rules"
	"github.com/csi-fence/csi-fence/lease"
)

// maxNotes keeps a node's record well inside the 256 KiB that Kubernetes allows for annotations.
const maxNotes = 150

// report returns the node's record as it should be now, less what begin adds.
func (m *step) report() lease.Node {
	node := lease.Node{
		NodeKey: m.config.Key, Interval: m.config.HeartbeatInterval, Version: m.config.Version, Mode: m.reportedMode(), DefaultMode: m.config.Mode,
		Defaults: m.config.Defaults, Stopped: m.exit.stage == withdrawing, Watchdog: m.machine.HasWatchdog, CannotSeal: !m.machine.CanSeal,
		AppliesEdits: true, Virtual: m.config.Virtual,
	}
	if node.Endpoint, node.Consents = m.config.Endpoint, m.witness.consents; m.isWitness() {
		node.Peers = m.heartbeat.stored.Peers
	}
	if window := m.settings.Maintenance; window != nil {
		node.Maintenance = window.ID
	}
	var promised, damaged bool
	for name, volume := range m.node.Volumes {
		promised, damaged, node.Notes = promised || volume.Promised, damaged || volume.Damaged, append(node.Notes, volume.Notes...)
		if volume.Lost {
			node.Lost = append(node.Lost, name)
		}
	}
	slices.Sort(node.Lost)
	slices.SortStableFunc(node.Notes, func(x, y lease.Note) int { return cmp.Compare(x.Volume, y.Volume) })
	if len(node.Notes) > maxNotes {
		// Waiting pods have their Events; the rest must not be crowded out by them.
		slices.SortStableFunc(node.Notes, func(x, y lease.Note) int { return rank(x) - rank(y) })
		node.Notes = node.Notes[:maxNotes]
	}
	ability := rules.Ability{
		Watchdog: node.Watchdog, CanSeal: !node.CannotSeal, JournalSound: !damaged, Observing: node.Mode == lease.ModeObserve, Stopping: node.Stopped,
	}
	node.NoPromise = rules.ObstacleToPromise(ability, node.Driver, *m.settings)
	if node.NoPromise == lease.ObstacleNoController && !m.settingsRead && m.Promising() {
		node.NoPromise = "" // The last proxy has read what this one has not yet.
	}
	if promised && node.NoPromise == "" {
		node.Promise = m.terms()
	}
	return node
}

func rank(note lease.Note) int {
	if note.Kind == lease.NoteWaiting {
		return 1
	}
	return 0
}

// isNews reports whether the store should hear of report before the next heartbeat is due.
func (s *State) isNews(report lease.Node) bool {
	last := s.heartbeat.stored
	report.Revision, report.Epoch, report.Beat, report.RenewedAt = last.Revision, last.Epoch, last.Beat, last.RenewedAt
	if report.Promise != nil && last.Promise == nil && last.NoPromise != "" && last.NoPromise == s.heartbeat.obstacle {
		report.Promise, report.NoPromise = nil, last.NoPromise // Trying again can wait.
	}
	return !reflect.DeepEqual(s.withWitnesses(report), last)
}
