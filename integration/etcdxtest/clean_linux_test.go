package etcdxtest_test

import (
	"bufio"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"go.uber.org/goleak"

	"github.com/etcdx/etcdx/etcdxtest"
	"github.com/etcdx/etcdx/integration/internal/kit"
)

// processesIn returns the /proc folders of the live processes that name a path under dir.
func processesIn(dir string) []string {
	all, _ := filepath.Glob("/proc/[0-9]*")
	return slices.DeleteFunc(all, func(proc string) bool {
		args, _ := os.ReadFile(proc + "/cmdline") // which is empty once it has ended
		return !strings.Contains(string(args), dir+"/")
	})
}

// sockets returns the inodes of the sockets that a process has open.
func sockets(proc string) map[string]bool {
	inodes := make(map[string]bool)
	fds, _ := filepath.Glob(proc + "/fd/*")
	for _, fd := range fds {
		target, _ := os.Readlink(fd)
		if inode, ok := strings.CutPrefix(target, "socket:["); ok {
			inodes[strings.TrimSuffix(inode, "]")] = true
		}
	}
	return inodes
}

// listeners returns the addresses on which a process listens, as the kernel writes them.
func listeners(t *testing.T, proc string) (addrs []string) {
	const listening = "0A"
	own := sockets(proc)
	for _, family := range []string{"tcp", "tcp6"} {
		table, _ := os.ReadFile(proc + "/net/" + family)
		for line := range strings.Lines(string(table)) {
			if f := strings.Fields(line); f[3] == listening && own[f[9]] {
				addrs = append(addrs, f[1])
			}
		}
	}
	if len(addrs) == 0 {
		t.Errorf("%s listens nowhere", proc)
	}
	return addrs
}

// It is not parallel, since it looks at the whole process.
func TestAClusterListensOnLoopbackAndLeavesNothingBehind(t *testing.T) {
	dir := t.TempDir()
	t.Setenv("TMPDIR", dir)
	goroutines, before := goleak.IgnoreCurrent(), sockets("/proc/self")

	var members []string
	t.Run("under every fault", func(t *testing.T) {
		c := etcdxtest.NewCluster(t, 3, etcdxtest.WithTLS(), etcdxtest.WithAuth())
		link := c.NewLink()
		kit.Watch(t, c.Client(), "key")
		kit.Watch(t, kit.Etcdx.Start(t, link.Config()), "key")
		c.Members()[0].Kill()
		c.Members()[0].Restart()
		c.Members()[1].Freeze()
		c.Members()[2].Isolate()
		link.Cut()

		if members = processesIn(dir); len(members) != 3 {
			t.Fatalf("the members are %v", members)
		}
		for _, proc := range append(members, "/proc/self") {
			for _, addr := range listeners(t, proc) {
				if !strings.HasPrefix(addr, "0100007F:") && !strings.HasPrefix(addr, "7F000001:") {
					t.Errorf("%s listens on %s", proc, addr)
				}
			}
		}
	})
	runInner(t, withFlags("--no-such-flag"))

	for _, proc := range members {
		if _, err := os.Stat(proc); err == nil {
			t.Errorf("%s is still there", proc)
		}
	}
	if left, err := os.ReadDir(dir); err != nil || len(left) > 0 {
		t.Errorf("the temporary folder holds %v (error: %v)", left, err)
	}
	goleak.VerifyNone(t, goroutines)
	for inode := range sockets("/proc/self") {
		if !before[inode] {
			t.Errorf("socket %s is still open", inode)
		}
	}
}

func TestNoMemberOutlivesATestBinaryThatIsKilled(t *testing.T) {
	const doomed = "ETCDX_TEST_DOOMED"
	if os.Getenv(doomed) != "" {
		etcdxtest.NewCluster(t, 2).Leader().Freeze()
		fmt.Println("started")
		_, _ = io.Copy(io.Discard, os.Stdin)
		return
	}
	t.Parallel()

	dir := t.TempDir()
	binary := exec.CommandContext(t.Context(), os.Args[0], "-test.run=^"+t.Name()+"$")
	binary.Env = append(binary.Environ(), doomed+"=1", "TMPDIR="+dir)
	kit.Check(t, kit.ErrOf(binary.StdinPipe()))
	stdout, err := binary.StdoutPipe()
	kit.Check(t, err)
	kit.Check(t, binary.Start())
	defer func() { _ = binary.Wait() }()
	said, _ := bufio.NewReader(stdout).ReadString('\n')
	members := processesIn(dir)
	kit.Check(t, binary.Process.Kill())
	if said != "started\n" || len(members) != 2 {
		t.Fatalf("the test binary said %q, and its members are %v", said, members)
	}

	kit.Eventually(t, func() error {
		if left := processesIn(dir); len(left) > 0 {
			return fmt.Errorf("%v are still there", left)
		}
		return nil
	})
}
