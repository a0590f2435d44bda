package soak

import (
	"context"
	"fmt"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdx/etcdx"
	"github.com/etcdx/etcdx/integration/internal/cluster"
	"github.com/etcdx/etcdx/recipe"
)

// recipes is a round's workload for the package recipe: each client runs all that write, and ListWatch.
type recipes struct {
	r      *round
	prefix string // of the keys that they write, apart from the round's history
	crew   *crew

	copies   copyLog
	election election
	tally    tally

	commits, receiptsRead, gaps, waitsGivenUp, triesRefused atomic.Int64

	mu       sync.Mutex
	problems []error
}

func (r *round) startRecipes() *recipes {
	s := &recipes{r: r, prefix: fmt.Sprintf("recipes%d/", r.number), crew: newCrew(r.t)}
	workers := []func(context.Context, *client, *rand.Rand){s.keepCopy, s.count, s.increment, s.register, s.campaign, s.takeLock}
	for _, cli := range r.clients {
		for _, work := range workers {
			s.crew.start(work, cli, fork(r.random))
		}
	}
	return s
}

func (s *recipes) fail(cli *client, format string, args ...any) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.problems = append(s.problems, fmt.Errorf("%s at %.3fs: %s", cli.name, time.Since(s.r.start).Seconds(), fmt.Sprintf(format, args...)))
}

// check stops the workload, and holds it to the round's history.
func (s *recipes) check(history []event) {
	t := s.r.t
	s.crew.cancel()
	s.crew.await("the recipes to stop")
	report(t, s.problems)
	report(t, s.copies.check(history))
	report(t, s.tally.check())
	for _, e := range []*election{&s.election, &s.r.recipeLock} {
		report(t, e.checkWrites())
		s.r.lock.overlaps = append(s.r.lock.overlaps, e.overlaps...) // they need the same fix in etcd
	}

	summary := "recipes"
	for _, count := range []struct {
		what       string
		got, least int
	}{
		{"copies", len(s.copies.all), 100},
		{"listings", s.copies.listings, 10},
		{"gaps in a registration", int(s.gaps.Load()), 5},
		{"terms", len(s.election.terms), 5},
		{"fenced writes", len(s.election.writes), 5},
		{"locks", len(s.r.recipeLock.terms), 5},
		{"waits for a lock given up", int(s.waitsGivenUp.Load()), 1},
		{"tries of a lock refused", int(s.triesRefused.Load()), 1},
		{"updates", len(s.tally.values), 100},
		{"commits", int(s.commits.Load()), 100},
		{"outcomes read from a receipt", int(s.receiptsRead.Load()), 1},
	} {
		summary += fmt.Sprintf(", %d %s", count.got, count.what)
		if count.got < count.least {
			t.Errorf("the round proves too little: %d %s, want at least %d", count.got, count.what, count.least)
		}
	}
	t.Log(summary)
}

// persistently repeats a call through the faults, even once the round is over.
func (s *recipes) persistently(call func(context.Context) error) error {
	return cluster.Wait(patience/2, func() error {
		ctx, cancel := context.WithTimeout(s.r.t.Context(), longestCall)
		defer cancel()
		return call(ctx)
	})
}

// register deletes its own registration's key again and again. Each gap must be
// signaled and closed, whatever the faults add to it.
func (s *recipes) register(ctx context.Context, cli *client, random *rand.Rand) {
	key := s.prefix + "service/" + cli.name
	reg, err := recipe.Register(s.r.t.Context(), cli.Client, key, "", sessionTTL*time.Second)
	if err != nil {
		s.fail(cli, "%v", err)
		return
	}
	defer func() { _ = reg.Close() }()
	wantKeys := func(ctx context.Context, want int64) error {
		resp, err := cli.Get(ctx, key, clientv3.WithCountOnly())
		if err == nil && resp.Count != want {
			err = fmt.Errorf("there are %d keys", resp.Count)
		}
		return err
	}
	for {
		err := s.persistently(func(ctx context.Context) error {
			select {
			case <-reg.Changed():
			default:
			}
			if err := reg.Err(); err != nil {
				return err
			}
			return wantKeys(ctx, 1)
		})
		if err != nil {
			s.fail(cli, "%s was not put back: %v", key, err)
			return
		}
		if !pause(ctx, between(random, 100*time.Millisecond, time.Second)) {
			break
		}
		if s.persistently(func(ctx context.Context) error { _, err := cli.Delete(ctx, key); return err }) != nil {
			continue
		}
		select {
		case <-reg.Changed():
			s.gaps.Add(1)
		case <-time.After(patience / 2):
			s.fail(cli, "%s was deleted, and Err never said so", key)
			return
		}
	}
	_ = reg.Close() // if it times out, it goes on in the background
	if err := s.persistently(func(ctx context.Context) error { return wantKeys(ctx, 0) }); err != nil {
		s.fail(cli, "%s outlasts Close: %v", key, err)
	}
}

// count writes a key of its own with each commit, in one branch or the other, so
// that its version is the number of transactions applied.
func (s *recipes) count(ctx context.Context, cli *client, random *rand.Rand) {
	key := fmt.Sprintf("%scounter/%x", s.prefix, random.Uint64())
	once := recipe.NewOnce(cli.Client, s.prefix+"receipts/")
	defer func() { _ = once.Close() }()
	put := []clientv3.Op{clientv3.OpPut(key, "")}
	var last recipe.Outcome
	var commits int64
	for ; pause(ctx, between(random, 10*time.Millisecond, 100*time.Millisecond)); commits++ {
		// A repeat would turn either comparison round.
		succeeds := random.IntN(2) == 0
		cmp := clientv3.Compare(clientv3.Version(key), map[bool]string{true: "=", false: "!="}[succeeds], commits)
		otherwise := put
		if succeeds && random.IntN(2) == 0 {
			otherwise = nil
		}
		commitCtx, cancel := context.WithTimeout(s.r.t.Context(), patience/2)
		outcome, err := once.Commit(commitCtx, []clientv3.Cmp{cmp}, put, otherwise)
		cancel()
		if err != nil || outcome.Succeeded != succeeds {
			s.fail(cli, "commit %d gave Succeeded=%t, want %t; error %v, MaybeApplied=%t", commits+1, outcome.Succeeded, succeeds, err, etcdx.MaybeApplied(err))
			return
		}
		if last = outcome; outcome.Response == nil {
			s.receiptsRead.Add(1)
		}
	}
	s.commits.Add(commits)
	err := s.persistently(func(ctx context.Context) error {
		resp, err := cli.Txn(ctx).If(
			clientv3.Compare(clientv3.Version(key), "=", commits),
			clientv3.Compare(clientv3.ModRevision(key), "=", last.Revision),
		).Else(clientv3.OpGet(key)).Commit()
		if err == nil && !resp.Succeeded {
			s.fail(cli, "%d commits up to revision %d left %v", commits, last.Revision, resp.Responses[0])
		}
		return err
	})
	if err != nil {
		s.fail(cli, "reading %s: %v", key, err)
	}
}
