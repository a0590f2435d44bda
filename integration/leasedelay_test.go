package integration

import (
	"context"
	"fmt"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"

	"github.com/etcdx/etcdx/integration/internal/cluster"
	"github.com/etcdx/etcdx/integration/internal/proxy"
	"github.com/etcdx/etcdx/integration/internal/subject"
)

func TestLeasesSurviveARoundTripOfOverHalfTheirTTL(t *testing.T) {
	cluster.Long(t)
	skipBehindProxy(t, "adds a wait of its own to the round trip")
	withAndWithoutAuth(t, cluster.Config{}, func(t *testing.T, c *cluster.Fixture) {
		cli := subject.Start(t, c.ClientConfig())
		var leases []renewals
		for range 20 {
			_, lease := hold(t.Context(), t, cli, 10)
			leases = append(leases, lease)
			time.Sleep(10 * time.Second / 3 / 20) // to spread them over the renewal cycle
		}
		// With one renewal at a time, the second answer would come after 10.6 s.
		eachFront(c, func(p *proxy.Proxy) { p.Delay(5300 * time.Millisecond / 2) })
		expectKept(t, time.Now().Add(8*time.Second), leases...)
	})
}

func TestANewLeaseSurvivesARoundTripOfOverHalfItsTTL(t *testing.T) {
	cluster.Long(t)
	skipBehindProxy(t, "adds a wait of its own to the round trip")
	withAndWithoutAuth(t, cluster.Config{}, func(t *testing.T, c *cluster.Fixture) {
		cli := subject.Start(t, c.ClientConfig())
		hold(t.Context(), t, cli, 60) // so that the connection and the stream are open
		eachFront(c, func(p *proxy.Proxy) { p.Delay(3100 * time.Millisecond / 2) })
		_, lease := hold(t.Context(), t, cli, 6)
		expectKept(t, time.Now().Add(6*time.Second), lease)
	})
}

func TestAChannelClosesFirstAlthoughADeposedLeaderRenewsItsLease(t *testing.T) {
	cluster.Long(t)
	needsMembers(t)
	t.Parallel()
	for name, tc := range map[string]struct {
		ttl    int64
		frozen time.Duration
		rejoin bool
	}{
		"renewals wait for it to wake": {ttl: 21, frozen: 18500 * time.Millisecond, rejoin: true},
		"it wakes between renewals":    {ttl: 15, frozen: 4700 * time.Millisecond},
	} {
		t.Run(name, func(t *testing.T) {
			withAndWithoutAuth(t, cluster.Config{Size: 3}, func(t *testing.T, c *cluster.Fixture) {
				leader, other := c.Leader(), c.Followers()[0]
				cli, _ := startOn(t, c, leader, c.ClientConfig())
				first, lease := hold(t.Context(), t, cli, tc.ttl)
				_, err := other.Client().Put(bounded(t), "key", "", clientv3.WithLease(first.ID))
				check(t, err)
				leader.Freeze()
				leader.Isolate()
				frozen := time.Now()
				freed, _ := confirmedWatch(t.Context(), t, other.Client())

				time.Sleep(tc.frozen - time.Since(frozen))
				leader.Thaw()
				if tc.rejoin {
					time.Sleep(700 * time.Millisecond)
					leader.Rejoin()
				}
				// The lease may be kept instead, if a renewal reaches the new leader in time.
				select {
				case resp := <-freed:
					check(t, resp.Err())
					if !isClosed(lease) {
						t.Error("the lease was freed while its holder still believed in it")
					}
				case <-time.After(time.Until(frozen.Add(time.Duration(tc.ttl+7) * time.Second))):
					if !tc.rejoin {
						t.Error("the lease was never freed")
					}
				}
			})
		})
	}
}

func TestALeaseSurvivesAPauseOfItsOnlyMember(t *testing.T) {
	skipBehindProxy(t, "renews on its own schedule")
	withAndWithoutAuth(t, cluster.Config{}, func(t *testing.T, c *cluster.Fixture) {
		cli := subject.Start(t, c.ClientConfig())
		_, lease := hold(t.Context(), t, cli, 7)
		paused := time.Now()
		c.Members[0].Freeze()
		time.Sleep(4500 * time.Millisecond)
		c.Members[0].Thaw()
		expectKept(t, paused, lease)
	})
}

func TestManyKeepAliveOnceCallsOnAPausedMemberTakeFewMoreStreams(t *testing.T) {
	skipBehindProxy(t, "has streams of its own")
	withAndWithoutAuth(t, cluster.Config{}, func(t *testing.T, c *cluster.Fixture) {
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
		grant, err := cli.Grant(bounded(t), 60)
		check(t, err)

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
			if n := started.Swap(0); n > calls+10 {
				t.Errorf("%d calls took %d streams", calls, n)
			}
			// This is less than a stream that was being read to its end would stay.
			check(t, cluster.Wait(3*time.Second, func() error {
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
		renew(bounded(t), false)
	})
}
