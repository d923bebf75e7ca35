//go:build e2e

// Package watchdog serves files that behave like Linux watchdog devices, for nodes that have none.
package watchdog

import (
	"bytes"
	"context"
	"encoding/binary"
	"fmt"
	"sync"
	"syscall"
	"time"

	"github.com/hanwen/go-fuse/v2/fs"
	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"
)

// Count is how many devices a Board has. A device has one opener, so each wrapped driver needs its own.
const Count = 4

// Board is the watchdogs of one machine, from one boot to its end.
type Board struct {
	mu    sync.Mutex
	reset func()
	off   bool
}

// Mount serves dir/watchdog0 and so on. The first to run out calls reset.
func Mount(dir string, reset func()) (*Board, error) {
	board, root := &Board{reset: reset}, &fs.Inode{}
	_, err := fs.Mount(dir, root, &fs.Options{
		MountOptions: fuse.MountOptions{DirectMountStrict: true, AllowOther: true, Name: "watchdog"},
		OnAdd: func(ctx context.Context) {
			for i := range Count {
				file := root.NewPersistentInode(ctx, &device{board: board, timeout: time.Minute}, fs.StableAttr{})
				root.AddChild(fmt.Sprint("watchdog", i), file, false)
			}
		},
	})
	return board, err
}

// PowerOff stops every timer for good.
func (b *Board) PowerOff() {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.off = true
}

type device struct {
	fs.Inode
	board   *Board
	timeout time.Duration
	timer   *time.Timer
	open    bool
	// disarming means that the last write held the magic character, so that a close stops the timer.
	disarming bool
}

var (
	_ fs.NodeOpener   = (*device)(nil)
	_ fs.NodeWriter   = (*device)(nil)
	_ fs.NodeIoctler  = (*device)(nil)
	_ fs.NodeReleaser = (*device)(nil)
)

func (d *device) feed() {
	if d.timer != nil {
		d.timer.Stop()
	}
	d.timer = time.AfterFunc(d.timeout, func() {
		d.board.mu.Lock()
		wasOff := d.board.off
		d.board.off = true
		d.board.mu.Unlock()
		if !wasOff {
			d.board.reset()
		}
	})
}

func (d *device) Open(context.Context, uint32) (fs.FileHandle, uint32, syscall.Errno) {
	d.board.mu.Lock()
	defer d.board.mu.Unlock()
	if d.open {
		return nil, 0, unix.EBUSY
	}
	d.open, d.disarming = true, false
	d.feed()
	return d, fuse.FOPEN_DIRECT_IO | fuse.FOPEN_NONSEEKABLE, fs.OK
}

func (d *device) Write(_ context.Context, _ fs.FileHandle, data []byte, _ int64) (uint32, syscall.Errno) {
	d.board.mu.Lock()
	defer d.board.mu.Unlock()
	d.disarming = bytes.IndexByte(data, 'V') >= 0
	d.feed()
	return uint32(len(data)), fs.OK
}

func (d *device) Release(context.Context, fs.FileHandle) syscall.Errno {
	d.board.mu.Lock()
	defer d.board.mu.Unlock()
	d.open = false
	d.feed() // the kernel feeds a device that is closed without warning
	if d.disarming {
		d.timer.Stop()
	}
	return fs.OK
}

func (d *device) Ioctl(_ context.Context, _ fs.FileHandle, request uint32, _ uint64, in, out []byte) (int32, syscall.Errno) {
	d.board.mu.Lock()
	defer d.board.mu.Unlock()
	switch request {
	case unix.WDIOC_KEEPALIVE:
		d.feed()
	case unix.WDIOC_SETTIMEOUT:
		d.timeout = time.Duration(binary.NativeEndian.Uint32(in)) * time.Second
		copy(out, in)
		d.feed()
	case unix.WDIOC_GETTIMEOUT:
		binary.NativeEndian.PutUint32(out, uint32(d.timeout/time.Second))
	case unix.WDIOC_GETSUPPORT:
		info := unix.WatchdogInfo{Options: unix.WDIOF_SETTIMEOUT | unix.WDIOF_MAGICCLOSE | unix.WDIOF_KEEPALIVEPING}
		copy(info.Identity[:], "e2e watchdog")
		if _, err := binary.Encode(out, binary.NativeEndian, info); err != nil {
			return 0, unix.EINVAL
		}
	default:
		return 0, unix.ENOTTY
	}
	return 0, fs.OK
}
