package cluster

import (
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"testing"

	"golang.org/x/sys/unix"
)

func TestFrozenMemberDiesWithItsParent(t *testing.T) {
	const parentEnv = "ETCDX_DOOMED_PARENT"
	if os.Getenv(parentEnv) != "" {
		m := Start(t, Config{}).Members[0]
		m.Freeze()
		fmt.Println(m.PID())
		_, _ = io.Copy(io.Discard, os.Stdin)
		return
	}
	t.Parallel()

	parent := exec.CommandContext(t.Context(), os.Args[0], "-test.run=^"+t.Name()+"$")
	parent.Env = append(os.Environ(), parentEnv+"=1", "TMPDIR="+t.TempDir())
	_, inErr := parent.StdinPipe()
	stdout, outErr := parent.StdoutPipe()
	if err := errors.Join(inErr, outErr, parent.Start()); err != nil {
		t.Fatal(err)
	}
	var pid int
	if _, err := fmt.Fscan(stdout, &pid); err != nil {
		t.Fatalf("reading the member's PID: %v", err)
	}
	if used, err := cpuTime(pid); err != nil || used <= 0 {
		t.Errorf("CPU time of the member: %v, %v", used, err)
	}
	member, err := unix.PidfdOpen(pid, 0)
	if err != nil {
		t.Fatal(err)
	}
	defer func() { _ = unix.Close(member) }()

	_ = parent.Process.Kill()
	_ = parent.Wait()
	Eventually(t, patience, func() error {
		// A pidfd turns readable when its process ends, reaped or not.
		if n, _ := unix.Poll([]unix.PollFd{{Fd: int32(member), Events: unix.POLLIN}}, 0); n != 1 {
			return fmt.Errorf("process %d is still there", pid)
		}
		return nil
	})
}
