package integration

import (
	"context"
	"fmt"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/client/v3/concurrency"
	"google.golang.org/protobuf/proto"

	"github.com/etcdx/etcdx/integration/internal/cluster"
	"github.com/etcdx/etcdx/integration/internal/kit"
	"github.com/etcdx/etcdx/integration/internal/proxy"
	"github.com/etcdx/etcdx/integration/internal/subject"
)

// runFaults kills, freezes and isolates a member in turn, the one that victim
// names, and resets all client connections after each. A fault lasts for 3 s,
// and until during has returned.
func runFaults(t *testing.T, c *cluster.Fixture, victim func() *cluster.Member, during func()) {
	for _, f := range []fault{kill, freeze, isolate} {
		m := victim()
		f.inflict(m)
		over := time.After(3 * time.Second)
		during()
		<-over
		kit.Check(t, f.undo(m))
		c.Leader()
		eachFront(c, (*proxy.Proxy).Reset)
	}
}

func TestWatchesEqualTheStoresHistoryUnderFaults(t *testing.T) {
	withAndWithoutAuth(t, cluster.Config{Size: 3}, func(t *testing.T, c *cluster.Fixture) {
		cli := subject.Start(t, c.ClientConfig())
		start := put(t, c, "unwatched", "") + 1
		c.Leader() // so that no member is behind when a watch starts from now
		shapes := map[string][]clientv3.OpOption{
			"prefix":          {clientv3.WithPrefix()},
			"no deletes":      {clientv3.WithPrefix(), clientv3.WithFilterDelete(), clientv3.WithFragment()},
			"previous values": {clientv3.WithPrefix(), clientv3.WithPrevKV(), clientv3.WithRev(start)},
			"no puts":         {clientv3.WithPrefix(), clientv3.WithFilterPut(), clientv3.WithPrevKV()},
		}
		var serving atomic.Uint64
		serving.Store(c.Members[0].ID)
		got := make(map[string]chan []*clientv3.Event)
		for name, opts := range shapes {
			watch, events := cli.Watch(t.Context(), "w/", opts...), make(chan []*clientv3.Event, 1)
			got[name] = events
			go func() { events <- eventsToEnd(t, watch, &serving) }()
		}

		writing, stop := context.WithCancel(t.Context())
		var writers sync.WaitGroup
		defer writers.Wait()
		defer stop()
		var written atomic.Int64
		for seed := range uint64(scribblers) {
			writers.Go(func() { scribble(writing, c.Admin(), seed, &written) })
		}
		victim := func() *cluster.Member {
			if m := c.Member(serving.Load()); m != nil {
				return m
			}
			return c.Leader()
		}
		// An election can take all of a fault's 3 s, and leave nothing to miss.
		runFaults(t, c, victim, func() { awaitMore(t, &written, 75, "writes") })
		stop()
		writers.Wait()
		put(t, c, endKey, "")
		_, err := c.Admin().Delete(kit.Bounded(t), endKey)
		kit.Check(t, err)

		for name, opts := range shapes {
			want := eventsToEnd(t, c.Leader().Client().Watch(kit.Bounded(t), "w/", append(opts, clientv3.WithRev(start))...), new(atomic.Uint64))
			events, _ := kit.Next(t, got[name])
			if len(want) < 20 || len(events) != len(want) {
				t.Fatalf("%s: got %d events, and the store has %d", name, len(events), len(want))
			}
			for i := range want {
				if !proto.Equal(events[i], want[i]) {
					t.Fatalf("%s: event %d is %v, and the store has %v", name, i, events[i], want[i])
				}
			}
		}
	})
}

const endKey = "w/end"

func eventsToEnd(t *testing.T, watch clientv3.WatchChan, serving *atomic.Uint64) (events []*clientv3.Event) {
	for resp := range watch {
		if resp.Err() != nil {
			t.Errorf("the watch ended with %v", resp.Err())
		}
		serving.Store(resp.Header.MemberId)
		for _, ev := range resp.Events {
			if string(ev.Kv.Key) == endKey {
				return events
			}
			events = append(events, ev)
		}
	}
	return events
}

// awaitMore waits until count has grown by n.
func awaitMore(t *testing.T, count *atomic.Int64, n int64, what string) {
	t.Helper()
	from := count.Load()
	kit.Eventually(t, func() error {
		if got := count.Load() - from; got < n {
			return fmt.Errorf("got %d more %s, want %d", got, what, n)
		}
		return nil
	})
}

// scribblers is how many write at once, so that slow writes still add up to a history.
const scribblers = 8

// scribble writes under the watched prefix and beside it, until ctx ends. It
// counts the writes that are acknowledged; others may take effect too.
func scribble(ctx context.Context, kv clientv3.KV, seed uint64, written *atomic.Int64) {
	rng := rand.New(rand.NewPCG(seed, 2))
	key := func() string { return fmt.Sprintf("%c/%d", "wwx"[rng.IntN(3)], rng.IntN(4)) }
	for i := 0; ctx.Err() == nil; i++ {
		op := clientv3.OpPut(key(), fmt.Sprint(i))
		switch rng.IntN(4) {
		case 0:
			op = clientv3.OpDelete(key(), clientv3.WithFromKey())
		case 1:
			op = clientv3.OpTxn(nil, []clientv3.Op{op, clientv3.OpPut("w/txn", fmt.Sprint(i))}, nil)
		}
		ctx, cancel := context.WithTimeout(ctx, kit.Brief)
		if _, err := kv.Do(ctx, op); err == nil {
			written.Add(1)
		}
		cancel()
		time.Sleep(scribblers * 15 * time.Millisecond)
	}
}

func TestNoTwoClientsEverHoldOneLock(t *testing.T) {
	cluster.Long(t)
	kit.SkipBehindProxy(t, "acknowledges renewals that it made earlier")
	withAndWithoutAuth(t, cluster.Config{Size: 3}, func(t *testing.T, c *cluster.Fixture) {
		ctx, stop := context.WithCancel(t.Context())
		var contenders sync.WaitGroup
		defer contenders.Wait()
		defer stop()

		l := &lockRun{t: t, holding: make(chan *contender, 1)}
		for range 4 {
			// Each has its own way in, so that it can be cut off alone.
			who := new(contender)
			cfg := c.ClientConfig()
			for i, m := range c.Members {
				who.links = append(who.links, proxy.Start(t, m.Proxy.Addr()))
				cfg.Endpoints[i] = "http://" + who.links[i].Addr()
			}
			who.cli = subject.Start(t, cfg)
			contenders.Go(func() {
				for ctx.Err() == nil {
					l.contend(ctx, who)
				}
			})
		}

		// A holder that is cut off is how a lock comes to have two.
		for range 2 {
			l.cutOffHolder()
		}
		runFaults(t, c, c.Leader, func() {})
		l.cutOffHolder()
	})
}

type contender struct {
	cli   *clientv3.Client
	links []*proxy.Proxy
}

type lockRun struct {
	t       *testing.T
	holding chan *contender
	// While stay is set, the next to get the lock keeps it for as long as it can.
	stay  atomic.Bool
	turns atomic.Int64

	mu     sync.Mutex
	holder *concurrency.Session
}

func (l *lockRun) contend(ctx context.Context, who *contender) {
	// The context bounds a Grant that went to a frozen member.
	bound, cancel := context.WithTimeout(ctx, 2*time.Second)
	grant, err := who.cli.Grant(bound, 2)
	cancel()
	if err != nil {
		return
	}
	session, err := concurrency.NewSession(who.cli, concurrency.WithLease(grant.ID), concurrency.WithTTL(2), concurrency.WithContext(ctx))
	if err != nil {
		return
	}
	defer func() { _ = session.Close() }()
	if concurrency.NewMutex(session, "lock").Lock(session.Ctx()) != nil || session.Ctx().Err() != nil {
		return
	}

	l.mu.Lock()
	if l.holder != nil && l.holder.Ctx().Err() == nil && session.Ctx().Err() == nil {
		l.t.Error("two clients believe that they hold the lock")
	}
	l.holder = session
	l.mu.Unlock()
	l.turns.Add(1)

	if l.stay.CompareAndSwap(true, false) {
		l.holding <- who
		<-session.Done()
		return
	}
	select {
	case <-session.Done():
	case <-time.After(50 * time.Millisecond):
	}
}

func (l *lockRun) cutOffHolder() {
	l.stay.Store(true)
	who, _ := kit.Next(l.t, l.holding)
	for _, link := range who.links {
		link.Pause()
		defer link.Resume()
	}
	awaitMore(l.t, &l.turns, 1, "turns at the lock")
}
