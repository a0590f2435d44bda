package soak

import (
	"context"
	"fmt"
	"math/rand/v2"
	"sync"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdx/etcdx/integration/internal/cluster"
	"github.com/etcdx/etcdx/integration/internal/kit"
	"github.com/etcdx/etcdx/integration/internal/proxy"
)

const writersPerClient = 3

// A round is one pass through all faults, with its workload and its checks.
type round struct {
	t       *testing.T
	cluster *cluster.Fixture
	clients []*client
	number  int
	random  *rand.Rand // for the test's own goroutine

	prefix     string // of every key that is written or watched
	start      time.Time
	first      int64 // the first revision that can hold such a key
	ledger     *ledger
	watches    watchLog
	lock       *lock
	recipeLock election
}

func newRound(t *testing.T, c *cluster.Fixture, clients []*client, number int, random *rand.Rand) *round {
	prefix := fmt.Sprintf("round%d/", number)
	return &round{
		t: t, cluster: c, clients: clients, number: number, random: random,
		prefix: prefix, start: time.Now(), ledger: newLedger(prefix),
		lock:       newLock(fmt.Sprintf("lock%d", number)),
		recipeLock: election{ambush: make(chan func(*client))},
	}
}

func (r *round) run() {
	// The earlier rounds are checked, and the members need not keep them.
	last := r.put("begin")
	ctx, cancel := context.WithTimeout(r.t.Context(), patience)
	defer cancel()
	if _, err := r.cluster.Admin().Compact(ctx, last); err != nil {
		r.t.Fatal(err)
	}
	r.first = last + 1

	recipes := r.startRecipes()
	faults := r.work()
	history := r.readHistory()
	recipes.check(history)
	report(r.t, checkLinearizable(r.ledger.calls))
	report(r.t, checkWrites(r.ledger.calls, history))
	report(r.t, checkDeletes(r.ledger.calls, history))
	report(r.t, checkWatches(r.watches.all, history))
	r.checkNotVacuous(faults, history)
}

// work runs the workload under faults, and returns how many faults there were.
func (r *round) work() int {
	workers, watchers, contenders := newCrew(r.t), newCrew(r.t), newCrew(r.t)
	for _, cli := range r.clients {
		for range writersPerClient {
			workers.start(r.write, cli, fork(r.random))
		}
		contenders.start(r.contend, cli, fork(r.random))
		workers.start(r.watchBriefly, cli, fork(r.random))
		watchers.start(r.watchEverything, cli, fork(r.random))
		watchers.start(r.watchEndKey, cli, fork(r.random))
	}
	stopStarving := kit.Starve(*spinners)
	faults := r.injectFaults()
	stopStarving()

	workers.cancel()
	contenders.cancel()
	workers.await("the writers and the brief watches to stop")
	r.put(r.endKey())
	watchers.await("the watches to reach the last write")
	for _, cli := range r.clients {
		cli.eachLink((*proxy.Proxy).Reset) // TCP gives up on the dark connections
	}
	contenders.await("the lock holders to stop")
	return faults
}

// endKey is written once, after all else that the round checks.
func (r *round) endKey() string { return r.prefix + "end" }

// put writes past the faults, and returns the revision.
func (r *round) put(key string) int64 {
	r.cluster.Leader()
	ctx, cancel := context.WithTimeout(r.t.Context(), patience)
	defer cancel()
	resp, err := r.cluster.Admin().Put(ctx, key, "")
	if err != nil {
		r.t.Fatalf("writing %s: %v", key, err)
	}
	return resp.Header.Revision
}

// readHistory returns the round's events, as plain clientv3 reads them from a
// cluster that is whole again.
func (r *round) readHistory() (history []event) {
	ctx, cancel := context.WithTimeout(r.t.Context(), patience)
	defer cancel()
	// One member serves both login and watch. Another may not know the token yet.
	for resp := range r.cluster.Leader().Client().Watch(ctx, r.prefix, clientv3.WithPrefix(), clientv3.WithRev(r.first)) {
		if err := resp.Err(); err != nil {
			r.t.Fatalf("reading the history: %v", err)
		}
		for _, ev := range resp.Events {
			if history = append(history, eventOf(ev)); string(ev.Kv.Key) == r.endKey() {
				return history
			}
		}
	}
	r.t.Fatalf("reading the history: it stopped after %d events", len(history))
	return nil
}

// checkNotVacuous fails a round that gave the other checks too little to find.
// The minimums are far below what even a crowded machine reaches.
func (r *round) checkNotVacuous(faults int, history []event) {
	written := revisionsByValue(history)
	outcomes := make(map[outcome]int)
	appliedInDoubt := 0
	for _, c := range r.ledger.calls {
		outcomes[c.outcome]++
		if c.outcome == inDoubt && len(written[c.value]) > 0 {
			appliedInDoubt++
		}
	}
	summary := fmt.Sprintf("round %d, %v", r.number, time.Since(r.start).Round(time.Second))
	for _, count := range []struct {
		what       string
		got, least int
	}{
		{"faults", faults, 8},
		{"calls answered", outcomes[answered], 300},
		{"calls failed for certain", outcomes[failed], 0},
		{"writes in doubt", outcomes[inDoubt], 5},
		{"writes in doubt that were applied", appliedInDoubt, 1},
		{"events", len(history), 200},
		{"watches", len(r.watches.all), 3 * clientCount},
		{"locks taken", r.lock.taken, 5},
		{"locks lost while held", r.lock.lost, 1},
	} {
		summary += fmt.Sprintf(", %d %s", count.got, count.what)
		if count.got < count.least {
			r.t.Errorf("the round proves too little: %d %s, want at least %d", count.got, count.what, count.least)
		}
	}
	r.t.Log(summary)
}

// A crew is a group of goroutines that stop together.
type crew struct {
	t       *testing.T
	ctx     context.Context
	cancel  context.CancelFunc
	running sync.WaitGroup
}

func newCrew(t *testing.T) *crew {
	ctx, cancel := context.WithCancel(t.Context())
	return &crew{t: t, ctx: ctx, cancel: cancel}
}

func (c *crew) start(work func(context.Context, *client, *rand.Rand), cli *client, random *rand.Rand) {
	c.running.Go(func() { work(c.ctx, cli, random) })
}

func (c *crew) await(what string) {
	defer c.cancel()
	done := make(chan struct{})
	go func() {
		c.running.Wait()
		close(done)
	}()
	select {
	case <-done:
	case <-time.After(patience):
		c.t.Fatalf("waited %v for %s\n%s", patience, what, goroutineDump())
	}
}
