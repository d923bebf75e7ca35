package host

import (
	"os"
	"path/filepath"

	"github.com/csi-fence/csi-fence/lease"
)

// SetLagging tells the next proxy of this boot whether a volume's journal is behind. The seal directory is in memory,
// so it takes a marker when the disk is full.
func (m *Machine) SetLagging(volume lease.Name, lagging bool) error {
	if lagging {
		return touch(m.lagMarker(volume))
	}
	return ignoreMissing(os.Remove(m.lagMarker(volume)))
}

// Lagging reports what SetLagging was last told.
func (m *Machine) Lagging(volume lease.Name) bool { return exists(m.lagMarker(volume)) }

func (m *Machine) lagMarker(volume lease.Name) string {
	return filepath.Join(m.config.SealDir, lagMarkers, string(volume))
}
