package recipe_test

import (
	"context"
	"fmt"
	"net"
	"net/url"
	"slices"
	"strings"
	"sync/atomic"
	"testing"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/client/v3/naming/endpoints"
	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/health"
	"google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/peer"
	"google.golang.org/grpc/resolver"

	"github.com/etcdx/etcdx"
	"github.com/etcdx/etcdx/integration/internal/cluster"
	"github.com/etcdx/etcdx/recipe"
)

// A resolution stands in for gRPC, and keeps what a resolver tells it.
type resolution struct {
	resolver.ClientConn
	resolver.Resolver
	e         *env
	addresses atomic.Value // a []string, sorted
	errs      chan error
}

func (e *env) resolve(cli *client) *resolution {
	e.Helper()
	return e.resolveWith(recipe.NewResolver(cli.Client))
}

func (e *env) resolveWith(builder resolver.Builder) *resolution {
	e.Helper()
	r := &resolution{e: e, errs: make(chan error, 100)}
	var err error
	r.Resolver, err = builder.Build(resolver.Target{URL: url.URL{Scheme: "etcd", Path: "/" + e.name}}, r, resolver.BuildOptions{})
	e.check(err)
	e.Cleanup(r.Close)
	return r
}

func (r *resolution) ReportError(err error) { r.errs <- err }

func (r *resolution) UpdateState(state resolver.State) error {
	var addresses []string
	for _, address := range state.Addresses {
		addresses = append(addresses, address.Addr)
	}
	slices.Sort(addresses)
	r.addresses.Store(addresses)
	return nil
}

func (r *resolution) await(want ...string) {
	r.e.Helper()
	r.e.eventually(func() error {
		if got, told := r.addresses.Load().([]string); !told || !slices.Equal(got, want) {
			return fmt.Errorf("the addresses are %q, want %q", got, want)
		}
		return nil
	})
}

func (e *env) newLoggingClient() (*client, *observer.ObservedLogs) {
	core, logs := observer.New(zap.WarnLevel)
	cfg := e.cluster.ClientConfig()
	cfg.Logger = zap.New(core)
	return e.newClientWith(cfg), logs
}

func (e *env) startServer() (address string) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	e.check(err)
	server := grpc.NewServer()
	grpc_health_v1.RegisterHealthServer(server, health.NewServer())
	go func() { _ = server.Serve(listener) }()
	e.Cleanup(server.Stop)
	return listener.Addr().String()
}

func TestGRPCReachesServersFromRegisterAndFromUpstreamsManager(t *testing.T) {
	e := onShared(t)
	cli := e.newClient()
	conn, err := grpc.NewClient("etcd:///"+e.name, grpc.WithResolvers(recipe.NewResolver(cli.Client)), grpc.WithNoProxy(),
		grpc.WithTransportCredentials(insecure.NewCredentials()), grpc.WithDefaultServiceConfig(`{"loadBalancingPolicy":"round_robin"}`))
	e.check(err)
	defer func() { _ = conn.Close() }()
	call := func(ctx context.Context) (string, error) {
		var p peer.Peer
		_, err := grpc_health_v1.NewHealthClient(conn).Check(ctx, &grpc_health_v1.HealthCheckRequest{}, grpc.Peer(&p))
		return fmt.Sprint(p.Addr), err
	}
	awaitServers := func(want ...string) {
		t.Helper()
		e.eventually(func() error {
			var got []string
			for range 4 {
				address, err := call(e.ctx)
				e.check(err)
				got = append(got, address)
			}
			slices.Sort(got)
			slices.Sort(want)
			if !slices.Equal(slices.Compact(got), want) {
				return fmt.Errorf("calls went to %q, want %q", got, want)
			}
			return nil
		})
	}

	early, cancel := context.WithTimeout(e.ctx, windDown)
	defer cancel()
	if _, err := call(early); etcdx.Classify(err) != etcdx.ClassDeadlineExceeded {
		t.Fatalf("got %v, want a call that waits for the first server", err)
	}

	first, second := e.startServer(), e.startServer()
	reg := e.register(cli, e.name+"/first", first, longTTL)
	manager, err := endpoints.NewManager(e.admin, e.name)
	e.check(err)
	e.check(manager.AddEndpoint(e.ctx, e.name+"/second", endpoints.Endpoint{Addr: second, Metadata: map[string]int{"weight": 2}}))
	awaitServers(first, second)
	e.check(reg.Close())
	awaitServers(second)
}

func TestTheResolverSkipsAndLogsAValueThatItCannotRead(t *testing.T) {
	e := onShared(t)
	e.put(e.name+"/a", "host:1")
	e.put(e.name+"/again", "host:1")
	e.put(e.name+"/b", "host:2")
	e.put(e.name+"/junk", "a secret")
	e.put(e.name+"-neighbor/a", "host:3")
	cli, logs := e.newLoggingClient()
	r := e.resolve(cli)
	r.await("host:1", "host:2")
	e.put(e.name+"/b", "{a secret")
	r.await("host:1")
	skipped := logs.FilterMessageSnippet("skips a key")
	if text := fmt.Sprint(skipped.All()); skipped.Len() != 2 || !strings.Contains(text, e.name+"/junk") || strings.Contains(text, "secret") {
		t.Fatalf("the log has %s", text)
	}
	e.delete(e.name+"/", clientv3.WithPrefix())
	r.await()
}

func TestTheResolverOutlastsAnOutageWithACompaction(t *testing.T) {
	e, _ := onOwn(t, cluster.Config{})
	e.put(e.name+"/a", "host:1")
	cli, logs := e.newLoggingClient()
	r := e.resolve(cli)
	r.await("host:1")

	cli.links[0].Refuse()
	cli.links[0].Reset()
	late := e.resolve(cli)
	e.put(e.name+"/b", "host:2")
	e.delete(e.name + "/a")
	e.compact()
	if err := receive(e, late.errs, "the cause"); !etcdx.IsTransient(err) {
		t.Fatalf("with no address yet, got %v", err)
	}
	e.eventually(func() error {
		if n := logs.FilterMessageSnippet("may be stale").Len(); n < 2 {
			return fmt.Errorf("%d resolvers have logged the outage", n)
		}
		return nil
	})
	if r.await("host:1"); len(r.errs) > 0 {
		t.Fatalf("gRPC was given %v", <-r.errs)
	}

	e.check(cli.links[0].Accept())
	r.await("host:2")
	late.await("host:2")
}

func TestANewChannelGetsItsAddressesWithNoQuorum(t *testing.T) {
	e, c := onOwn(t, cluster.Config{Size: 3})
	e.put(e.name+"/a", "host:1")
	cli := e.newClient()
	for _, m := range c.Followers() {
		m.Kill()
	}
	e.resolve(cli).await("host:1")
}

// gRPC closes the resolver of an idle channel, and builds another for the next call.
func TestAChannelThatWakesWhileEtcdIsAwayGetsItsLastAddresses(t *testing.T) {
	e := onShared(t)
	e.put(e.name+"/a", "host:1")
	cli := e.newClient()
	builder := recipe.NewResolver(cli.Client)
	before := e.resolveWith(builder)
	before.await("host:1")
	before.Close()

	cli.cutOff()
	e.put(e.name+"/a", "host:2")
	after := e.resolveWith(builder)
	after.await("host:1")
	cli.reconnect()
	after.await("host:2")
}

func TestCallsToAServiceWithNoServerLeftNameItsPrefix(t *testing.T) {
	t.Parallel()
	for _, policy := range []string{"pick_first", "round_robin"} {
		t.Run(policy, func(t *testing.T) {
			e := onShared(t)
			cli, logs := e.newLoggingClient()
			conn, err := grpc.NewClient("etcd:///"+e.name, grpc.WithResolvers(recipe.NewResolver(cli.Client)), grpc.WithNoProxy(),
				grpc.WithTransportCredentials(insecure.NewCredentials()), grpc.WithDefaultServiceConfig(`{"loadBalancingPolicy":"`+policy+`"}`))
			e.check(err)
			defer func() { _ = conn.Close() }()
			call := func() error {
				_, err := grpc_health_v1.NewHealthClient(conn).Check(e.ctx, &grpc_health_v1.HealthCheckRequest{})
				return err
			}
			names := func(text string) error {
				if !strings.Contains(text, "no address under") || !strings.Contains(text, e.name+"/") {
					return fmt.Errorf("the empty prefix is not named in %q", text)
				}
				return nil
			}

			conn.Connect()
			e.eventually(func() error { return names(fmt.Sprint(logs.All())) })
			server := e.startServer()
			e.put(e.name+"/a", server)
			e.check(call())
			e.delete(e.name + "/a")
			e.eventually(func() error { return names(fmt.Sprint(call())) })
			e.put(e.name+"/a", server)
			e.eventually(call)
		})
	}
}
