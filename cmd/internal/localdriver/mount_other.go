//go:build !linux

package localdriver

import "errors"

var errNotLinux = errors.New("the local driver mounts on Linux only")

func (binding) mount() error { return errNotLinux }

func unmount(string) error { return errNotLinux }
