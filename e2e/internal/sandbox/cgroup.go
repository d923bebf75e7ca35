//go:build e2e

package sandbox

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
)

const (
	// CgroupRoot is where Linux mounts cgroups.
	CgroupRoot = "/sys/fs/cgroup"
	topCgroup  = "csi-fence-e2e"
)

// Hierarchy is one of the machine's cgroup trees.
type Hierarchy struct {
	// Controllers is empty for version 2.
	Controllers string
	Mountpoint  string
	top         string
}

// Hierarchies lists the trees that this process is in.
func Hierarchies() ([]Hierarchy, error) {
	membership, err := os.ReadFile("/proc/self/cgroup")
	if err != nil {
		return nil, err
	}
	lines := strings.Fields(string(membership))
	if len(lines) == 1 {
		// Version 2 gives controllers to no child of a cgroup that has processes, as the caller's has.
		return []Hierarchy{{Mountpoint: CgroupRoot, top: filepath.Join(CgroupRoot, topCgroup)}}, nil
	}
	var all []Hierarchy
	for _, line := range lines {
		fields := strings.SplitN(line, ":", 3)
		h := Hierarchy{Controllers: fields[1], Mountpoint: filepath.Join(CgroupRoot, "unified")}
		if h.Controllers != "" {
			h.Mountpoint = filepath.Join(CgroupRoot, strings.TrimPrefix(h.Controllers, "name="))
		}
		// Nested in the caller's cgroup, the sandbox stays within the caller's limits.
		caller, _, _ := strings.Cut(fields[2], "/"+topCgroup)
		h.top = filepath.Join(h.Mountpoint, caller, topCgroup)
		all = append(all, h)
	}
	return all, nil
}

// Cgroup names a child of the sandbox's cgroup, in every hierarchy. The empty name is the sandbox's own.
type Cgroup string

// Add moves a process into the cgroup, which it makes if need be.
func (c Cgroup) Add(pid int) error {
	return c.each(func(dir string) error {
		if err := makeCgroup(dir); err != nil {
			return err
		}
		return os.WriteFile(filepath.Join(dir, "cgroup.procs"), []byte(strconv.Itoa(pid)), 0)
	})
}

// Remove removes the cgroup and all below it, once their processes have ended.
func (c Cgroup) Remove() error {
	return c.each(func(top string) error {
		return retry(func() error {
			var dirs []string
			_ = filepath.WalkDir(top, func(path string, entry fs.DirEntry, err error) error {
				if err == nil && entry.IsDir() {
					dirs = append(dirs, path)
				}
				return nil
			})
			for _, dir := range slices.Backward(dirs) {
				if err := os.Remove(dir); err != nil {
					return err
				}
			}
			return nil
		})
	})
}

func (c Cgroup) each(do func(dir string) error) error {
	hierarchies, err := Hierarchies()
	for _, h := range hierarchies {
		err = errors.Join(err, do(filepath.Join(h.top, string(c))))
	}
	return err
}

func makeCgroup(dir string) error {
	if err := os.MkdirAll(dir, 0o755); err != nil {
		return err
	}
	// A version 1 cpuset starts with no CPU and no memory.
	for _, file := range []string{"cpuset.cpus", "cpuset.mems"} {
		if inherited, err := os.ReadFile(filepath.Join(dir, "..", file)); err == nil {
			if err := os.WriteFile(filepath.Join(dir, file), inherited, 0); err != nil {
				return err
			}
		}
	}
	return nil
}

// Delegate gives the children of a version 2 cgroup all of its controllers. On version 1 it does nothing.
func Delegate(dir string) error {
	controllers, _ := os.ReadFile(filepath.Join(dir, "cgroup.controllers"))
	var err error
	for _, controller := range strings.Fields(string(controllers)) {
		err = errors.Join(err, os.WriteFile(filepath.Join(dir, "cgroup.subtree_control"), []byte("+"+controller), 0))
	}
	return err
}

// favour gives the cgroup eight times the usual share of the CPU, in whichever version has that controller.
func (c Cgroup) favour() error {
	return c.each(func(dir string) error {
		_ = os.WriteFile(filepath.Join(dir, "cpu.shares"), []byte("8192"), 0)
		_ = os.WriteFile(filepath.Join(dir, "cpu.weight"), []byte("800"), 0)
		return nil
	})
}

func enterCgroup() error {
	const controlPlane Cgroup = "control-plane"
	if err := errors.Join(Cgroup("").each(makeCgroup), Cgroup("").each(Delegate)); err != nil {
		return err
	}
	// Neither a build nearby nor eight busy nodes may starve the API servers: every promise would run out.
	return errors.Join(controlPlane.Add(os.Getpid()), Cgroup("").favour(), controlPlane.favour())
}
