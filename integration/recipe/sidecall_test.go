package recipe_test

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc/metadata"

	"github.com/etcdx/etcdx"
	"github.com/etcdx/etcdx/integration/internal/cluster"
	"github.com/etcdx/etcdx/integration/internal/kit"
	"github.com/etcdx/etcdx/recipe"
)

// recordRanges records the reads from now on of keys under prefix.
func (c *client) recordRanges(prefix string) *kit.Record[*pb.RangeRequest] {
	var reads kit.Record[*pb.RangeRequest]
	c.setHook(func(_ context.Context, req any, send func() error) error {
		if r, ok := req.(*pb.RangeRequest); ok && strings.HasPrefix(string(r.Key), prefix) {
			reads.Add(r)
		}
		return send()
	})
	return &reads
}

// loadingValues returns the reads for which etcd loads the values of a range.
func loadingValues(reads []*pb.RangeRequest) []*pb.RangeRequest {
	return slices.DeleteFunc(reads, func(r *pb.RangeRequest) bool { return r.CountOnly || r.KeysOnly || len(r.RangeEnd) == 0 })
}

func TestAnOutageHasEtcdLoadNoRangeOfValues(t *testing.T) {
	t.Parallel()
	for name, restart := range map[string]bool{"of the link": false, "with a restart": true} {
		t.Run(name, func(t *testing.T) {
			e, c := onOwn(t, cluster.Config{})
			e.fill(e.name, 600, "value")
			cli := e.newClient()
			r := e.newReader(e.ctx, cli, e.name)
			r.next()
			r.readTo(e.put(e.name+"watched", ""))
			reads := cli.recordRanges(e.name)

			cli.cutOff()
			r.wantOutage()
			if restart {
				c.Members[0].Kill()
				c.Restart(c.Members[0])
				c.Leader()
			}
			cli.reconnect()
			if u := r.next(); u.Listed || len(u.Events) > 0 {
				t.Fatalf("got %+v, want an empty update", u)
			}
			if loads := loadingValues(reads.All()); len(loads) > 0 {
				t.Errorf("etcd was asked for %v", loads)
			}
			// Servers before 3.7 load the values for these too.
			scans := slices.ContainsFunc(reads.All(), func(r *pb.RangeRequest) bool { return r.KeysOnly })
			if scans && !restart && !cluster.ThroughGRPCProxy() {
				t.Errorf("with no sign of a restore, etcd was asked for %v", reads.All())
			}
		})
	}
}

type traceKey struct{}

func TestWhatAReaderAsksAfterItsListingIsAProbeOutsideItsTrace(t *testing.T) {
	e := onShared(t)
	e.put(e.name+"a", "")
	cli := e.newClient()
	traced := metadata.AppendToOutgoingContext(context.WithValue(e.ctx, traceKey{}, "a span"), "traceparent", "a span", "tenant", "a")
	r := e.newReader(traced, cli, e.name)
	r.next()
	var faults kit.Record[string]
	checked := make(chan struct{})
	sawCheck := sync.OnceFunc(func() { close(checked) })
	cli.setHook(func(ctx context.Context, req any, send func() error) error {
		r, isRange := req.(*pb.RangeRequest)
		if !etcdx.IsProbe(ctx) || isRange && ctx.Value(traceKey{}) != nil {
			faults.Add(fmt.Sprintf("%v has IsProbe=%t, and the trace %v", req, etcdx.IsProbe(ctx), ctx.Value(traceKey{})))
		}
		if isRange && strings.HasPrefix(string(r.Key), e.name) {
			if md, _ := metadata.FromOutgoingContext(ctx); len(md["traceparent"]) > 0 || len(md["tenant"]) != 1 {
				faults.Add(fmt.Sprintf("%v has the metadata %v", req, md))
			}
			sawCheck()
		}
		return send()
	})
	cli.cutOff()
	r.wantOutage()
	cli.reconnect()
	r.next()
	receive(e, checked, "a check of the copy")
	if got := faults.All(); len(got) > 0 {
		t.Fatal(got)
	}
}

func TestAFreeLockAndItsReleaseTakeThreeCalls(t *testing.T) {
	e := onShared(t)
	cli := e.newClient()
	// A loaded machine can have a call sent twice.
	e.eventually(func() error {
		var calls kit.Record[string]
		cli.setHook(func(ctx context.Context, req any, send func() error) error {
			if !etcdx.IsProbe(ctx) {
				calls.Add(fmt.Sprintf("%T", req))
			}
			return send()
		})
		term, err := recipe.Lock(e.ctx, cli.Client, e.name, longTTL)
		e.check(err)
		e.check(term.Resign(e.ctx))
		if got := calls.All(); len(got) != 3 {
			return fmt.Errorf("the calls were %v", got)
		}
		return nil
	})
}

// The test is not parallel, because a member that answers late is probed more often.
func TestAClientAtRestSharesOneQuorumReadAmongProbesLeasesAndReaders(t *testing.T) {
	kit.SkipBehindProxy(t, "renews on its own schedule")
	cluster.Long(t)
	c := cluster.Start(t, cluster.Config{})
	e := newEnv(t, c.Cluster)
	cli := e.newClient()
	e.register(cli, e.name+"service", "", 10*time.Second)
	e.startMirror(cli)

	const rest, limit = 10 * time.Second, 6 // one read every 2 s
	cluster.Eventually(t, time.Minute, func() error {
		reads := kit.CountRequests(t, "Range", c.Members...)
		time.Sleep(rest)
		n := reads.Total()
		if t.Logf("%d reads in %v", n, rest); n > limit {
			return fmt.Errorf("want at most %d reads", limit)
		}
		return nil
	})
}
