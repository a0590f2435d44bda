package recipe_test

import (
	"bufio"
	"os"
	"os/exec"
	"strings"
	"testing"
)

// An etcdctl is a running command of the real program.
type etcdctl struct {
	e       *env
	process *os.Process
	lines   chan string
}

func (e *env) startEtcdctl(args ...string) *etcdctl {
	e.Helper()
	path, err := exec.LookPath("etcdctl")
	if err != nil {
		e.Skip(err)
	}
	cmd := exec.CommandContext(e.ctx, path, append([]string{"--endpoints", e.cluster.Members[0].DirectEndpoint()}, args...)...)
	cmd.Env, cmd.Stderr = []string{"ETCDCTL_API=3"}, e.Output()
	out, err := cmd.StdoutPipe()
	e.check(err)
	e.check(cmd.Start())
	ctl := &etcdctl{e, cmd.Process, make(chan string, 100)}
	go func() {
		defer close(ctl.lines)
		for lines := bufio.NewScanner(out); lines.Scan(); {
			ctl.lines <- lines.Text()
		}
	}()
	e.Cleanup(func() {
		for range ctl.lines { // the test's context has ended, which kills it
		}
		_ = cmd.Wait()
	})
	return ctl
}

// wantKey waits for a candidate's key, which etcdctl prints when it has won.
func (c *etcdctl) wantKey() {
	c.e.Helper()
	if line := receive(c.e, c.lines, "etcdctl to print a key"); !strings.HasPrefix(line, c.e.name+"/") {
		c.e.Fatalf("etcdctl printed %q", line)
	}
}

func (c *etcdctl) wantLeader(value string) {
	c.e.Helper()
	c.wantKey()
	if line := receive(c.e, c.lines, "etcdctl to print a value"); line != value {
		c.e.Fatalf("etcdctl says that %q leads, want %q", line, value)
	}
}

func (c *etcdctl) wantSilence() {
	c.e.Helper()
	if len(c.lines) > 0 {
		c.e.Fatalf("etcdctl printed %q out of turn", <-c.lines)
	}
}

func TestLockSharesAQueueWithEtcdctl(t *testing.T) {
	e := onShared(t)
	cli := e.newClient()
	first := e.lock(cli, e.name, longTTL)
	second := e.startEtcdctl("lock", "--ttl", "600", e.name)
	e.awaitKeys(e.name, 2)
	third := e.queueForLock(e.ctx, cli)
	e.awaitKeys(e.name, 3)
	e.wantNoWin(third, windDown)
	second.wantSilence()

	e.check(first.Resign(e.ctx))
	second.wantKey()
	e.wantNoWin(third, windDown)
	e.check(second.process.Signal(os.Interrupt))
	e.check(e.awaitWin(third).Resign(e.ctx))
	e.wantNoKeys(e.name)
}

func TestCampaignAndLeadersShareAQueueWithEtcdctl(t *testing.T) {
	e := onShared(t)
	cli := e.newClient()
	first := e.lead(cli, longTTL)
	ours, theirs := e.observe(cli), e.startEtcdctl("elect", "--listen", e.name)
	ours.want("leader")
	theirs.wantLeader("leader")

	second := e.startEtcdctl("elect", e.name, "etcdctl")
	e.awaitQueue("leader", "etcdctl")
	third := e.campaign(e.ctx, cli, "third", longTTL)
	e.awaitQueue("leader", "etcdctl", "third")
	e.wantNoWin(third, windDown)
	second.wantSilence()

	e.check(first.Resign(e.ctx))
	second.wantLeader("etcdctl")
	ours.want("etcdctl")
	theirs.wantLeader("etcdctl")
	e.wantNoWin(third, windDown)

	e.check(second.process.Signal(os.Interrupt))
	e.awaitWin(third)
	ours.want("third")
	theirs.wantLeader("third")
}

func TestTryLockSharesAQueueWithEtcdctl(t *testing.T) {
	e := onShared(t)
	cli := e.newClient()
	first := e.startEtcdctl("lock", "--ttl", "600", e.name)
	first.wantKey()
	e.wantLocked(cli)
	e.check(first.process.Signal(os.Interrupt))
	e.awaitKeys(e.name, 0)

	term := e.tryLock(cli)
	second := e.startEtcdctl("lock", "--ttl", "600", e.name)
	e.awaitKeys(e.name, 2)
	second.wantSilence()
	e.check(term.Resign(e.ctx))
	second.wantKey()
}
