// Package rig runs real proxy processes between a stand-in for kubelet and a driver that makes symlinks. It needs no root.
package rig

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"sync"
)

// Storage is what the drivers of all nodes share: a directory for each volume.
// It keeps nobody out, and remembers each volume that had two writers.
type Storage struct {
	Dir string

	mu       sync.Mutex
	uses     map[string]map[string]use // by volume ID and path
	overlaps map[string]error
}

type use struct {
	node, path       string
	staging, reading bool
}

// conflicts counts staging as writing, against any other node.
func (u use) conflicts(other use) bool {
	if u.node != other.node {
		return !u.reading && !other.reading
	}
	return u.path != other.path && !u.reading && !other.reading && !u.staging && !other.staging
}

// Overlap describes the first time that the volume had two writers, or is nil.
func (s *Storage) Overlap(volumeID string) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.overlaps[volumeID]
}

// Path returns a volume's directory.
func (s *Storage) Path(volumeID string) string {
	return filepath.Join(s.Dir, fmt.Sprintf("%x", sha256.Sum256([]byte(volumeID))))
}

func (s *Storage) link(volumeID string, u use) error {
	s.begin(volumeID, u)
	if Linked(u.path) {
		return nil
	}
	// kubelet has made a staging path a directory.
	return errors.Join(os.MkdirAll(s.Path(volumeID), 0o750), remove(u.path), os.Symlink(s.Path(volumeID), u.path))
}

func (s *Storage) begin(volumeID string, u use) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.uses == nil {
		s.uses, s.overlaps = map[string]map[string]use{}, map[string]error{}
	}
	if s.uses[volumeID] == nil {
		s.uses[volumeID] = map[string]use{}
	}
	for _, other := range s.uses[volumeID] {
		if u.conflicts(other) && s.overlaps[volumeID] == nil {
			s.overlaps[volumeID] = fmt.Errorf("two writers: %s on %s, beside %s on %s", u.path, u.node, other.path, other.node)
		}
	}
	s.uses[volumeID][u.path] = u
}

func (s *Storage) unlink(volumeID, path string) error {
	s.mu.Lock()
	delete(s.uses[volumeID], path)
	s.mu.Unlock()
	return remove(path)
}

// Linked reports whether a volume is staged or published at path.
func Linked(path string) bool {
	info, err := os.Lstat(path)
	return err == nil && info.Mode().Type() == fs.ModeSymlink
}

func remove(path string) error {
	if err := os.Remove(path); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return nil
}
