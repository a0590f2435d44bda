//go:build unix

package child

import "syscall"

// Freeze stops the process with SIGSTOP. Where there is no such signal, the error is
// [errors.ErrUnsupported].
func (p *Process) Freeze() error {
	// A signal fails only if the process has exited.
	if p.cmd.Process.Signal(syscall.SIGSTOP) == nil {
		awaitStopped(p.PID())
	}
	return nil
}

// Thaw undoes Freeze.
func (p *Process) Thaw() { p.Signal(syscall.SIGCONT) }
