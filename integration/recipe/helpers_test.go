package recipe_test

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/url"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/etcdx/etcdx/integration/internal/cluster"
	"github.com/etcdx/etcdx/integration/internal/kit"
	"github.com/etcdx/etcdx/integration/internal/proxy"
	"github.com/etcdx/etcdx/integration/internal/subject"
)

const (
	// longTTL outlasts any test, so a key that goes did not merely expire.
	longTTL = 10 * time.Minute
	// shortTTL is for leases that are meant to run out.
	shortTTL = 3 * time.Second
	// hedgeDelay is how long a stall must be for a request to be sent twice.
	hedgeDelay = 400 * time.Millisecond
)

// shared is for the tests that neither compact nor fault a member.
var shared kit.Shared

func TestMain(m *testing.M) { kit.Main(m, 12) }

// An env is one test's view of a cluster, past all faults.
type env struct {
	*testing.T
	cluster *cluster.Cluster
	admin   *clientv3.Client
	ctx     context.Context
	name    string // starts every key of the test
}

var envs atomic.Int64

func newEnv(t *testing.T, c *cluster.Cluster) *env {
	ctx, cancel := context.WithTimeout(t.Context(), 3*kit.Patience)
	t.Cleanup(cancel)
	return &env{t, c, c.Admin(), ctx, fmt.Sprintf("test%d.", envs.Add(1))}
}

func onShared(t *testing.T) *env {
	t.Parallel()
	return newEnv(t, shared.Get(t))
}

func onOwn(t *testing.T, cfg cluster.Config) (*env, *cluster.Fixture) {
	t.Parallel()
	c := cluster.Start(t, cfg)
	return newEnv(t, c.Cluster), c
}

func (e *env) check(err error) {
	e.Helper()
	kit.Check(e.T, err)
}

func (e *env) eventually(condition func() error) {
	e.Helper()
	kit.Eventually(e.T, condition)
}

func (e *env) put(key, value string, opts ...clientv3.OpOption) int64 {
	e.Helper()
	resp, err := e.admin.Put(e.ctx, key, value, opts...)
	e.check(err)
	return resp.Header.Revision
}

func (e *env) delete(key string, opts ...clientv3.OpOption) {
	e.Helper()
	_, err := e.admin.Delete(e.ctx, key, opts...)
	e.check(err)
}

func (e *env) revoke(lease int64) {
	e.Helper()
	_, err := e.admin.Revoke(e.ctx, clientv3.LeaseID(lease))
	e.check(err)
}

func (e *env) list(prefix string, opts ...clientv3.OpOption) []*mvccpb.KeyValue {
	e.Helper()
	resp, err := e.admin.Get(e.ctx, prefix, append(opts, clientv3.WithPrefix())...)
	e.check(err)
	return resp.Kvs
}

// get returns nil for an absent key.
func (e *env) get(key string) *mvccpb.KeyValue {
	e.Helper()
	resp, err := e.admin.Get(e.ctx, key)
	e.check(err)
	if len(resp.Kvs) == 0 {
		return nil
	}
	return resp.Kvs[0]
}

// awaitKeys waits until prefix has n keys, and returns them oldest first.
func (e *env) awaitKeys(prefix string, n int) (kvs []*mvccpb.KeyValue) {
	e.Helper()
	e.eventually(func() error {
		if kvs = e.list(prefix, clientv3.WithSort(clientv3.SortByCreateRevision, clientv3.SortAscend)); len(kvs) != n {
			return fmt.Errorf("%q has %d keys, want %d", prefix, len(kvs), n)
		}
		return nil
	})
	return kvs
}

func (e *env) wantNoKeys(prefix string) {
	e.Helper()
	if kvs := e.list(prefix); len(kvs) > 0 {
		e.Fatalf("%q still has %v", prefix, kvs)
	}
}

// replay sends a request as an attempt that arrives late would.
func (e *env) replay(req *pb.TxnRequest) error {
	_, err := pb.NewKVClient(e.admin.ActiveConnection()).Txn(e.ctx, req)
	return err
}

func receive[T any](e *env, ch <-chan T, what string) T {
	e.Helper()
	select {
	case v := <-ch:
		return v
	case <-time.After(kit.Patience):
		e.Fatalf("waited %v for %s", kit.Patience, what)
		panic("unreachable")
	}
}

// A client is one under test, whose connections and calls can be tampered with.
type client struct {
	*clientv3.Client
	links []*proxy.Proxy
	hook  atomic.Pointer[hook]
}

// A hook stands in for each unary call, which it may make with send.
type hook func(ctx context.Context, req any, send func() error) error

var errReplyLost = status.Error(codes.Unavailable, "the reply was lost")

func (e *env) newClient() *client { return e.newClientWith(e.cluster.ClientConfig()) }

func (e *env) newClientWith(cfg clientv3.Config) *client {
	cli := &client{}
	for i, endpoint := range cfg.Endpoints {
		u, err := url.Parse(endpoint)
		e.check(err)
		link := proxy.Start(e.T, u.Host)
		cli.links = append(cli.links, link)
		u.Host = link.Addr()
		cfg.Endpoints[i] = u.String()
	}
	cfg.DialOptions = append(cfg.DialOptions, grpc.WithChainUnaryInterceptor(cli.intercept))
	cli.Client = subject.Start(e.T, cfg)
	return cli
}

func (c *client) intercept(ctx context.Context, method string, req, reply any, cc *grpc.ClientConn, invoke grpc.UnaryInvoker, opts ...grpc.CallOption) error {
	send := func() error { return invoke(ctx, method, req, reply, cc, opts...) }
	if h := c.hook.Load(); h != nil {
		return (*h)(ctx, req, send)
	}
	return send()
}

func (c *client) setHook(h hook) { c.hook.Store(&h) }

// onTxn hands f the nth transaction from now on that writes, counting from 1.
func (c *client) onTxn(f func(ctx context.Context, nth int, req *pb.TxnRequest, send func() error) error) {
	var count atomic.Int64
	c.setHook(func(ctx context.Context, req any, send func() error) error {
		if txn, ok := req.(*pb.TxnRequest); ok && len(txn.Success) > 0 && txn.Success[0].GetRequestRange() == nil {
			return f(ctx, int(count.Add(1)), txn, send)
		}
		return send()
	})
}

// countTxns counts the transactions from now on that write.
func (c *client) countTxns() *atomic.Int64 {
	var count atomic.Int64
	c.onTxn(func(_ context.Context, _ int, _ *pb.TxnRequest, send func() error) error {
		count.Add(1)
		return send()
	})
	return &count
}

// loseFirstReplies applies the first request of each kind, and reports it failed.
func (c *client) loseFirstReplies() {
	var txn, grant, revoke sync.Once
	c.setHook(func(_ context.Context, req any, send func() error) error {
		var first *sync.Once
		switch req.(type) {
		case *pb.TxnRequest:
			first = &txn
		case *pb.LeaseGrantRequest:
			first = &grant
		case *pb.LeaseRevokeRequest:
			first = &revoke
		default:
			return send()
		}
		var err error
		if first.Do(func() { err = cmp.Or(send(), errReplyLost) }); err != nil {
			return err
		}
		return send()
	})
}

func (c *client) cutOff() {
	for _, link := range c.links {
		link.Pause()
	}
}

func (c *client) reconnect() {
	for _, link := range c.links {
		link.Resume()
	}
}

// recordFirstTxn returns the next transaction that writes, which goes through as usual.
func (c *client) recordFirstTxn() <-chan *pb.TxnRequest {
	sent := make(chan *pb.TxnRequest, 1)
	c.onTxn(func(_ context.Context, nth int, req *pb.TxnRequest, send func() error) error {
		if nth == 1 {
			sent <- req
		}
		return send()
	})
	return sent
}

// backUpBeforeFirstTxn makes a backup that has a recipe's lease and not its key.
// Renewals then go on through the restore, and only the watch can tell.
func (e *env) backUpBeforeFirstTxn(c *cluster.Fixture, cli *client) (restore func()) {
	if cluster.ThroughGRPCProxy() {
		e.Skip("the test counts the watches on the member, which grpc-proxy merges")
	}
	backup := sync.OnceValues(c.Cluster.CopyFolders)
	cli.onTxn(func(_ context.Context, _ int, _ *pb.TxnRequest, send func() error) error {
		_, _ = backup()
		return send()
	})
	return func() {
		path, err := backup()
		e.check(err)
		e.eventually(func() error {
			if c.Metric(c.Members[0], "etcd_debugging_mvcc_watcher_total") == 0 {
				return errors.New("the key is not watched yet")
			}
			return nil
		})
		c.RestoreFolders(path)
		c.Leader()
	}
}
