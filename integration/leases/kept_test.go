package leases

import (
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"strings"
	"sync"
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
	"github.com/etcdx/etcdx/integration/internal/proxy"
	"github.com/etcdx/etcdx/integration/internal/subject"
)

// This test starves the whole process, so it runs alone, and past the harness's proxies.
func TestLeasesAreKeptInAStarvedProcess(t *testing.T) {
	cluster.Long(t)
	c := cluster.Start(t, cluster.Config{})
	cfg := c.ClientConfig()
	cfg.Endpoints = []string{c.Members[0].DirectEndpoint()}
	leases := holdSpread(t, subject.Start(t, cfg), 20, 5)

	stop := kit.Starve(40)
	time.Sleep(15 * time.Second)
	stop()
	if n := countClosed(leases); n > 0 {
		t.Fatalf("%d of %d channels were closed", n, len(leases))
	}
	expectAlive(t, c, leases)
}

func TestLeasesAreKeptBesideReadsThatFillTheLink(t *testing.T) {
	long(t)
	c := startServer(t, cluster.Config{})
	kit.Check(t, kit.ErrOf(c.Admin().Put(kit.Bounded(t), "large", strings.Repeat("x", 1e6))))
	cli := subject.Start(t, c.ClientConfig())
	leases := holdSpread(t, cli, 20, 5)
	c.Members[0].Proxy.Throttle(1e6)

	ctx, stop := context.WithCancel(t.Context())
	var readers sync.WaitGroup
	defer readers.Wait()
	defer stop()
	for range 3 {
		readers.Go(func() {
			for ctx.Err() == nil {
				_, _ = cli.Get(ctx, "large")
			}
		})
	}
	c.expectKept(t, 20*time.Second, leases...)
}

func TestShortLeasesAreKeptThroughGRPCProxy(t *testing.T) {
	long(t)
	c := startServer(t, cluster.Config{})
	cfg := logged(t, c.ClientConfig())
	cfg.Endpoints = []string{c.StartGRPCProxy().Endpoint()}
	var leases []held
	for _, n := range []int{1, 20, 100} {
		leases = append(leases, holdSpread(t, subject.Start(t, cfg), n, 3)...)
	}
	c.expectKept(t, 25*time.Second, leases...)
}

// holdReplies returns cfg with all that the client reads held back while gate is locked.
func holdReplies(cfg clientv3.Config, gate *sync.RWMutex) clientv3.Config {
	cfg.DialOptions = append(cfg.DialOptions, grpc.WithContextDialer(func(ctx context.Context, addr string) (net.Conn, error) {
		conn, err := new(net.Dialer).DialContext(ctx, "tcp", addr)
		return gatedConn{conn, gate}, err
	}))
	return cfg
}

type gatedConn struct {
	net.Conn
	gate *sync.RWMutex
}

func (c gatedConn) Read(p []byte) (int, error) {
	n, err := c.Conn.Read(p)
	c.gate.RLock()
	defer c.gate.RUnlock()
	return n, err
}

// Beyond two thirds of the TTL, closing is the price of never closing late. A stall of the
// machine may add to the time for which the replies are held.
func TestRepliesThatAreHeldOnceCostNoMoreLeasesThanWithClientv3(t *testing.T) {
	long(t)
	c := startServer(t, cluster.Config{})
	var runs sync.WaitGroup
	defer runs.Wait()
	for _, ttl := range []int64{2, 3, 8} {
		for _, percent := range []time.Duration{45, 55, 65} {
			runs.Go(func() {
				t.Run(fmt.Sprintf("ttl=%d/held=%d%%", ttl, percent), func(t *testing.T) {
					var gate sync.RWMutex
					cfg, held := holdReplies(c.ClientConfig(), &gate), seconds(ttl)*percent/100
					plain, leases := holdSpread(t, kit.Clientv3.Start(t, cfg), 10, ttl), holdSpread(t, subject.Start(t, cfg), 10, ttl)
					time.Sleep(rand.N(seconds(ttl) / 2))
					gate.Lock()
					time.Sleep(held)
					gate.Unlock()
					time.Sleep(seconds(ttl))
					if ours, theirs := countClosed(leases), countClosed(plain); ours > theirs {
						c.fatalUnlessStalled(t, seconds(ttl)*2/3-held, "%d channels were closed, and %d of clientv3's", ours, theirs)
					}
				})
			})
		}
	}
}

func TestLeasesAreKeptWhenAThinLinkPausesUnderALargeEvent(t *testing.T) {
	long(t)
	c := startServer(t, cluster.Config{Size: 3})
	cli := subject.Start(t, c.ClientConfig())
	watch := kit.Watch(t, cli, "large")
	leases := holdSpread(t, cli, 20, 8)
	link := proxy.NewBottleneck(12e3)
	for _, m := range c.Members {
		m.Proxy.Share(link)
	}
	value := strings.Repeat("x", 60e3)
	kit.Check(t, kit.ErrOf(c.Admin().Put(kit.Bounded(t), "large", value)))
	time.Sleep(500 * time.Millisecond)
	for _, m := range c.Members {
		m.Proxy.Pause()
	}
	time.Sleep(1500 * time.Millisecond)
	for _, m := range c.Members {
		m.Proxy.Resume()
	}
	kit.ExpectEvent(t, watch, value)
	c.expectKept(t, 8*time.Second, leases...)
}

func TestLeasesAreKeptWhileALimiterHoldsAllUnaryCalls(t *testing.T) {
	long(t)
	for _, auth := range []bool{false, true} {
		t.Run(fmt.Sprintf("auth=%t", auth), func(t *testing.T) {
			t.Parallel()
			c := startServer(t, cluster.Config{Auth: auth})
			var exhausted atomic.Bool
			cfg := configFor(c.Fixture, auth)
			cfg.DialOptions = append(cfg.DialOptions, grpc.WithChainUnaryInterceptor(
				func(ctx context.Context, method string, req, reply any, cc *grpc.ClientConn, invoker grpc.UnaryInvoker, opts ...grpc.CallOption) error {
					if exhausted.Load() {
						<-ctx.Done()
					}
					return invoker(ctx, method, req, reply, cc, opts...)
				}))
			cli := subject.Start(t, cfg)
			var leases []held
			for range 6 {
				leases = append(leases, hold(t, cli, 5))
			}
			exhausted.Store(true)
			time.Sleep(6 * time.Second)
			c.Members[0].Proxy.Pause()
			time.Sleep(3 * time.Second)
			c.Members[0].Proxy.Resume()
			c.expectKept(t, 6*time.Second, leases...)
		})
	}
}

func TestKeepAliveMayBeginInAnOutage(t *testing.T) {
	long(t)
	t.Run("with time left", func(t *testing.T) {
		t.Parallel()
		c := cluster.Start(t, cluster.Config{})
		cfg := c.ClientConfig()
		cfg.DialTimeout = 0 // clientv3 then gives a first renewal 5 s
		cli := subject.Start(t, cfg)
		id := grant(t, cli, 25)
		c.Members[0].Proxy.Pause()
		h := keep(t.Context(), t, cli, id)
		time.Sleep(8 * time.Second)
		c.Members[0].Proxy.Resume()
		kit.Receive(t, h.renewals)
	})
	t.Run("on a lease that another client has been renewing", func(t *testing.T) {
		t.Parallel()
		c := startServer(t, cluster.Config{})
		cli := subject.Start(t, c.ClientConfig())
		id := grant(t, cli, 5)
		ctx, handOver := context.WithCancel(t.Context())
		defer handOver()
		keep(ctx, t, c.Admin(), id)
		time.Sleep(6 * time.Second)
		c.Members[0].Proxy.Pause()
		resume := time.AfterFunc(1500*time.Millisecond, c.Members[0].Proxy.Resume)
		defer resume.Stop()
		h := keep(t.Context(), t, cli, id)
		kit.Receive(t, h.renewals)
		handOver()
		c.expectKept(t, 6*time.Second, h)
	})
}

// An endingStream notes when the server ends it after it has worked.
type endingStream struct {
	grpc.ClientStream
	worked bool
	ended  *atomic.Bool
}

func (s *endingStream) RecvMsg(m any) error {
	err := s.ClientStream.RecvMsg(m)
	if s.worked && err != nil && !errors.Is(err, io.EOF) && status.Code(err) != codes.Canceled {
		s.ended.Store(true)
	}
	s.worked = err == nil
	return err
}

// The election after the outage can take so long that a server ends its streams, which
// closes clientv3's channels too. Nothing else may close one.
func TestALeaseThatRequiresALeaderOutlastsASlowElection(t *testing.T) {
	long(t)
	c := cluster.Start(t, cluster.Config{Size: 3, ElectionTimeout: 5 * time.Second})
	var clients [3]struct {
		leases        []held
		endedByServer atomic.Bool
	}
	for i := range clients {
		client, cfg := &clients[i], logged(t, c.ClientConfig())
		cfg.DialOptions = append(cfg.DialOptions, grpc.WithChainStreamInterceptor(
			func(ctx context.Context, desc *grpc.StreamDesc, cc *grpc.ClientConn, method string, streamer grpc.Streamer, opts ...grpc.CallOption) (grpc.ClientStream, error) {
				s, err := streamer(ctx, desc, cc, method, opts...)
				if err == nil && method == pb.Lease_LeaseKeepAlive_FullMethodName {
					s = &endingStream{ClientStream: s, ended: &client.endedByServer}
				}
				return s, err
			}))
		cli := subject.Start(t, cfg)
		for _, ttl := range []int64{60, 30} { // a renewal of the second falls into the outage
			h := keep(clientv3.WithRequireLeader(t.Context()), t, cli, grant(t, cli, ttl))
			kit.Receive(t, h.renewals)
			client.leases = append(client.leases, h)
		}
	}
	for _, m := range c.Members {
		m.Isolate()
	}
	time.Sleep(12 * time.Second)
	for _, m := range c.Members {
		m.Rejoin()
	}
	c.Leader()
	time.Sleep(2 * time.Second)
	for i := range clients {
		if n := countClosed(clients[i].leases); n > 0 && !clients[i].endedByServer.Load() {
			t.Errorf("%d of client %d's channels were closed, though no server had ended its stream", n, i)
		}
	}
}

func TestManyLeasesAreKeptOnALinkSlowerThanHalfTheirTTL(t *testing.T) {
	long(t)
	for _, auth := range []bool{false, true} {
		t.Run(fmt.Sprintf("auth=%t", auth), func(t *testing.T) {
			t.Parallel()
			c := startServer(t, cluster.Config{Auth: auth})
			if auth && !c.AtLeast(3, 5, 0) {
				t.Skip("on etcd 3.4, this user's quorum read takes two round trips")
			}
			cli := subject.Start(t, configFor(c.Fixture, auth))
			leases := holdSpread(t, cli, 200, 6)
			c.Members[0].Proxy.Delay(3300 * time.Millisecond / 2)
			// This one's Grant leaves it less time than a renewal takes.
			leases = append(leases, hold(t, cli, 6))
			c.expectKept(t, 12*time.Second, leases...)
		})
	}
}
