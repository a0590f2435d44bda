package recipe

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"math/rand/v2"
	"net"
	"slices"
	"strconv"
	"strings"
	"sync"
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

// A new channel waits so long for a listing, which takes a quorum, before it asks any
// member. It waits so much longer before it makes do with the addresses that it last had,
// which may be very old.
const (
	askAnyMemberAfter = 250 * time.Millisecond
	recallAfter       = time.Second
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
// until c is closed. A channel that starts or wakes at such a time gets those of any
// member that still answers, or else the last that this builder had for its target.
//
// Calls wait for the first address, as upstream's do, and the log names the empty
// prefix. They fail with the cause while etcd cannot be asked for that address, and
// with the prefix once the last one has gone.
func NewResolver(c *clientv3.Client) resolver.Builder {
	return &resolverBuilder{c: c, known: make(map[string]roster)}
}

type resolverBuilder struct {
	c *clientv3.Client

	mu sync.Mutex
	// known outlasts the resolvers, because gRPC closes that of an idle channel.
	known map[string]roster // by prefix
}

// A roster is the addresses under a prefix at one revision. It is never modified.
type roster struct {
	addresses []string
	revision  int64
}

func (b *resolverBuilder) remember(prefix string, r roster) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.known[prefix] = r
}

func (b *resolverBuilder) recall(prefix string) roster {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.known[prefix]
}

func (*resolverBuilder) Scheme() string { return "etcd" }

func (b *resolverBuilder) Build(target resolver.Target, conn resolver.ClientConn, _ resolver.BuildOptions) (resolver.Resolver, error) {
	if target.Endpoint() == "" {
		return nil, invalid(`the target %q names no service, as "etcd:///services/api" would`, target.URL.String())
	}
	if err := checkClient(b.c, needs{watcher: true}); err != nil {
		return nil, err
	}
	ctx, cancel := context.WithCancel(context.Background())
	s := &service{c: b.c, builder: b, prefix: target.Endpoint() + "/", conn: conn, cancel: cancel}
	unlisted, listed := context.WithCancel(ctx)
	s.running.Go(func() { s.follow(ctx, listed) })
	s.running.Go(func() { s.standIn(unlisted) })
	return s, nil
}

// A service is the resolver of one target.
type service struct {
	c       *clientv3.Client
	builder *resolverBuilder
	prefix  string
	conn    resolver.ClientConn
	cancel  context.CancelFunc
	running sync.WaitGroup

	mu      sync.Mutex // also puts the calls on conn in order
	told    bool       // gRPC has been given addresses or an error
	serving bool       // what it was last given is at least one address
}

// ResolveNow has nothing to do, since changes arrive by themselves.
func (*service) ResolveNow(resolver.ResolveNowOptions) {}

func (s *service) Close() {
	s.cancel()
	s.running.Wait()
}

// follow publishes each update, and calls listed before it does.
func (s *service) follow(ctx context.Context, listed func()) {
	pause := retry.Backoff{Min: firstRefusalPause, Max: maxRefusalPause}
	for ended(ctx, s.c) == nil {
		addresses := make(map[string]string) // by key
		for u, err := range ListWatch(ctx, s.c, s.prefix) {
			switch {
			case err == nil:
				listed()
				pause.Reset()
				s.apply(addresses, u.Events)
				s.publish(ctx, rosterOf(addresses, u.Revision))
			case ctx.Err() == nil:
				s.report(err)
			}
		}
		_ = sleep(ctx, s.c, pause.Next()) // the loop's condition sees its error
	}
}

// standIn publishes what can be had without a quorum. ctx ends with the first listing.
func (s *service) standIn(ctx context.Context) {
	if sleep(ctx, s.c, askAnyMemberAfter) != nil {
		return
	}
	last := s.builder.recall(s.prefix)
	brief, cancel := context.WithTimeout(ctx, recallAfter)
	found := s.askAnyMember(brief)
	cancel()
	if !found.replaces(last) {
		if len(last.addresses) > 0 {
			s.publish(ctx, last)
		}
		found = s.askAnyMember(ctx)
	}
	if found.replaces(last) {
		s.publish(ctx, found)
	}
}

// replaces reports whether r, from a member that may lag, is of more use than last.
func (r roster) replaces(last roster) bool {
	return len(r.addresses) > 0 && r.revision >= last.revision
}

// askAnyMember returns an empty roster if it fails. The listing reports such trouble.
func (s *service) askAnyMember(ctx context.Context) roster {
	resp, err := get(ctx, s.c, s.prefix, clientv3.WithPrefix(), clientv3.WithSerializable())
	if err != nil {
		return roster{}
	}
	addresses := make(map[string]string)
	for _, kv := range resp.Kvs {
		if address, err := parseAddress(kv.Value); err == nil {
			addresses[string(kv.Key)] = address
		}
	}
	return rosterOf(addresses, resp.Header.GetRevision())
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

func rosterOf(addresses map[string]string, revision int64) roster {
	return roster{slices.Compact(slices.Sorted(maps.Values(addresses))), revision}
}

// publish does nothing once ctx has ended, so that a stand-in never replaces a listing.
func (s *service) publish(ctx context.Context, r roster) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if ctx.Err() != nil {
		return
	}
	s.builder.remember(s.prefix, r)
	if len(r.addresses) == 0 {
		logger(s.c).Warn("etcdx: the resolver has no address under its prefix", zap.String("prefix", s.prefix))
		if s.told { // or else calls wait, for a server that may still be starting
			s.fail(fmt.Errorf("recipe: etcd has no address under %q", s.prefix))
		}
		return
	}
	list := make([]resolver.Address, len(r.addresses))
	// gRPC's default policy takes the first, which must not be the same for all clients.
	for i, from := range rand.Perm(len(list)) {
		list[i].Addr = r.addresses[from]
	}
	s.told, s.serving = true, true
	_ = s.conn.UpdateState(resolver.State{Addresses: list}) // asking etcd again would not mend an error
}

func (s *service) report(err error) {
	logger(s.c).Warn("etcdx: the resolver's addresses may be stale", zap.Bool("transient", etcdx.IsTransient(err)), zap.Error(err))
	s.mu.Lock()
	defer s.mu.Unlock()
	if !s.serving {
		s.fail(err)
	}
}

// fail takes all addresses from gRPC, and has calls fail with err. It needs s.mu.
func (s *service) fail(err error) {
	if s.serving {
		_ = s.conn.UpdateState(resolver.State{}) // gRPC objects to both states, as expected
	}
	// Workaround: gRPC's round_robin shows a resolver's error only through an endpoint, and
	// with none says "no children to pick from". So it gets one that has no address.
	_ = s.conn.UpdateState(resolver.State{Endpoints: []resolver.Endpoint{{}}})
	s.conn.ReportError(err)
	s.told, s.serving = true, false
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
