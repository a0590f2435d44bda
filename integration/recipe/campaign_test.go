package recipe_test

import (
	"context"
	"errors"
	"fmt"
	"testing"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/client/v3/concurrency"

	"github.com/etcdx/etcdx"
	"github.com/etcdx/etcdx/integration/internal/cluster"
	"github.com/etcdx/etcdx/recipe"
)

type campaignResult struct {
	term *recipe.Term
	err  error
}

func (e *env) campaign(ctx context.Context, cli *client, value string, ttl time.Duration) <-chan campaignResult {
	done := make(chan campaignResult, 1)
	go func() {
		term, err := recipe.Campaign(ctx, cli.Client, e.name, value, ttl)
		done <- campaignResult{term, err}
	}()
	return done
}

func (e *env) awaitWin(campaign <-chan campaignResult) *recipe.Term {
	e.Helper()
	res := receive(e, campaign, "a win")
	e.check(res.err)
	return res.term
}

func (e *env) lead(cli *client, ttl time.Duration) *recipe.Term {
	e.Helper()
	return e.awaitWin(e.campaign(e.ctx, cli, "leader", ttl))
}

func (e *env) fenceHolds(term *recipe.Term) bool {
	e.Helper()
	resp, err := e.admin.Txn(e.ctx).If(term.Fence()).Commit()
	e.check(err)
	return resp.Succeeded
}

// awaitQueue waits until the candidates have these values, in this order.
func (e *env) awaitQueue(want ...string) {
	e.Helper()
	e.eventually(func() error {
		var got []string
		for _, kv := range e.awaitKeys(e.name, len(want)) {
			got = append(got, string(kv.Value))
		}
		if fmt.Sprint(got) != fmt.Sprint(want) {
			return fmt.Errorf("the queue is %q, want %q", got, want)
		}
		return nil
	})
}

func TestCampaignWinsInOrderAndFencesOutThePastLeader(t *testing.T) {
	e := onShared(t)
	cli := e.newClient()
	first := e.lead(cli, longTTL)
	second := e.campaign(e.ctx, cli, "second", longTTL)
	e.awaitQueue("leader", "second")
	third := e.campaign(e.ctx, cli, "third", longTTL)
	e.awaitQueue("leader", "second", "third")
	if !e.fenceHolds(first) || len(second)+len(third) > 0 {
		t.Fatal("the first is not the only leader")
	}
	e.check(first.Resign(e.ctx))
	if first.Context().Err() == nil || e.fenceHolds(first) {
		t.Fatal("the term outlasts Resign")
	}
	term := e.awaitWin(second)
	if !e.fenceHolds(term) || len(third) > 0 {
		t.Fatal("the second is not the only leader")
	}
	e.check(term.Resign(e.ctx))
	e.check(term.Resign(e.ctx))
	e.check(e.awaitWin(third).Resign(e.ctx))
	e.wantNoKeys(e.name)
}

func TestCampaignQueuesAgainAfterItsLeaseRanOut(t *testing.T) {
	e := onShared(t)
	cli, unlucky := e.newClient(), e.newClient()
	first := e.lead(cli, longTTL)
	second := e.campaign(e.ctx, unlucky, "second", shortTTL)
	e.awaitQueue("leader", "second")
	unlucky.cutOff()
	e.awaitQueue("leader")
	third := e.campaign(e.ctx, cli, "third", longTTL)
	e.check(first.Resign(e.ctx))
	term := e.awaitWin(third)
	unlucky.reconnect()
	e.awaitQueue("third", "second")
	if len(second) > 0 {
		t.Fatalf("the second returned %v while the third leads", <-second)
	}
	e.check(term.Resign(e.ctx))
	e.awaitWin(second)
}

// The candidate hears nothing of its key here, so only its last read can tell.
func TestCampaignDoesNotWinWithAKeyThatIsGone(t *testing.T) {
	e := onShared(t)
	cli := e.newClient()
	first := e.lead(e.newClient(), longTTL)
	cli.Watcher = deafWatcher{cli.Watcher, string(e.awaitKeys(e.name, 1)[0].Key)}
	second := e.campaign(e.ctx, cli, "second", longTTL)
	queue := e.awaitKeys(e.name, 2)
	e.delete(string(queue[1].Key))
	e.check(first.Resign(e.ctx))
	if !e.fenceHolds(e.awaitWin(second)) {
		t.Fatal("it won without a key")
	}
}

// A deafWatcher delivers the events of one key only.
type deafWatcher struct {
	clientv3.Watcher
	hears string
}

func (w deafWatcher) Watch(ctx context.Context, key string, opts ...clientv3.OpOption) clientv3.WatchChan {
	if key != w.hears {
		key += "/never written"
	}
	return w.Watcher.Watch(ctx, key, opts...)
}

func TestCampaignLeavesNoKeyBehind(t *testing.T) {
	t.Parallel()
	t.Run("after lost replies", func(t *testing.T) {
		e := onShared(t)
		cli := e.newClient()
		cli.loseFirstReplies()
		term := e.lead(cli, longTTL)
		e.awaitQueue("leader")
		e.check(term.Resign(e.ctx))
		e.wantNoKeys(e.name)
	})
	t.Run("when canceled in the queue", func(t *testing.T) {
		e := onShared(t)
		cli := e.newClient()
		e.lead(cli, longTTL)
		ctx, cancel := context.WithCancel(e.ctx)
		defer cancel()
		second := e.campaign(ctx, cli, "second", longTTL)
		e.awaitQueue("leader", "second")
		cancel()
		if res := receive(e, second, "Campaign to return"); !errors.Is(res.err, context.Canceled) {
			t.Fatalf("got %v", res)
		}
		e.awaitQueue("leader")
	})
	t.Run("when canceled in an outage", func(t *testing.T) {
		e := onShared(t)
		e.lead(e.newClient(), longTTL)
		ctx, cancel := context.WithCancel(e.ctx)
		defer cancel()
		cli := e.newClient()
		second := e.campaign(ctx, cli, "second", longTTL)
		e.awaitQueue("leader", "second")
		cli.cutOff()
		cancel()
		receive(e, second, "Campaign to return")
		cli.reconnect()
		e.awaitQueue("leader")
	})
	t.Run("when canceled before a reply, and its request comes again", func(t *testing.T) {
		e := onShared(t)
		ctx, cancel := context.WithCancel(e.ctx)
		defer cancel()
		cli := e.newClient()
		sent := make(chan *pb.TxnRequest, 10)
		cli.onTxn(func(_ context.Context, _ int, req *pb.TxnRequest, send func() error) error {
			_ = send()
			sent <- req
			cancel()
			return errReplyLost
		})
		if res := receive(e, e.campaign(ctx, cli, "", longTTL), "Campaign to return"); !errors.Is(res.err, context.Canceled) {
			t.Fatalf("got %v", res)
		}
		e.awaitQueue()
		_ = e.replay(<-sent)
		e.wantNoKeys(e.name)
	})
}

func TestTermEndsBeforeASuccessorWins(t *testing.T) {
	e := onShared(t)
	cli := e.newClient()
	first := e.lead(cli, shortTTL)
	cli.cutOff()
	e.lead(e.newClient(), longTTL)
	if cause := context.Cause(first.Context()); !errors.Is(cause, etcdx.ErrLeaseUncertain) || e.fenceHolds(first) {
		t.Fatalf("the first term has cause %v, and its fence holds: %t", cause, e.fenceHolds(first))
	}
}

func TestTermEndsWithItsKeyEvenIfThatComesBack(t *testing.T) {
	e := onShared(t)
	cli := e.newClient()
	term := e.lead(cli, longTTL)
	kv := e.awaitKeys(e.name, 1)[0]
	cli.cutOff()
	e.delete(string(kv.Key))
	e.put(string(kv.Key), string(kv.Value), clientv3.WithLease(clientv3.LeaseID(kv.Lease)))
	if e.fenceHolds(term) {
		t.Fatal("the fence holds on the new key")
	}
	cli.reconnect()
	receive(e, term.Context().Done(), "the term to end")
	e.check(term.Resign(e.ctx))
	e.wantNoKeys(e.name)
}

func TestOnlyAFenceWithAGetNeedsAQuorum(t *testing.T) {
	e, c := onOwn(t, cluster.Config{Size: 3})
	term := e.lead(e.newClient(), longTTL)
	m := c.Followers()[0] // which has applied the key
	m.Isolate()
	e.check(term.Resign(e.ctx))

	if resp, err := m.Client().Txn(e.ctx).If(term.Fence()).Commit(); err != nil || !resp.Succeeded {
		t.Fatalf("got %v, %v, want the stale answer that the docs warn of", resp, err)
	}
	ctx, cancel := context.WithTimeout(e.ctx, time.Second)
	defer cancel()
	if resp, err := m.Client().Txn(ctx).If(term.Fence()).Then(clientv3.OpGet(e.name)).Commit(); err == nil {
		t.Fatalf("with a Get, got %v", resp)
	}
}

func TestTermOutlastsACompactionButNotARestore(t *testing.T) {
	e, c := onOwn(t, cluster.Config{})
	backup := c.CopyFolders()
	cli := e.newClient()
	// Both watches of a candidate start at a revision that is gone.
	cli.Watcher = compactingWatcher{cli.Watcher, e, make(chan struct{}, 2)}
	first := e.lead(e.newClient(), longTTL)
	second := e.campaign(e.ctx, cli, "second", 2*shortTTL)
	e.awaitQueue("leader", "second")
	key := e.awaitKeys(e.name, 2)[1].Key
	e.eventually(func() error {
		if n := c.Metric(c.Members[0], "etcd_debugging_mvcc_compact_revision"); n == 0 {
			return errors.New("no compaction yet")
		}
		return nil
	})
	e.check(first.Resign(e.ctx))
	term := e.awaitWin(second)
	if e.get(string(key)) == nil {
		t.Fatal("the candidate lost its place")
	}

	c.RestoreFolders(backup)
	c.Leader()
	e.lead(e.newClient(), longTTL)
	if e.fenceHolds(term) {
		t.Fatal("the fence holds in the restored cluster")
	}
	receive(e, term.Context().Done(), "the term to end")
}

func TestTermEndsWhenARestoreKeepsItsLeaseButNotItsKey(t *testing.T) {
	e, c := onOwn(t, cluster.Config{})
	cli := e.newClient()
	restore := e.backUpBeforeFirstTxn(c, cli)
	term := e.lead(cli, longTTL)
	restore()
	receive(e, term.Context().Done(), "the term to end")
	if cause := context.Cause(term.Context()); !errors.Is(cause, etcdx.ErrClusterChanged) {
		t.Fatalf("the cause is %v", cause)
	}
}

// A compactingWatcher compacts before each watch, until turns is full.
type compactingWatcher struct {
	clientv3.Watcher
	e     *env
	turns chan struct{}
}

func (w compactingWatcher) Watch(ctx context.Context, key string, opts ...clientv3.OpOption) clientv3.WatchChan {
	select {
	case w.turns <- struct{}{}:
		_, _ = w.e.admin.Put(ctx, "elsewhere", "")
		if resp, err := w.e.admin.Put(ctx, "elsewhere", ""); err == nil {
			_, _ = w.e.admin.Compact(ctx, resp.Header.Revision) // the other watch's may come first
		}
	default:
	}
	return w.Watcher.Watch(ctx, key, opts...)
}

func (e *env) newSession(cli *client) *concurrency.Session {
	e.Helper()
	session, err := concurrency.NewSession(cli.Client, concurrency.WithContext(e.ctx), concurrency.WithTTL(int(longTTL.Seconds())))
	e.check(err)
	return session
}

func (e *env) campaignUpstream(election *concurrency.Election, value string) <-chan error {
	done := make(chan error, 1)
	go func() { done <- election.Campaign(e.ctx, value) }()
	return done
}

func TestCampaignSharesAPrefixWithUpstreamsElection(t *testing.T) {
	e := onShared(t)
	cli := e.newClient()
	e.put(e.name+"-neighbor/1", "a candidate elsewhere")
	first := e.lead(cli, longTTL)
	e.delete(e.name + "-neighbor/1")
	election := concurrency.NewElection(e.newSession(cli), e.name)
	second := e.campaignUpstream(election, "upstream")
	e.awaitQueue("leader", "upstream")
	third := e.campaign(e.ctx, cli, "third", longTTL)
	e.awaitQueue("leader", "upstream", "third")
	if resp, err := election.Leader(e.ctx); err != nil || string(resp.Kvs[0].Value) != "leader" || len(second) > 0 {
		t.Fatalf("upstream sees the leader as %v, %v, and has won: %t", resp, err, len(second) > 0)
	}
	e.check(first.Resign(e.ctx))
	e.check(receive(e, second, "upstream's win"))
	e.check(election.Proclaim(e.ctx, "proclaimed"))
	e.awaitQueue("proclaimed", "third")
	if len(third) > 0 {
		t.Fatal("the third returned while upstream leads")
	}
	e.check(election.Resign(e.ctx))
	e.awaitWin(third)
}

// docs/leases.md warns of these. If one fails, upstream has mended it.
func TestUpstreamStillHasTheFaultsThatTheDocsWarnOf(t *testing.T) {
	t.Parallel()
	t.Run("Campaign wins without a key", func(t *testing.T) {
		e := onShared(t)
		cli := e.newClient()
		first := e.lead(cli, longTTL)
		session := e.newSession(cli)
		second := e.campaignUpstream(concurrency.NewElection(session, e.name), "upstream")
		e.awaitQueue("leader", "upstream")
		e.check(session.Close())
		e.check(first.Resign(e.ctx))
		e.check(receive(e, second, "upstream's win"))
		e.wantNoKeys(e.name)
	})
	for name, acquire := range map[string]func(*env, *concurrency.Session) error{
		"Campaign": func(e *env, s *concurrency.Session) error {
			return concurrency.NewElection(s, e.name).Campaign(e.ctx, "")
		},
		"Lock": func(e *env, s *concurrency.Session) error { return concurrency.NewMutex(s, e.name).Lock(e.ctx) },
	} {
		t.Run(name+" leaves its key after a lost reply", func(t *testing.T) {
			e := onShared(t)
			cli := e.newClient()
			session := e.newSession(cli)
			cli.loseFirstReplies()
			if err := acquire(e, session); err == nil || len(e.list(e.name)) != 1 {
				t.Fatalf("got %v and the keys %v", err, e.list(e.name))
			}
		})
	}
}
