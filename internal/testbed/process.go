package testbed

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"slices"
	"strings"

	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc/connectivity"

	"github.com/etcdx/etcdx/internal/testbed/child"
)

// A Process is one run of a program that belongs to a cluster.
type Process struct {
	*child.Process
	name    string
	cluster *Cluster
	logFrom int // where this run begins in the log
}

// RunEtcd is Run for the cluster's etcd binary.
func (c *Cluster) RunEtcd(name string, args []string) (*Process, error) {
	return c.Run(name, c.etcd, args)
}

// Run starts a program, which Close will kill. Runs with one name share a log.
func (c *Cluster) Run(name, bin string, args []string) (*Process, error) {
	log, err := c.openLog(name)
	if err != nil {
		return nil, err
	}
	defer func() { _ = log.Close() }()
	earlier, err := log.Stat()
	if err != nil {
		return nil, err
	}

	cmd := exec.Command(bin, args...)
	cmd.Env = slices.DeleteFunc(os.Environ(), configuresEtcd)
	cmd.Stdout, cmd.Stderr = log, log
	p, err := child.Start(cmd)
	if err != nil {
		return nil, fmt.Errorf("starting %s: %w", name, err)
	}
	c.OnClose(p.Kill)
	return &Process{Process: p, name: name, cluster: c, logFrom: int(earlier.Size())}, nil
}

// configuresEtcd reports whether etcd would read an environment variable as a flag.
func configuresEtcd(variable string) bool {
	return strings.HasPrefix(variable, "ETCD_") && !strings.HasPrefix(variable, "ETCD_UNSUPPORTED_ARCH=")
}

// Log returns what this run has logged so far.
func (p *Process) Log() (string, error) {
	log, err := p.cluster.readLog(p.name)
	if err != nil {
		return "", err
	}
	return log[p.logFrom:], nil
}

// Err returns nil while the process runs, and then how it ended and what it gave as the reason.
func (p *Process) Err() error {
	if !p.Exited() {
		return nil
	}
	log, _ := p.Log() // the status is worth having without it
	return fmt.Errorf("%s ended with %w, and said %q", p.name, cmp.Or(p.Wait(), errors.New("exit status 0")), complaint(log))
}

// Await polls condition until it returns nil. It gives up as soon as the process exits.
func (p *Process) Await(condition func() error) error {
	var exit error
	err := Wait(p.cluster.patience(), func() error {
		if exit = p.Err(); exit != nil {
			return nil
		}
		return condition()
	})
	if err != nil {
		return fmt.Errorf("waiting for %s: %w", p.name, err)
	}
	return exit
}

// AwaitListening waits until the process accepts connections at addr.
func (p *Process) AwaitListening(addr string) error {
	return p.Await(func() error {
		conn, err := net.DialTimeout("tcp", addr, probeTimeout)
		if err != nil {
			return err
		}
		return conn.Close()
	})
}

// AwaitServing waits until the process answers gRPC at url, and returns a client from Dial.
// A member listens long before that, but answers only once it has joined its cluster.
func (p *Process) AwaitServing(url string) (*clientv3.Client, error) {
	client, err := p.cluster.Dial([]string{url})
	if err != nil {
		return nil, err
	}
	conn := client.ActiveConnection()
	conn.Connect()
	return client, p.Await(func() error {
		if state := conn.GetState(); state != connectivity.Ready {
			return fmt.Errorf("connection to %s is %v", url, state)
		}
		return nil
	})
}
