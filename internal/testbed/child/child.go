// Package child runs processes that can be frozen, and that on Linux end with their
// parent, however that ends.
package child

import (
	"os"
	"os/exec"
	"runtime"
)

// A Process is a started command. Its methods do nothing once it has exited.
type Process struct {
	cmd    *exec.Cmd
	exited chan struct{}
	err    error // from cmd.Wait; set before exited is closed
}

// Start starts cmd, and reaps it when it exits.
func Start(cmd *exec.Cmd) (*Process, error) {
	cmd.SysProcAttr = dieWithParent()
	p := &Process{cmd: cmd, exited: make(chan struct{})}
	started := make(chan error)
	go func() {
		// The death signal comes when the thread that forked exits, not the
		// process. Holding the thread keeps it alive for as long as the child.
		runtime.LockOSThread()
		defer runtime.UnlockOSThread()
		defer close(p.exited)
		err := cmd.Start()
		started <- err
		if err == nil {
			p.err = cmd.Wait()
		}
	}()
	if err := <-started; err != nil {
		return nil, err
	}
	return p, nil
}

// PID returns the process's ID.
func (p *Process) PID() int { return p.cmd.Process.Pid }

// Exited reports whether the process has exited.
func (p *Process) Exited() bool {
	select {
	case <-p.exited:
		return true
	default:
		return false
	}
}

// Wait waits for the process to exit, and returns what [exec.Cmd.Wait] did.
func (p *Process) Wait() error {
	<-p.exited
	return p.err
}

// Signal sends a signal, and does not wait for its effect.
func (p *Process) Signal(s os.Signal) { _ = p.cmd.Process.Signal(s) }

// Kill ends the process, frozen or not, and returns once it is gone.
func (p *Process) Kill() {
	p.Signal(os.Kill)
	<-p.exited
}
