// Command demo shows clientv3 and etcdx side by side on a real cluster of three
// members, with TLS and auth. It exits with status 1 if etcdx fails a step.
package main

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"os/signal"
	"syscall"
	"time"

	"github.com/etcdx/etcdx/integration/internal/cluster"
	"github.com/etcdx/etcdx/internal/testbed/certs"
)

// stepLimit is reached only by a step that hangs.
const stepLimit = 30 * time.Second

// serverCert leaves out localhost, for the step that dials it.
var serverCert = certs.Spec{DNSNames: []string{"etcd.example"}, IPs: []net.IP{net.IPv4(127, 0, 0, 1)}}

// A step shows one situation. It returns an error if it could not bring that
// about, and leaves it to the rows that it shows to say how etcdx did.
type step struct {
	title string
	run   func(*demo, context.Context) error
}

var steps = []step{
	{"An error's code", (*demo).errorCode},
	{"A certificate with the wrong SAN", (*demo).wrongSAN},
	{"A stale port", (*demo).stalePort},
	{"A watch at a compacted revision", (*demo).compactedWatch},
	{"Calls while the leader hangs", (*demo).leaderFrozenUnderLoad},
	{"A watch and a lease while the leader is killed", (*demo).leaderKilled},
}

type demo struct {
	cluster *cluster.Cluster
	screen  *screen
}

func main() {
	signal.Ignore(syscall.SIGPIPE) // or "demo | head" would leave files behind
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	err := run(ctx, newScreen(os.Stdout))
	stop()
	if err != nil {
		fmt.Fprintln(os.Stderr, "\ndemo:", err)
		os.Exit(1)
	}
}

func run(ctx context.Context, screen *screen) error {
	began := time.Now()
	screen.line("Starting three etcd members with TLS and auth...")
	c, err := cluster.New(cluster.Config{Size: 3, ServerCert: &serverCert, Auth: true})
	if err != nil {
		return errors.Join(context.Cause(ctx), err)
	}
	defer c.Close()
	screen.line(fmt.Sprintf("etcd %v is up. Everything below is a live result.", c.Version))

	d := &demo{cluster: c, screen: screen}
	for i, s := range steps {
		screen.heading(fmt.Sprintf("%d. %s", i+1, s.title))
		stepCtx, cancel := context.WithTimeout(ctx, stepLimit)
		err := s.run(d, stepCtx)
		cancel()
		if ctx.Err() != nil {
			return context.Cause(ctx)
		}
		if err != nil {
			return fmt.Errorf("step %d: %w", i+1, err)
		}
	}
	if screen.failures > 0 {
		return fmt.Errorf("etcdx failed %d of the checks above", screen.failures)
	}
	screen.line(fmt.Sprintf("\netcdx passed all %d steps, in %s.", len(steps), since(began)))
	return nil
}

func since(t time.Time) string {
	d := time.Since(t)
	if d < time.Second {
		return fmt.Sprintf("%d ms", max(d.Milliseconds(), 1))
	}
	return fmt.Sprintf("%.1f s", d.Seconds())
}
