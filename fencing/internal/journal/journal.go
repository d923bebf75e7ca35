// Package journal is a proxy's state directory: what the node holds, has forwarded and has promised.
//
// Each volume has a file of its own, so that damage blocks one volume. Each file is replaced whole, and synced.
package journal

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/gofrs/flock"

	"github.com/csi-fence/csi-fence/fencing/internal/rules"
	"github.com/csi-fence/csi-fence/lease"
)

const (
	identityFile = "identity.json"
	standingFile = "promise.json"
	volumesDir   = "volumes"
	// A replaced pod's proxy may still be on its way out.
	lockPatience = 2 * time.Second
)

// Journal is an open, locked state directory.
type Journal struct {
	dir  string
	lock *flock.Flock
}

// Open locks dir, which it makes if need be.
func Open(ctx context.Context, dir string) (*Journal, error) {
	if err := os.MkdirAll(filepath.Join(dir, volumesDir), 0o700); err != nil {
		return nil, fmt.Errorf("state directory: %w", err)
	}
	ctx, cancel := context.WithTimeout(ctx, lockPatience)
	defer cancel()
	lock := flock.New(filepath.Join(dir, "lock"))
	if _, err := lock.TryLockContext(ctx, 50*time.Millisecond); errors.Is(err, context.DeadlineExceeded) {
		return nil, fmt.Errorf("another proxy is running on state directory %s: stop it, or give this one a directory of its own", dir)
	} else if err != nil {
		return nil, fmt.Errorf("lock state directory %s: %w", dir, err)
	}
	return &Journal{dir: dir, lock: lock}, nil
}

// Close unlocks the directory.
func (j *Journal) Close() error { return j.lock.Unlock() }

// Identity returns whose journal this is, or the zero key for a new one.
func (j *Journal) Identity() (lease.NodeKey, error) {
	key, err := read[lease.NodeKey](filepath.Join(j.dir, identityFile))
	if !errors.Is(err, fs.ErrNotExist) {
		return key, err
	}
	names, err := j.Volumes()
	if err == nil && len(names) > 0 {
		err = fmt.Errorf("state directory %s has volumes and no %s: restore that file", j.dir, identityFile)
	}
	return key, err
}

// Create gives a new journal its identity.
func (j *Journal) Create(driver, node string) (lease.NodeKey, error) {
	key := lease.NodeKey{Driver: driver, Node: node, Journal: lease.JournalID(strings.ToLower(rand.Text()))}
	if err := write(filepath.Join(j.dir, identityFile), key); err != nil {
		return key, err
	}
	return key, syncDir(filepath.Dir(j.dir))
}

// Standing returns what the node has promised.
func (j *Journal) Standing() (rules.Standing, error) {
	standing, err := read[rules.Standing](filepath.Join(j.dir, standingFile))
	if errors.Is(err, fs.ErrNotExist) {
		err = nil
	}
	return standing, err
}

// SaveStanding replaces what the node has promised.
func (j *Journal) SaveStanding(standing rules.Standing) error {
	return write(filepath.Join(j.dir, standingFile), standing)
}

// Volumes returns the names of the volumes that have an entry.
func (j *Journal) Volumes() ([]lease.Name, error) {
	files, err := os.ReadDir(filepath.Join(j.dir, volumesDir))
	var names []lease.Name
	for _, file := range files {
		if name, ok := strings.CutSuffix(file.Name(), ".json"); ok && lease.Name(name).Kind() == lease.KindVolume {
			names = append(names, lease.Name(name))
		}
	}
	return names, err
}

// Load reads a volume's entry. The error is fs.ErrNotExist if it has none.
func (j *Journal) Load(name lease.Name) (rules.Entry, error) {
	entry, err := read[rules.Entry](j.entryPath(name))
	if err == nil && entry.Name() != name {
		return rules.Entry{}, fmt.Errorf("journal file %s describes another volume", j.entryPath(name))
	}
	return entry, err
}

// Save replaces a volume's entry.
func (j *Journal) Save(entry rules.Entry) error { return write(j.entryPath(entry.Name()), entry) }

// Remove forgets a volume. It need not be synced: an empty entry that comes back is removed again.
func (j *Journal) Remove(name lease.Name) error {
	if err := os.Remove(j.entryPath(name)); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return nil
}

func (j *Journal) entryPath(name lease.Name) string {
	return filepath.Join(j.dir, volumesDir, string(name)+".json")
}
