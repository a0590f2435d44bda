package child

import (
	"errors"
	"syscall"

	"golang.org/x/sys/unix"
)

// dieWithParent uses SIGKILL, which ends even a frozen child.
func dieWithParent() *syscall.SysProcAttr {
	return &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
}

// awaitStopped returns once every thread of the child has stopped, or the child
// has exited. It does not reap.
func awaitStopped(pid int) {
	for {
		err := unix.Waitid(unix.P_PID, pid, new(unix.Siginfo), unix.WSTOPPED|unix.WEXITED|unix.WNOWAIT, nil)
		if !errors.Is(err, unix.EINTR) {
			return
		}
	}
}
