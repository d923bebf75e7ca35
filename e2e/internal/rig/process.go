package rig

import (
	"os"
	"os/exec"
)

// Process is a running csi-fence.
type Process struct {
	*os.Process
	exited chan struct{}
	err    error
}

// Command returns a run of the binary that cannot find the cluster of whoever started the rig.
func Command(binary string, args ...string) *exec.Cmd {
	cmd := exec.Command(binary, args...)
	cmd.Env = []string{"KUBECONFIG=" + os.DevNull, "GORACE=atexit_sleep_ms=0"}
	return cmd
}

// Spawn starts cmd, with its output appended to the file log.
func Spawn(cmd *exec.Cmd, log string) (*Process, error) {
	out, err := os.OpenFile(log, os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o600)
	if err != nil {
		return nil, err
	}
	defer out.Close()
	cmd.Stdout, cmd.Stderr = out, out
	if err := cmd.Start(); err != nil {
		return nil, err
	}
	p := &Process{Process: cmd.Process, exited: make(chan struct{})}
	go func() {
		p.err = cmd.Wait()
		close(p.exited)
	}()
	return p, nil
}

// Exited reports whether the process has ended.
func (p *Process) Exited() bool {
	select {
	case <-p.exited:
		return true
	default:
		return false
	}
}

// Wait returns how the process ended.
func (p *Process) Wait() error {
	<-p.exited
	return p.err
}

// Kill is kill -9. It returns once the process is gone.
func (p *Process) Kill() {
	_ = p.Process.Kill() // It may have ended already.
	<-p.exited
}
