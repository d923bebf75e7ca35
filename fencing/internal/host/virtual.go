package host

import (
	"bytes"
	"os"
	"path/filepath"
)

// IsVirtual reports whether the processor says that it runs under a hypervisor. Only x86 says so.
func (m *Machine) IsVirtual() bool {
	info, _ := os.ReadFile(filepath.Join(m.config.Proc, "cpuinfo"))
	return bytes.Contains(info, []byte(" hypervisor"))
}
