package cluster

import (
	"fmt"
	"log"
	"net"
	"os"
	"os/exec"
	"slices"
	"strings"

	"github.com/etcdx/etcdx/internal/testbed/child"
	"github.com/etcdx/etcdx/internal/testbed/program"
)

// BuiltIn reports whether the members run the release that matches clientv3, and not ETCD_BIN.
func BuiltIn() bool { return os.Getenv("ETCD_BIN") == "" }

func childEnviron() []string {
	// etcd reads every ETCD_ variable as a flag.
	return slices.DeleteFunc(os.Environ(), func(v string) bool { return strings.HasPrefix(v, "ETCD_") })
}

// A process is one run of etcd, or of strace.
type process struct {
	*child.Process
	name string
}

// spawn starts etcd, which Close will kill. Runs with one name share a log.
func (c *Cluster) spawn(name string, args []string) (*process, error) {
	bin, err := program.Etcd(log.Printf)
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

	cmd := exec.Command(bin, args...)
	cmd.Env = childEnviron()
	cmd.Stdout, cmd.Stderr = log, log
	p, err := child.Start(cmd)
	if err != nil {
		return nil, fmt.Errorf("starting %s: %w", name, err)
	}
	c.onClose(p.Kill)
	return &process{p, name}, nil
}

// await is Wait, but gives up as soon as the process exits.
func (p *process) await(condition func() error) error {
	var exit error
	err := Wait(patience, func() error {
		if p.Exited() {
			exit = fmt.Errorf("%s ended: %w", p.name, p.Wait())
			return nil
		}
		return condition()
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

// Main does nothing, and need not be called.
func Main() {}
