package localdriver

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"regexp"
	"slices"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

// mount goes by descriptor from the first check to the mount itself, so no rename or new symlink can redirect it.
func (b binding) mount() error {
	mounted, err := mountinfo.Mounted(b.target)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	if mounted {
		return b.checkRepeat()
	}
	dir, err := b.open()
	if err != nil {
		return err
	}
	defer dir.Close()
	if err := b.checkNoMountsInside(); err != nil {
		return err
	}
	tree, err := unix.OpenTree(int(dir.Fd()), "", unix.OPEN_TREE_CLONE|unix.OPEN_TREE_CLOEXEC|unix.AT_EMPTY_PATH)
	if err != nil {
		return fmt.Errorf("bind %q: %w", b.path(), err)
	}
	defer unix.Close(tree)
	// Set before the mount is attached, because a later remount would not reach the copy that propagates to the node.
	if attributes := b.attributes(); attributes != 0 {
		if err := unix.MountSetattr(tree, "", unix.AT_EMPTY_PATH, &unix.MountAttr{Attr_set: attributes}); err != nil {
			return fmt.Errorf("set mount options, which needs Linux 5.12: %w", err)
		}
	}
	if err := os.Mkdir(b.target, 0o750); err != nil && !errors.Is(err, fs.ErrExist) {
		return err
	}
	if err := unix.MoveMount(tree, "", unix.AT_FDCWD, b.target, unix.MOVE_MOUNT_F_EMPTY_PATH); err != nil {
		return fmt.Errorf("mount %q: %w", b.path(), err)
	}
	return nil
}

func (b binding) attributes() (attributes uint64) {
	bits := map[mountOption]uint64{
		readOnly: unix.MOUNT_ATTR_RDONLY, noDev: unix.MOUNT_ATTR_NODEV, noExec: unix.MOUNT_ATTR_NOEXEC, noSUID: unix.MOUNT_ATTR_NOSUID,
	}
	for _, option := range b.options {
		attributes |= bits[option]
	}
	return attributes
}

// open follows no symlink at all. Even one that stays inside the root would give a directory a second name,
// and so a second token.
func (b binding) open() (*os.File, error) {
	dir, err := os.OpenFile(b.root, unix.O_PATH|unix.O_DIRECTORY, 0)
	if err != nil {
		return nil, err
	}
	for i, step := range b.steps {
		parent := dir
		dir, err = b.openStep(parent, step, i == len(b.steps)-1)
		parent.Close()
		if err != nil {
			return nil, err
		}
	}
	return dir, nil
}

func (b binding) openStep(parent *os.File, step string, last bool) (*os.File, error) {
	fd, err := unix.Openat(int(parent.Fd()), step, unix.O_PATH|unix.O_DIRECTORY|unix.O_NOFOLLOW|unix.O_CLOEXEC, 0)
	switch {
	case errors.Is(err, unix.ENOENT):
		return nil, status.Errorf(codes.NotFound, "%q does not exist on this node: mount its disk, or correct the PV's path or node affinity", b.path())
	case errors.Is(err, unix.ENOTDIR), errors.Is(err, unix.ELOOP):
		return nil, status.Errorf(codes.FailedPrecondition, "%q in %q is a symlink or a file: give the PV the directory's real path", step, b.path())
	case err != nil:
		return nil, fmt.Errorf("open %.256q: %w", b.path(), err)
	}
	dir := os.NewFile(uintptr(fd), step)
	if last && b.requireMountpoint {
		if err := b.checkMountpoint(parent, dir); err != nil {
			dir.Close()
			return nil, err
		}
	}
	return dir, nil
}

func (b binding) checkMountpoint(parent, dir *os.File) error {
	outer, outerErr := mountID(parent)
	inner, innerErr := mountID(dir)
	if err := errors.Join(outerErr, innerErr); err != nil {
		return err
	}
	if outer == inner {
		return status.Errorf(codes.FailedPrecondition,
			"%q is not a mount point, so writes would go to the disk beneath it: mount the volume's disk there", b.path())
	}
	return nil
}

var mountIDLine = regexp.MustCompile(`(?m)^mnt_id:.*$`)

func mountID(file *os.File) (string, error) {
	info, err := os.ReadFile(fmt.Sprintf("/proc/self/fdinfo/%d", file.Fd()))
	return string(mountIDLine.Find(info)), err
}

// checkNoMountsInside refuses what a plain bind would hide. A recursive one is no way out: unmounting its parts
// would unmount the node's own.
func (b binding) checkNoMountsInside() error {
	mounts, err := mountinfo.GetMounts(mountinfo.PrefixFilter(b.path()))
	for _, mount := range mounts {
		if mount.Mountpoint != b.path() {
			return status.Errorf(codes.FailedPrecondition, "%q is mounted inside %q, where the pod would not see it: give it a PV of its own",
				mount.Mountpoint, b.path())
		}
	}
	return err
}

// checkRepeat accepts a target that is mounted as asked. What has since become of the source's path does not matter
// to the pod that uses it, and an error would make kubelet forget the mount.
func (b binding) checkRepeat() error {
	var filesystem unix.Statfs_t
	if err := unix.Statfs(b.target, &filesystem); err != nil {
		return err
	}
	differs := slices.Contains(b.options, readOnly) && filesystem.Flags&unix.ST_RDONLY == 0
	if dir, err := b.open(); err == nil {
		defer dir.Close()
		source, sourceErr := dir.Stat()
		target, targetErr := os.Stat(b.target)
		if err := errors.Join(sourceErr, targetErr); err != nil {
			return err
		}
		differs = differs || !os.SameFile(source, target)
	}
	if differs {
		return status.Errorf(codes.AlreadyExists, "%q is already mounted, from another directory or with other options", b.target)
	}
	return nil
}

func unmount(target string) error {
	switch mounted, err := mountinfo.Mounted(target); {
	case errors.Is(err, fs.ErrNotExist), err == nil && !mounted:
		return nil
	default: // A mount whose storage is gone may fail even to stat, and must still come off.
		if err := unix.Unmount(target, unix.UMOUNT_NOFOLLOW); err != nil {
			return fmt.Errorf("unmount %q: %w", target, err)
		}
		return nil
	}
}
