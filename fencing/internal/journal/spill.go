package journal

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
)

// spillsDir is in the seal directory. It has a directory for each journal's ID, laid out as the state directory is.
const spillsDir = "v1/journals"

func (j *Journal) spillPath(file string) string {
	return filepath.Join(j.sealDir, spillsDir, string(j.id), file)
}

// latest returns where to read a file. One that was spilled counts until a save has removed it.
func (j *Journal) latest(file string) string {
	if _, err := os.Lstat(j.spillPath(file)); !errors.Is(err, fs.ErrNotExist) {
		return j.spillPath(file)
	}
	return filepath.Join(j.dir, file)
}

func save[C content](j *Journal, file string, value C) error {
	if err := write(filepath.Join(j.dir, file), value); err != nil {
		return err
	}
	return remove(j.spillPath(file))
}

func spill[C content](j *Journal, file string, value C) error {
	if err := os.MkdirAll(j.spillPath(volumesDir), 0o700); err != nil {
		return err
	}
	return write(j.spillPath(file), value)
}

func remove(path string) error { return ignoreMissing(os.Remove(path)) }

func ignoreMissing(err error) error {
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	return err
}
