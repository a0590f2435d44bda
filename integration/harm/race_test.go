package harm

import (
	"context"
	"fmt"
	"sync"
	"testing"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/peer"

	"github.com/etcdx/etcdx"
	"github.com/etcdx/etcdx/integration/internal/cluster"
	"github.com/etcdx/etcdx/integration/internal/kit"
	"github.com/etcdx/etcdx/integration/internal/subject"
)

func TestTheCopiesOfAReadShareNothingAndThePeerIsTheWinner(t *testing.T) {
	kit.NeedsMembers(t)
	t.Parallel()
	type attempt struct {
		req   *pb.RangeRequest
		reply any
	}
	var attempts kit.Record[attempt]
	c := cluster.Start(t, cluster.Config{Size: 3})
	frozen := c.Followers()[0]
	cfg := kit.Through(c.ClientConfig(), frozen)
	intercept(&cfg, func(ctx context.Context, method string, req, reply any, cc *grpc.ClientConn, invoke grpc.UnaryInvoker, opts ...grpc.CallOption) error {
		if read, ok := req.(*pb.RangeRequest); ok && !etcdx.IsProbe(ctx) {
			attempts.Add(attempt{read, reply})
		}
		return invoke(ctx, method, req, reply, cc, opts...)
	})
	cli := subject.Start(t, cfg)
	kit.AwaitStates(t, cli, etcdx.MemberHealthy)

	// The client learns of the other members only once the reads are on their way.
	const reads = 9
	frozen.Freeze()
	var wg sync.WaitGroup
	for range reads {
		wg.Go(func() {
			var (
				from   peer.Peer
				header metadata.MD
			)
			req := &pb.RangeRequest{Key: []byte("a"), RangeEnd: []byte("b")}
			resp, err := pb.NewKVClient(cli.ActiveConnection()).Range(kit.Bounded(t), req, grpc.Peer(&from), grpc.Header(&header))
			if err != nil {
				t.Error(err)
				return
			}
			if winner := c.Member(resp.Header.MemberId).Proxy.Addr(); fmt.Sprint(from.Addr) != winner {
				t.Errorf("%s answered, but grpc.Peer names %v", winner, from.Addr)
			}
			if len(header.Get("content-type")) == 0 {
				t.Errorf("grpc.Header has %v, which is not from a reply", header)
			}
		})
	}
	kit.Eventually(t, func() error {
		if n := len(attempts.All()); n < reads {
			return fmt.Errorf("%d of %d reads have begun", n, reads)
		}
		return nil
	})
	cli.SetEndpoints(c.Endpoints()...)
	wg.Wait()

	all := attempts.All()
	if len(all) == reads {
		t.Fatal("no read was copied")
	}
	requests, replies := make(map[*pb.RangeRequest]bool), make(map[any]bool)
	for _, a := range all {
		requests[a.req], replies[a.reply] = true, true
	}
	if len(requests) < len(all) || len(replies) < len(all) {
		t.Errorf("%d attempts had only %d requests and %d replies among them", len(all), len(requests), len(replies))
	}
}
