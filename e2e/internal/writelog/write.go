package writelog

import (
	"bufio"
	"context"
	"io"
	"os"
	"path/filepath"
	"time"
)

// File is the log's name in a volume that has a filesystem.
const File = "writes"

// Write appends and syncs an entry every interval, until ctx ends. The volume is a directory or a block device.
// Each entry that the volume has acknowledged also goes to witness.
func (w Writer) Write(ctx context.Context, volume string, interval time.Duration, witness io.Writer) error {
	log, err := openAtEnd(volume)
	if err != nil {
		return err
	}
	defer log.Close()
	for ctx.Err() == nil {
		entry := Entry{Writer: w, UnixNano: time.Now().UnixNano()}.encode()
		if _, err := log.Write(entry); err != nil {
			return err
		}
		if err := log.Sync(); err != nil {
			return err
		}
		if _, err := witness.Write(entry); err != nil {
			return err
		}
		// Leave a dirty page, as a database does: it must not be written back once the volume has moved.
		if log.Name() != volume {
			if err := dirty(volume, entry); err != nil {
				return err
			}
		}
		select {
		case <-ctx.Done():
		case <-time.After(interval):
		}
	}
	return nil
}

func dirty(dir string, data []byte) error {
	scratch, err := os.OpenFile(filepath.Join(dir, "scratch"), os.O_WRONLY|os.O_CREATE, 0o644)
	if err != nil {
		return err
	}
	defer scratch.Close()
	_, err = scratch.Write(data)
	return err
}

func openAtEnd(volume string) (*os.File, error) {
	info, err := os.Stat(volume)
	if err != nil {
		return nil, err
	}
	if info.IsDir() {
		return os.OpenFile(filepath.Join(volume, File), os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o644)
	}
	device, err := os.OpenFile(volume, os.O_RDWR, 0)
	if err != nil {
		return nil, err
	}
	written, err := Read(bufio.NewReader(device))
	if err == nil {
		_, err = device.Seek(int64(len(written))*entrySize, io.SeekStart)
	}
	if err != nil {
		device.Close()
		return nil, err
	}
	return device, nil
}
