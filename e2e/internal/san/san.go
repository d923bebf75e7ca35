//go:build e2e

// Package san is shared block storage that knows which node wrote what, and when.
//
// It serves each disk through FUSE under one name per node, DISK@INITIATOR. A loop device on that file has a cache of its own,
// as a host on a real SAN has. Tests judge by what arrives here, which neither a pod nor csi-fence can influence.
package san

import (
	"context"
	"fmt"
	"math"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"syscall"
	"time"

	"github.com/hanwen/go-fuse/v2/fs"
	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"
)

// SAN is a set of disks.
type SAN struct {
	fs.Inode
	images string

	mu    sync.Mutex
	disks map[string]*Disk
	// sessions has the nodes that have power. Closing a channel fails all that node's requests, queued ones too.
	sessions map[string]chan struct{}
}

// Mount serves at dir the disks whose images it keeps in images.
func Mount(dir, images string) (*SAN, error) {
	s := &SAN{images: images, disks: map[string]*Disk{}, sessions: map[string]chan struct{}{}}
	_, err := fs.Mount(dir, s, &fs.Options{
		MountOptions: fuse.MountOptions{DirectMountStrict: true, AllowOther: true, Name: "san", DisableXAttrs: true},
	})
	if err != nil {
		return nil, err
	}
	// go-fuse lets children inherit /dev/fuse. After an interrupt they would keep the dead SAN open, and wait for it for ever.
	return s, unix.CloseRange(3, math.MaxInt32, unix.CLOSE_RANGE_CLOEXEC)
}

// Connect lets a node reach the disks.
func (s *SAN) Connect(node string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.sessions[node] = make(chan struct{})
}

// Disconnect drops whatever the node has cached or queued, as a loss of power does.
func (s *SAN) Disconnect(node string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if session, connected := s.sessions[node]; connected {
		close(session)
		delete(s.sessions, node)
	}
}

// Unmap cuts a node off from one disk: its writes fail, queued ones too.
func (s *SAN) Unmap(disk, node string) {
	s.onDisk(disk, func(d *Disk) {
		if mapping := d.mapping(node); !closed(mapping) {
			close(mapping)
		}
	})
}

// Map undoes Unmap. Whatever the node still has open writes again, as when an array maps a LUN back.
func (s *SAN) Map(disk, node string) {
	s.onDisk(disk, func(d *Disk) {
		if closed(d.mapping(node)) {
			delete(d.mappings, node)
		}
	})
}

func (s *SAN) onDisk(name string, change func(*Disk)) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if d := s.disks[name]; d != nil {
		d.mu.Lock()
		defer d.mu.Unlock()
		change(d)
	}
}

func closed(signal chan struct{}) bool {
	select {
	case <-signal:
		return true
	default:
		return false
	}
}

// Create adds an empty disk.
func (s *SAN) Create(name string, size int64) (*Disk, error) {
	image, err := os.OpenFile(filepath.Join(s.images, name), os.O_RDWR|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return nil, err
	}
	disk := &Disk{image: image, size: size, stalls: map[string]chan struct{}{}, mappings: map[string]chan struct{}{}}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.disks[name] = disk
	return disk, image.Truncate(size)
}

// Lookup implements fs.NodeLookuper. An initiator is a node's name, then a dot and anything.
func (s *SAN) Lookup(ctx context.Context, name string, out *fuse.EntryOut) (*fs.Inode, syscall.Errno) {
	diskName, initiator, _ := strings.Cut(name, "@")
	node, _, _ := strings.Cut(initiator, ".")
	s.mu.Lock()
	defer s.mu.Unlock()
	disk, session := s.disks[diskName], s.sessions[node]
	if disk == nil || session == nil {
		return nil, unix.ENOENT
	}
	out.Size = uint64(disk.size)
	if known := s.GetChild(name); known != nil && known.Operations().(*path).session == session {
		return known, fs.OK
	}
	return s.NewInode(ctx, &path{disk: disk, node: node, session: session}, fs.StableAttr{}), fs.OK
}

// Turn is a run of writes to a disk by one node, with none by another between them.
type Turn struct {
	Node        string
	First, Last time.Time
	Bytes       int64
}

func (t Turn) String() string {
	const layout = "15:04:05.000"
	return fmt.Sprintf("%s %s to %s (%d bytes)", t.Node, t.First.Format(layout), t.Last.Format(layout), t.Bytes)
}

// Disk is one shared disk.
type Disk struct {
	image *os.File
	size  int64

	mu     sync.Mutex
	turns  []Turn
	stalls map[string]chan struct{}
	// mappings has a channel for each node, which is closed when the node is cut off.
	mappings map[string]chan struct{}
}

func (d *Disk) mapping(node string) chan struct{} {
	if d.mappings[node] == nil {
		d.mappings[node] = make(chan struct{})
	}
	return d.mappings[node]
}

// Turns returns who has written to the disk so far, in order.
func (d *Disk) Turns() []Turn {
	d.mu.Lock()
	defer d.mu.Unlock()
	return slices.Clone(d.turns)
}

// Stall queues one node's writes and flushes, as storage that it cannot reach does. They land on resume, if it still has power.
func (d *Disk) Stall(node string) (resume func()) {
	stall := make(chan struct{})
	d.mu.Lock()
	defer d.mu.Unlock()
	d.stalls[node] = stall
	return sync.OnceFunc(func() { close(stall) })
}

// Snapshot copies the disk, as it is at one moment, to a file.
func (d *Disk) Snapshot(file string) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	return exec.Command("cp", "--sparse=always", d.image.Name(), file).Run()
}

// path is one node's way to one disk, for one boot.
type path struct {
	fs.Inode
	disk    *Disk
	node    string
	session chan struct{}
}

var (
	_ fs.NodeGetattrer = (*path)(nil)
	_ fs.NodeOpener    = (*path)(nil)
	_ fs.NodeReader    = (*path)(nil)
	_ fs.NodeWriter    = (*path)(nil)
	_ fs.NodeAllocater = (*path)(nil)
	_ fs.NodeFsyncer   = (*path)(nil)
)

func (p *path) Getattr(_ context.Context, _ fs.FileHandle, out *fuse.AttrOut) syscall.Errno {
	out.Size = uint64(p.disk.size)
	return fs.OK
}

func (p *path) Open(context.Context, uint32) (fs.FileHandle, uint32, syscall.Errno) {
	return nil, fuse.FOPEN_DIRECT_IO | fuse.FOPEN_NOFLUSH, fs.OK
}

func (p *path) Read(_ context.Context, _ fs.FileHandle, into []byte, offset int64) (fuse.ReadResult, syscall.Errno) {
	n, err := unix.Pread(int(p.disk.image.Fd()), into, offset)
	return fuse.ReadResultData(into[:max(n, 0)]), fs.ToErrno(err)
}

func (p *path) Write(_ context.Context, _ fs.FileHandle, data []byte, offset int64) (uint32, syscall.Errno) {
	return uint32(len(data)), p.change(int64(len(data)), func() error {
		_, err := p.disk.image.WriteAt(data, offset)
		return err
	})
}

// Allocate is how a loop device discards and zeroes.
func (p *path) Allocate(_ context.Context, _ fs.FileHandle, offset, size uint64, mode uint32) syscall.Errno {
	return p.change(int64(size), func() error {
		return unix.Fallocate(int(p.disk.image.Fd()), mode, int64(offset), int64(size))
	})
}

func (p *path) Fsync(context.Context, fs.FileHandle, uint32) syscall.Errno {
	return p.change(0, func() error { return nil })
}

func (p *path) change(bytes int64, apply func() error) syscall.Errno {
	d := p.disk
	d.mu.Lock()
	defer d.mu.Unlock()
	mapping := d.mapping(p.node)
	if stall := d.stalls[p.node]; stall != nil {
		d.mu.Unlock()
		select {
		case <-stall:
		case <-p.session:
		case <-mapping:
		}
		d.mu.Lock()
	}
	if closed(p.session) || closed(mapping) {
		return unix.EIO
	}
	if bytes > 0 {
		now := time.Now()
		if len(d.turns) == 0 || d.turns[len(d.turns)-1].Node != p.node {
			d.turns = append(d.turns, Turn{Node: p.node, First: now})
		}
		turn := &d.turns[len(d.turns)-1]
		turn.Last, turn.Bytes = now, turn.Bytes+bytes
	}
	return fs.ToErrno(apply())
}
