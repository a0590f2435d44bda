package ordinary

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"iter"
	"net/url"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/client/v3/concurrency"
	upstream "go.etcd.io/etcd/client/v3/naming/resolver"
	"google.golang.org/grpc/resolver"

	"github.com/etcdx/etcdx/recipe"
)

// readers are the jobs that follow keys. Each makes progress when a change reaches it.
var readers = []job{
	{name: "Watch", lasting: true, clientv3: watch, etcdx: watch},
	{name: "a quiet watch", lasting: true, clientv3: watchQuietKey, etcdx: watchQuietKey},
	{name: "ListWatch", lasting: true, clientv3: getThenWatch(service+"/", clientv3.WithPrefix()), etcdx: listWatch},
	{name: "ListWatchKey", lasting: true, clientv3: getThenWatch(server), etcdx: listWatchKey},
	{name: "Leaders", lasting: true, clientv3: observe, etcdx: followLeaders},
	{name: "the resolver", lasting: true, clientv3: resolveUpstream, etcdx: resolveByRecipe},
}

// The keys that feed changes, under a side's prefix.
const (
	service  = "service"
	server   = service + "/server"
	election = "election"
)

var errClosed = errors.New("the channel was closed")

func address(port int) string { return fmt.Sprintf(`{"Addr": "127.0.0.1:%d"}`, port) }

// feed changes a service's address and an election's leader twice a tick. It has a client of
// its own, so that a reader's progress does not rest on its side's writes.
func feed(ctx context.Context, admin *clientv3.Client, prefix string) {
	for n := 1; sleep(ctx, tick/2); n++ {
		candidate := func(n int) string { return fmt.Sprintf("%s%s/%x", prefix, election, n) }
		call, cancel := context.WithTimeout(ctx, tick)
		_, err := admin.Txn(call).Then(
			clientv3.OpPut(prefix+server, address(n)),
			clientv3.OpDelete(candidate(n-1)),
			clientv3.OpPut(candidate(n), "leader"),
		).Commit()
		cancel()
		if err != nil {
			n-- // the same change again, or the old leader would stay for good
		}
	}
}

// follow reads the changes of one key, none of which may be skipped or repeated.
func (r *run) follow(changes clientv3.WatchChan) error {
	var version int64
	for resp := range changes {
		if resp.Err() != nil {
			return resp.Err()
		}
		for _, ev := range resp.Events {
			if version != 0 && ev.Kv.Version != version+1 {
				return fmt.Errorf("%w: version %d came after %d", errWrong, ev.Kv.Version, version)
			}
			version = ev.Kv.Version
			r.progress()
		}
	}
	return errClosed
}

func watch(ctx context.Context, r *run) error { return r.follow(r.cli.Watch(ctx, r.prefix+server)) }

// watchQuietKey gets no event, so its progress is to stay open.
func watchQuietKey(ctx context.Context, r *run) error {
	changes := r.cli.Watch(ctx, r.key, clientv3.WithCreatedNotify())
	if resp := <-changes; !resp.Created || resp.Err() != nil {
		return cmp.Or(resp.Err(), errClosed)
	}
	defer r.progressMeanwhile(ctx)()
	resp := <-changes
	return cmp.Or(resp.Err(), errClosed)
}

// progressMeanwhile reports progress at each tick, for a job that only waits.
func (r *run) progressMeanwhile(ctx context.Context) (stop func()) {
	ctx, cancel := context.WithCancel(ctx)
	stopped := make(chan struct{})
	go func() {
		defer close(stopped)
		for sleep(ctx, tick) {
			r.progress()
		}
	}()
	return func() {
		cancel()
		<-stopped
	}
}

func getThenWatch(key string, opts ...clientv3.OpOption) work {
	return func(ctx context.Context, r *run) error {
		listing, err := r.cli.Get(ctx, r.prefix+key, opts...)
		if err != nil {
			return err
		}
		from := []clientv3.OpOption{clientv3.WithRev(listing.Header.Revision + 1)}
		return r.follow(r.cli.Watch(ctx, r.prefix+key, append(from, opts...)...))
	}
}

// drain reads a recipe's loop to its end. An error that the loop outlives is only a report.
func drain[T any](r *run, loop iter.Seq2[T, error]) (last error) {
	for _, err := range loop {
		if last = err; err == nil {
			r.progress()
		}
	}
	return cmp.Or(last, errClosed)
}

func listWatch(ctx context.Context, r *run) error {
	return drain(r, recipe.ListWatch(ctx, r.cli, r.prefix+service+"/"))
}

func listWatchKey(ctx context.Context, r *run) error {
	return drain(r, recipe.ListWatchKey(ctx, r.cli, r.prefix+server))
}

func followLeaders(ctx context.Context, r *run) error {
	return drain(r, recipe.Leaders(ctx, r.cli, r.prefix+election))
}

func observe(ctx context.Context, r *run) error {
	session, err := newSession(ctx, r)
	if err != nil {
		return err
	}
	session.Orphan() // an observer needs only the session's client
	for range concurrency.NewElection(session, r.prefix+election).Observe(ctx) {
		r.progress()
	}
	return errClosed
}

func resolveUpstream(ctx context.Context, r *run) error {
	builder, err := upstream.NewBuilder(r.cli)
	if err != nil {
		return err
	}
	return r.resolve(ctx, builder)
}

func resolveByRecipe(ctx context.Context, r *run) error {
	return r.resolve(ctx, recipe.NewResolver(r.cli))
}

// resolve stands in for a gRPC channel, and dials nothing. A resolver that gives up only falls silent.
func (r *run) resolve(ctx context.Context, builder resolver.Builder) error {
	target := resolver.Target{URL: url.URL{Scheme: "etcd", Path: "/" + r.prefix + service}}
	conn := &channel{run: r, emptied: make(chan struct{}, 1)}
	built, err := builder.Build(target, conn, resolver.BuildOptions{})
	if err != nil {
		return err
	}
	defer built.Close()
	select {
	case <-conn.emptied:
		return fmt.Errorf("%w: the resolver took the service's address away", errWrong)
	case <-ctx.Done():
		return ctx.Err()
	}
}

// A channel is what a resolver reports to.
type channel struct {
	resolver.ClientConn
	run     *run
	emptied chan struct{}
}

func (c *channel) UpdateState(state resolver.State) error {
	if len(state.Addresses)+len(state.Endpoints) > 0 {
		c.run.progress()
		return nil
	}
	select {
	case c.emptied <- struct{}{}:
	default:
	}
	return nil
}

// ReportError does nothing, as a channel that has addresses goes on using them.
func (*channel) ReportError(error) {}
