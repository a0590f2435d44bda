package harm

import (
	"context"
	"errors"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/encoding/proto"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/resolver/manual"
	"google.golang.org/grpc/status"

	"github.com/etcdx/etcdx/integration/internal/cluster"
	"github.com/etcdx/etcdx/integration/internal/kit"
)

// A part is something that a program hands to gRPC or clientv3. install arranges for
// used to be called whenever it does its work.
type part struct {
	name    string
	install func(cfg *clientv3.Config, used func())
	// perConnection is set if it works only when a connection is made.
	perConnection bool
	// inNew is set if clientv3.New itself uses it.
	inNew bool
	// compresses is set if it needs gzip, which etcd has from 3.5 on.
	compresses bool
}

func dialOption(build func(used func()) grpc.DialOption) func(*clientv3.Config, func()) {
	return func(cfg *clientv3.Config, used func()) { cfg.DialOptions = append(cfg.DialOptions, build(used)) }
}

func callOption(build func(used func()) grpc.CallOption) func(*clientv3.Config, func()) {
	return dialOption(func(used func()) grpc.DialOption { return grpc.WithDefaultCallOptions(build(used)) })
}

var parts = []part{
	{name: "codec", install: callOption(func(used func()) grpc.CallOption { return grpc.ForceCodec(codec{used}) })},
	{name: "compressor", compresses: true, install: dialOption(func(used func()) grpc.DialOption {
		return grpc.WithCompressor(compressor{used}) //nolint:staticcheck // The only one that is not global.
	})},
	{name: "stats handler for calls", install: dialOption(func(used func()) grpc.DialOption {
		return grpc.WithStatsHandler(statsHandler{onReply: used, onConnection: func() {}})
	})},
	{name: "stats handler for connections", perConnection: true, install: dialOption(func(used func()) grpc.DialOption {
		return grpc.WithStatsHandler(statsHandler{onReply: func() {}, onConnection: used})
	})},
	{name: "credentials for calls", install: dialOption(func(used func()) grpc.DialOption {
		return grpc.WithPerRPCCredentials(callCredentials(func(context.Context) error { used(); return nil }))
	})},
	{name: "credentials that need the TCP connection", perConnection: true, install: dialOption(func(used func()) grpc.DialOption {
		return grpc.WithTransportCredentials(tcpCredentials{insecure.NewCredentials(), used})
	})},
	{name: "dialer that resolves names", perConnection: true, install: dialByName},
	{name: "unary interceptor", install: dialOption(func(used func()) grpc.DialOption {
		return grpc.WithChainUnaryInterceptor(beforeCalls(used))
	})},
	{name: "unary interceptor in place of clientv3's", install: dialOption(func(used func()) grpc.DialOption {
		return grpc.WithUnaryInterceptor(beforeCalls(used))
	})},
	{name: "stream interceptor", install: dialOption(func(used func()) grpc.DialOption {
		return grpc.WithChainStreamInterceptor(beforeStreams(used))
	})},
	{name: "call option", install: callOption(func(used func()) grpc.CallOption { return grpc.OnFinish(func(error) { used() }) })},
	{name: "logger", inNew: true, install: func(cfg *clientv3.Config, used func()) { cfg.Logger = loggerTo(zap.DebugLevel, used) }},
}

// eachPart runs test for each part with both clients. start returns a client with that part.
func eachPart(t *testing.T, parts []part, test func(t *testing.T, start func(used func()) *clientv3.Client)) {
	t.Parallel()
	for _, p := range parts {
		t.Run(p.name, func(t *testing.T) {
			kit.WithBoth(t, func(t *testing.T, kind kit.Kind) {
				c := trio.Get(t)
				if p.compresses && !c.AtLeast(3, 5, 0) {
					t.Skipf("etcd %v has no gzip", c.Version)
				}
				test(t, func(used func()) *clientv3.Client {
					cfg := kit.Through(c.ClientConfig(), c.Members...)
					p.install(&cfg, used)
					return kind.Start(t, cfg)
				})
			})
		})
	}
}

func TestTheProgramsPartsAreUsed(t *testing.T) {
	eachPart(t, parts, func(t *testing.T, start func(func()) *clientv3.Client) {
		var used atomic.Bool
		kit.CheckWorks(t, start(func() { used.Store(true) }))
		if !used.Load() {
			t.Error("the part was not used")
		}
	})
}

func TestASlowPartOnlySlowsTheClient(t *testing.T) {
	eachPart(t, parts, func(t *testing.T, start func(func()) *clientv3.Client) {
		// A member that took this long would be late.
		cli := start(func() { time.Sleep(250 * time.Millisecond) })
		kit.CheckWorks(t, cli)
	})
}

// A trap blocks one caller of its pass method, until the test ends.
type trap struct {
	armed    atomic.Bool
	sprung   chan struct{}
	released <-chan struct{}
}

func newTrap(t *testing.T) *trap {
	return &trap{sprung: make(chan struct{}), released: t.Context().Done()}
}

func (tr *trap) pass() {
	if tr.armed.CompareAndSwap(true, false) {
		close(tr.sprung)
		<-tr.released
	}
}

// spring makes calls and opens streams until the trap has caught something, which
// may be one of these or a request of the client's own.
func (tr *trap) spring(t *testing.T, cli *clientv3.Client) {
	t.Helper()
	var calls sync.WaitGroup
	t.Cleanup(calls.Wait)
	kit.Eventually(t, func() error {
		select {
		case <-tr.sprung:
			return nil
		default:
		}
		calls.Go(func() { _, _ = cli.Get(t.Context(), "key") })
		// Other metadata gives the watch a stream of its own.
		calls.Go(func() { cli.Watch(metadata.AppendToOutgoingContext(t.Context(), "bait", kit.Unique()), "key") })
		return errors.New("the part was not used")
	})
}

func TestAPartThatBlocksOnItsFirstUseHoldsUpNothingElse(t *testing.T) {
	afterNew := slices.DeleteFunc(slices.Clone(parts), func(p part) bool { return p.inNew })
	eachPart(t, afterNew, func(t *testing.T, start func(func()) *clientv3.Client) {
		tr := newTrap(t)
		tr.armed.Store(true)
		cli := start(tr.pass)
		tr.spring(t, cli)
		for range 3 {
			kit.CheckWorks(t, cli)
		}
	})
}

func TestAPartThatBlocksLaterHoldsUpNothingElse(t *testing.T) {
	usedAgain := slices.DeleteFunc(slices.Clone(parts), func(p part) bool { return p.perConnection })
	eachPart(t, usedAgain, func(t *testing.T, start func(func()) *clientv3.Client) {
		tr := newTrap(t)
		cli := start(tr.pass)
		kit.CheckWorks(t, cli)
		tr.armed.Store(true)
		tr.spring(t, cli)
		for range 3 {
			kit.CheckWorks(t, cli)
		}
	})
}

type tenantKey struct{}

// These parts suit all that the program does, and not what etcdx adds.
func TestPartsThatKnowOnlyTheProgramsCallsWork(t *testing.T) {
	t.Parallel()
	needTenant := func(ctx context.Context) error {
		if ctx.Value(tenantKey{}) == nil {
			return status.Error(codes.Unauthenticated, "the context names no tenant")
		}
		return nil
	}
	around := func(f func(ctx context.Context, send func(context.Context) error) error) grpc.DialOption {
		return grpc.WithChainUnaryInterceptor(func(ctx context.Context, method string, req, reply any, cc *grpc.ClientConn, invoke grpc.UnaryInvoker, opts ...grpc.CallOption) error {
			return f(ctx, func(ctx context.Context) error { return invoke(ctx, method, req, reply, cc, opts...) })
		})
	}
	for name, option := range map[string]func() grpc.DialOption{
		"credentials that need a value in the context": func() grpc.DialOption {
			return grpc.WithPerRPCCredentials(callCredentials(needTenant))
		},
		"an interceptor that refuses other calls": func() grpc.DialOption {
			return around(func(ctx context.Context, send func(context.Context) error) error {
				if err := needTenant(ctx); err != nil {
					return err
				}
				return send(ctx)
			})
		},
		"an interceptor that holds other calls": func() grpc.DialOption {
			return around(func(ctx context.Context, send func(context.Context) error) error {
				if needTenant(ctx) != nil {
					<-ctx.Done()
				}
				return send(ctx)
			})
		},
		"an interceptor that replaces the context": func() grpc.DialOption {
			return around(func(_ context.Context, send func(context.Context) error) error { return send(context.Background()) })
		},
		"an interceptor that allows one call at a time": func() grpc.DialOption {
			var turn sync.Mutex
			return around(func(ctx context.Context, send func(context.Context) error) error {
				turn.Lock()
				defer turn.Unlock()
				return send(ctx)
			})
		},
		"a resolver for clientv3's own scheme, which it ignores": func() grpc.DialOption {
			return grpc.WithResolvers(manual.NewBuilderWithScheme("etcd-endpoints"))
		},
		"a call option that names the codec": func() grpc.DialOption {
			return grpc.WithDefaultCallOptions(grpc.CallContentSubtype(proto.Name))
		},
	} {
		t.Run(name, func(t *testing.T) {
			kit.WithBoth(t, func(t *testing.T, kind kit.Kind) {
				c := trio.Get(t)
				cfg := kit.Through(c.ClientConfig(), c.Members...)
				cfg.DialOptions = []grpc.DialOption{option()}
				cli, key := kind.Start(t, cfg), kit.Unique()
				ctx := context.WithValue(kit.Bounded(t), tenantKey{}, "tenant")
				for range 2 * len(c.Members) {
					put, err := cli.Put(ctx, key, "v")
					kit.Check(t, err)
					kit.Check(t, kit.ErrOf(cli.Get(ctx, key)))
					kit.ExpectEvent(t, cli.Watch(ctx, key, clientv3.WithRev(put.Header.Revision)), "v")
				}
			})
		})
	}
}

// clientv3's calls to the frozen member give up their places at their deadlines.
func TestProbesOfAFrozenMemberLeaveRoomInALimitOnCallsInFlight(t *testing.T) {
	kit.NeedsMembers(t)
	kit.WithBoth(t, func(t *testing.T, kind kit.Kind) {
		c := cluster.Start(t, cluster.Config{Size: 3, ElectionTimeout: cluster.Steady})
		places := make(chan struct{}, 4) // a probe and a watch stream keep one each, and an echo may take one
		cfg := c.ClientConfig()
		intercept(&cfg, func(ctx context.Context, method string, req, reply any, cc *grpc.ClientConn, invoke grpc.UnaryInvoker, opts ...grpc.CallOption) error {
			select {
			case places <- struct{}{}:
				defer func() { <-places }()
				return invoke(ctx, method, req, reply, cc, opts...)
			case <-ctx.Done():
				return ctx.Err()
			}
		})
		cli := kind.Start(t, cfg)
		kit.CheckWorks(t, cli)

		c.Followers()[0].Freeze()
		failedInARow := 0
		for began := time.Now(); time.Since(began) < idleFor+kit.Brief; time.Sleep(100 * time.Millisecond) {
			failedInARow++
			if _, err := cli.Get(kit.Within(t, time.Second), "key", clientv3.WithPrefix()); err == nil {
				failedInARow = 0
			}
			if failedInARow == len(c.Members) {
				t.Fatalf("%d reads in a row failed, although two members work", failedInARow)
			}
		}
	})
}
