package calls

import (
	"context"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/stats"

	"github.com/etcdx/etcdx/integration/internal/kit"
)

// A departure is a call, a probe or a stream that has left a client.
type departure struct {
	method string
	at     time.Time
}

// A departures is a stats handler that notes all that leaves a client.
type departures struct{ kit.Record[departure] }

// noteDepartures returns the record of the clients that are made from cfg.
func noteDepartures(cfg *clientv3.Config) *departures {
	d := new(departures)
	cfg.DialOptions = append(cfg.DialOptions, grpc.WithStatsHandler(d))
	return d
}

func (*departures) TagRPC(ctx context.Context, _ *stats.RPCTagInfo) context.Context   { return ctx }
func (*departures) TagConn(ctx context.Context, _ *stats.ConnTagInfo) context.Context { return ctx }
func (*departures) HandleConn(context.Context, stats.ConnStats)                       {}

func (d *departures) HandleRPC(_ context.Context, s stats.RPCStats) {
	if out, ok := s.(*stats.OutHeader); ok {
		d.Add(departure{out.FullMethod, time.Now()})
	}
}

// count returns how many requests have left.
func (d *departures) count() int { return len(d.All()) }

// of returns when each request of one method left.
func (d *departures) of(method string) (times []time.Time) {
	for _, sent := range d.All() {
		if sent.method == method {
			times = append(times, sent.at)
		}
	}
	return times
}
