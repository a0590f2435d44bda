package etcdx

import (
	"context"
	"errors"
	"net"
	"testing"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
	"google.golang.org/grpc"

	"github.com/etcdx/etcdx/internal/etcdtest"
	"github.com/etcdx/etcdx/internal/stream"
)

// withNoRenewals runs test on synctest's clock, with a client whose unary calls
// take a second and succeed, and whose streams never open.
func withNoRenewals(t *testing.T, dialTimeout time.Duration, test func(*testing.T, *clientv3.Client)) {
	answer := func(_ context.Context, _ string, req, reply any, _ *grpc.ClientConn, _ grpc.UnaryInvoker, _ ...grpc.CallOption) error {
		time.Sleep(time.Second)
		if resp, ok := reply.(*pb.LeaseGrantResponse); ok {
			resp.ID, resp.TTL = 1, req.(*pb.LeaseGrantRequest).TTL
		}
		return nil
	}
	hang := func(ctx context.Context, _ string) (net.Conn, error) {
		<-ctx.Done()
		return nil, ctx.Err()
	}
	etcdtest.OnFakeClock(t, func(t *testing.T) {
		cli, err := New(clientv3.Config{
			Endpoints:   []string{"127.0.0.1:2379"},
			DialTimeout: dialTimeout,
			Logger:      zap.NewNop(),
			DialOptions: []grpc.DialOption{grpc.WithContextDialer(hang), grpc.WithChainUnaryInterceptor(answer)},
		}, WithLazyDial(), WithHealthInterval(0))
		if err != nil {
			t.Fatal(err)
		}
		defer func() { _ = cli.Close() }()
		test(t, cli)
	})
}

func TestTheFirstWaitEndsWithTheGrantsTTLOrElseAsClientv3s(t *testing.T) {
	for name, tc := range map[string]struct {
		dialTimeout time.Duration
		id          clientv3.LeaseID // 1 is the one that is granted
		want        time.Duration    // from the sending of the Grant, which takes 1 s
	}{
		"granted here":   {id: 1, want: 60 * time.Second},
		"no DialTimeout": {id: 2, want: 6 * time.Second},
		"a DialTimeout":  {id: 2, dialTimeout: 2 * time.Second, want: 4 * time.Second},
	} {
		t.Run(name, func(t *testing.T) {
			withNoRenewals(t, tc.dialTimeout, func(t *testing.T, cli *clientv3.Client) {
				sent := time.Now()
				if _, err := cli.Grant(t.Context(), 60); err != nil {
					t.Fatal(err)
				}
				ch, err := cli.KeepAlive(t.Context(), tc.id)
				if _, open := <-ch; open || err != nil {
					t.Fatalf("got %v, and a renewal: %t", err, open)
				}
				if took := time.Since(sent); took > tc.want || took < tc.want-150*time.Millisecond {
					t.Errorf("the channel closed after %v, want %v or a little less", took, tc.want)
				}
			})
		})
	}
}

func TestARevokeByThisClientEndsTheLeaseAtOnce(t *testing.T) {
	withNoRenewals(t, 0, func(t *testing.T, cli *clientv3.Client) {
		grant, err := cli.Grant(t.Context(), 60)
		if err != nil {
			t.Fatal(err)
		}
		ctx, slot := stream.WithCauseSlot(t.Context())
		ch, err := cli.KeepAlive(ctx, grant.ID)
		if err != nil {
			t.Fatal(err)
		}
		if _, err := NewLease(cli).Revoke(t.Context(), grant.ID); err != nil {
			t.Fatal(err)
		}
		revoked := time.Now()
		<-ch
		if waited := time.Since(revoked); waited > 0 || !errors.Is(slot.Get(), rpctypes.ErrLeaseNotFound) {
			t.Errorf("the channel closed %v later, with %v", waited, slot.Get())
		}
		// With the Grant's deadline forgotten, KeepAlive does not block after it.
		time.Sleep(61 * time.Second)
		began := time.Now()
		if _, err := cli.KeepAlive(ctx, grant.ID); err != nil || time.Since(began) > 0 {
			t.Errorf("the lease's deadline is still known: got %v after %v", err, time.Since(began))
		}
	})
}
