package recipe

import (
	"context"
	"encoding/json"
	"errors"
	"maps"
	"math/rand/v2"
	"net"
	"slices"
	"strconv"
	"strings"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
	"google.golang.org/grpc/resolver"

	"github.com/etcdx/etcdx"
	"github.com/etcdx/etcdx/internal/retry"
)

// A resolver that etcd has refused asks again rarely, since it takes an operator
// to mend that.
const (
	firstRefusalPause = time.Second
	maxRefusalPause   = 30 * time.Second
)

var errNotAnAddress = errors.New(`the value is neither host:port, unix:path, nor JSON with an "Addr"`)

// NewResolver returns a gRPC resolver for targets such as "etcd:///services/api",
// in place of clientv3's naming/resolver. Pass it to grpc.WithResolvers.
//
// It follows the keys under the target and a slash. A value is the JSON that
// endpoints.Manager writes, or an address such as "10.0.0.1:8080". Any other is
// skipped, and logged with c's logger.
//
// It keeps the last addresses while etcd is away or refuses it, and never gives up
// until c is closed. Calls wait for the first address, but fail with the cause
// while etcd cannot be asked for it.
func NewResolver(c *clientv3.Client) resolver.Builder { return resolverBuilder{c} }

type resolverBuilder struct{ c *clientv3.Client }

func (resolverBuilder) Scheme() string { return "etcd" }

func (b resolverBuilder) Build(target resolver.Target, conn resolver.ClientConn, _ resolver.BuildOptions) (resolver.Resolver, error) {
	if target.Endpoint() == "" {
		return nil, invalid(`the target %q names no service, as "etcd:///services/api" would`, target.URL.String())
	}
	if err := checkClient(b.c, needs{watcher: true}); err != nil {
		return nil, err
	}
	ctx, cancel := context.WithCancel(context.Background())
	s := &service{c: b.c, prefix: target.Endpoint() + "/", conn: conn, cancel: cancel, done: make(chan struct{})}
	go s.run(ctx)
	return s, nil
}

// A service is the resolver of one target.
type service struct {
	c      *clientv3.Client
	prefix string
	conn   resolver.ClientConn
	cancel context.CancelFunc
	done   chan struct{}

	told    bool // gRPC has been given addresses or an error
	serving bool // what it was last given is at least one address
}

// ResolveNow has nothing to do, since changes arrive by themselves.
func (*service) ResolveNow(resolver.ResolveNowOptions) {}

func (s *service) Close() {
	s.cancel()
	<-s.done
}

func (s *service) run(ctx context.Context) {
	defer close(s.done)
	pause := retry.Backoff{Min: firstRefusalPause, Max: maxRefusalPause}
	for ended(ctx, s.c) == nil {
		addresses := make(map[string]string) // by key
		for u, err := range ListWatch(ctx, s.c, s.prefix) {
			switch {
			case err == nil:
				pause.Reset()
				s.apply(addresses, u.Events)
				s.publish(addresses)
			case ctx.Err() == nil:
				s.report(err)
			}
		}
		_ = sleep(ctx, s.c, pause.Next()) // the loop's condition sees its error
	}
}

func (s *service) apply(addresses map[string]string, events []*clientv3.Event) {
	for _, ev := range events {
		key := string(ev.Kv.Key)
		delete(addresses, key)
		if ev.Type == clientv3.EventTypeDelete {
			continue
		}
		address, err := parseAddress(ev.Kv.Value)
		if err != nil {
			logger(s.c).Warn("etcdx: the resolver skips a key", zap.String("key", key), zap.Error(err))
			continue
		}
		addresses[key] = address
	}
}

func (s *service) publish(addresses map[string]string) {
	if len(addresses) == 0 && !s.told {
		return // so that calls wait for a server that is still starting
	}
	var list []resolver.Address
	for _, address := range slices.Compact(slices.Sorted(maps.Values(addresses))) {
		list = append(list, resolver.Address{Addr: address})
	}
	// gRPC's default policy takes the first, which must not be the same for all clients.
	rand.Shuffle(len(list), func(i, j int) { list[i], list[j] = list[j], list[i] })
	s.told, s.serving = true, len(list) > 0
	_ = s.conn.UpdateState(resolver.State{Addresses: list}) // asking etcd again would not mend an error
}

func (s *service) report(err error) {
	logger(s.c).Warn("etcdx: the resolver's addresses may be stale", zap.Bool("transient", etcdx.IsTransient(err)), zap.Error(err))
	if !s.serving {
		s.told = true
		s.conn.ReportError(err)
	}
}

// parseAddress never quotes the value, which may be someone's secret.
func parseAddress(value []byte) (string, error) {
	var endpoint struct{ Addr string }
	if json.Unmarshal(value, &endpoint) == nil && endpoint.Addr != "" {
		return endpoint.Addr, nil
	}
	address := strings.TrimSpace(string(value))
	if strings.HasPrefix(address, "unix:") {
		return address, nil
	}
	host, port, err := net.SplitHostPort(address)
	if err != nil || strings.ContainsAny(host, " \t\n\"{/@,") {
		return "", errNotAnAddress
	}
	if _, err := strconv.ParseUint(port, 10, 16); err != nil {
		return "", errNotAnAddress
	}
	return address, nil
}
