package cluster

import (
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"runtime"
	"slices"
	"strings"
	"syscall"

	"go.etcd.io/etcd/server/v3/etcdmain"
)

// childEnv marks a process that Main should turn into etcd.
const childEnv = "ETCDX_RUN_AS_ETCD"

var mainCalled bool

// Main must be the first call in main or TestMain. In a child that this package
// started, it runs etcd and never returns. Otherwise it returns at once.
func Main() {
	if os.Getenv(childEnv) != "" {
		etcdmain.Main(os.Args)
		os.Exit(0)
	}
	mainCalled = true
}

// BuiltIn reports whether the members are this very binary, and not ETCD_BIN.
func BuiltIn() bool { return os.Getenv("ETCD_BIN") == "" }

func etcdBinary() (string, error) {
	if bin := os.Getenv("ETCD_BIN"); bin != "" {
		return bin, nil
	}
	if !mainCalled {
		// The child would run the tests again, and start children of its own.
		return "", errors.New("cluster.Main was not called from main or TestMain")
	}
	return os.Executable()
}

func childEnviron() []string {
	// etcd reads every ETCD_ variable as a flag.
	env := slices.DeleteFunc(os.Environ(), func(v string) bool { return strings.HasPrefix(v, "ETCD_") })
	// Under -race the child is instrumented too, but etcd's races are not under test.
	return append(env, childEnv+"=1", "GORACE=report_bugs=0 halt_on_error=0 exitcode=0")
}

// A process is one run of etcd, or of strace.
type process struct {
	name   string
	cmd    *exec.Cmd
	exited chan struct{}
}

// spawn starts etcd, which Close will kill. Runs with one name share a log.
func (c *Cluster) spawn(name string, args []string) (*process, error) {
	bin, err := etcdBinary()
	if err != nil {
		return nil, err
	}
	return c.run(name, bin, args)
}

func (c *Cluster) run(name, bin string, args []string) (*process, error) {
	log, err := c.openLog(name)
	if err != nil {
		return nil, err
	}
	defer func() { _ = log.Close() }()

	p := &process{name: name, cmd: exec.Command(bin, args...), exited: make(chan struct{})}
	p.cmd.Env = childEnviron()
	p.cmd.Stdout, p.cmd.Stderr = log, log
	p.cmd.SysProcAttr = dieWithParent()

	started := make(chan error)
	go func() {
		// The death signal comes when the thread that forked exits, not the
		// process. Holding the thread keeps it alive for as long as the child.
		runtime.LockOSThread()
		defer runtime.UnlockOSThread()
		defer close(p.exited)
		err := p.cmd.Start()
		started <- err
		if err == nil {
			_ = p.cmd.Wait()
		}
	}()
	if err := <-started; err != nil {
		return nil, fmt.Errorf("starting %s: %w", name, err)
	}
	c.onClose(p.kill)
	return p, nil
}

func (p *process) pid() int { return p.cmd.Process.Pid }

// A signal fails only if the process has exited, and then there is nothing to do.

func (p *process) kill() {
	_ = p.cmd.Process.Kill()
	<-p.exited
}

func (p *process) freeze() {
	if p.cmd.Process.Signal(syscall.SIGSTOP) == nil {
		awaitStopped(p.pid())
	}
}

func (p *process) thaw() { p.signal(syscall.SIGCONT) }

func (p *process) signal(s syscall.Signal) { _ = p.cmd.Process.Signal(s) }

// await is Wait, but gives up as soon as the process exits.
func (p *process) await(condition func() error) error {
	var exit error
	err := Wait(patience, func() error {
		select {
		case <-p.exited:
			exit = fmt.Errorf("%s ended: %v", p.name, p.cmd.ProcessState)
			return nil
		default:
			return condition()
		}
	})
	if err != nil {
		return fmt.Errorf("waiting for %s: %w", p.name, err)
	}
	return exit
}

func (p *process) awaitListening(addr string) error {
	return p.await(func() error {
		conn, err := net.DialTimeout("tcp", addr, probeTimeout)
		if err != nil {
			return err
		}
		return conn.Close()
	})
}
