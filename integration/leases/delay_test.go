package leases

import (
	"context"
	"fmt"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc"

	"github.com/etcdx/etcdx/integration/internal/cluster"
	"github.com/etcdx/etcdx/integration/internal/kit"
	"github.com/etcdx/etcdx/integration/internal/subject"
)

func TestALeaseSurvivesAPauseOfItsOnlyMember(t *testing.T) {
	kit.SkipBehindProxy(t, "renews on its own schedule")
	kit.WithAndWithoutAuth(t, cluster.Config{}, func(t *testing.T, c *cluster.Fixture) {
		cli := subject.Start(t, c.ClientConfig())
		_, lease := kit.Hold(t.Context(), t, cli, 10)
		paused := time.Now()
		c.Members[0].Freeze()
		time.Sleep(6 * time.Second)
		c.Members[0].Thaw()
		kit.ExpectKept(t, paused, lease)
	})
}

func TestManyKeepAliveOnceCallsOnAPausedMemberTakeNoMoreStreams(t *testing.T) {
	kit.SkipBehindProxy(t, "has streams of its own")
	kit.WithAndWithoutAuth(t, cluster.Config{}, func(t *testing.T, c *cluster.Fixture) {
		var started, open atomic.Int32
		cfg := c.ClientConfig()
		cfg.DialOptions = append(cfg.DialOptions, grpc.WithChainStreamInterceptor(
			func(ctx context.Context, desc *grpc.StreamDesc, cc *grpc.ClientConn, method string, streamer grpc.Streamer, opts ...grpc.CallOption) (grpc.ClientStream, error) {
				if method == pb.Lease_LeaseKeepAlive_FullMethodName {
					started.Add(1)
					open.Add(1)
					opts = append(opts, grpc.OnFinish(func(error) { open.Add(-1) }))
				}
				return streamer(ctx, desc, cc, method, opts...)
			}))
		cli := subject.Start(t, cfg)
		grant, err := cli.Grant(kit.Bounded(t), 60)
		kit.Check(t, err)

		const calls = 200
		renew := func(ctx context.Context, wantErr bool) {
			var wg sync.WaitGroup
			for range calls {
				wg.Go(func() {
					if _, err := cli.KeepAliveOnce(ctx, grant.ID); (err != nil) != wantErr {
						t.Errorf("KeepAliveOnce returned %v", err)
					}
				})
			}
			wg.Wait()
			t.Logf("%d calls took %d streams", calls, started.Load())
			if n := started.Swap(0); n > calls {
				t.Errorf("%d calls took %d streams", calls, n)
			}
			// This is less than a stream that was being read to its end would stay.
			kit.Check(t, cluster.Wait(3*time.Second, func() error {
				if n := open.Load(); n > 0 {
					return fmt.Errorf("%d streams are still open", n)
				}
				return nil
			}))
		}
		c.Members[0].Freeze()
		short, cancel := context.WithTimeout(t.Context(), 2500*time.Millisecond)
		defer cancel()
		renew(short, true)
		thaw := time.AfterFunc(3*time.Second, c.Members[0].Thaw)
		defer thaw.Stop()
		renew(kit.Bounded(t), false)
	})
}
