package leases

import (
	"context"
	"fmt"
	"sync/atomic"
	"testing"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/etcdx/etcdx/integration/internal/cluster"
	"github.com/etcdx/etcdx/integration/internal/kit"
	"github.com/etcdx/etcdx/integration/internal/subject"
)

// limitReads returns cfg with a limiter, which rejects a lease's quorum read if reject says so.
func limitReads(cfg clientv3.Config, reject func() bool) clientv3.Config {
	cfg.DialOptions = append(cfg.DialOptions, grpc.WithChainStreamInterceptor(
		func(ctx context.Context, desc *grpc.StreamDesc, cc *grpc.ClientConn, method string, streamer grpc.Streamer, opts ...grpc.CallOption) (grpc.ClientStream, error) {
			if method == pb.KV_Range_FullMethodName && reject() {
				return nil, status.Error(codes.ResourceExhausted, "slow down")
			}
			return streamer(ctx, desc, cc, method, opts...)
		}))
	return cfg
}

// The deposed leader wakes, and acknowledges until it steps down. One holder's limiter
// then rejects a single read.
func TestAChannelClosesFirstAtAnyElectionTimeoutThoughAReadIsRejected(t *testing.T) {
	long(t)
	for _, election := range []time.Duration{500 * time.Millisecond, time.Second, 5 * time.Second} {
		t.Run(fmt.Sprint(election), func(t *testing.T) {
			t.Parallel()
			c := cluster.Start(t, cluster.Config{Size: 3, ElectionTimeout: election})
			p := planCoup(c)
			var full atomic.Bool
			cfg := limitReads(kit.Through(c.ClientConfig(), p.leader), func() bool { return full.Swap(false) })
			h := hold(t, subject.Start(t, cfg), deposedTTL)
			freed := p.attach(t, h.id)
			p.begin()
			time.AfterFunc(lateWake-time.Second, func() { full.Store(true) })
			p.wakeAt(lateWake)
			expectClosedFirst(t, h, freed)
		})
	}
}

func TestLeasesAreKeptWhileALimiterRejectsEveryRead(t *testing.T) {
	long(t)
	c := startServer(t, cluster.Config{})
	cli := subject.Start(t, limitReads(c.ClientConfig(), func() bool { return true }))
	c.expectKept(t, 10*time.Second, holdSpread(t, cli, 5, 4)...)
}
