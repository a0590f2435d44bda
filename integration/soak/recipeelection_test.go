package soak

import (
	"context"
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"sync"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdx/etcdx/recipe"
)

// An election knows every term, numbered in the order of winning.
type election struct {
	// ambush, if set, takes a function for the next leader to call.
	ambush chan func(*client)

	mu       sync.Mutex
	terms    []*recipe.Term
	writes   map[int64]int // by revision, the term whose fence let a write through
	overlaps []error
}

func (s *recipes) campaign(ctx context.Context, cli *client, random *rand.Rand) {
	s.serveTerms(ctx, cli, random, &s.election, func() (*recipe.Term, error) {
		return recipe.Campaign(ctx, cli.Client, s.prefix+"election", cli.name, sessionTTL*time.Second)
	})
}

// serveTerms leads for a while, again and again. It also writes under the fence of
// its previous term, as a leader that was paused would.
func (s *recipes) serveTerms(ctx context.Context, cli *client, random *rand.Rand, e *election, win func() (*recipe.Term, error)) {
	write := func(ctx context.Context, term *recipe.Term, number int) error {
		ctx, cancel := context.WithTimeout(ctx, longestCall)
		defer cancel()
		resp, err := cli.Txn(ctx).If(term.Fence()).Then(clientv3.OpPut(s.prefix+"fenced", "")).Commit()
		if err == nil && resp.Succeeded {
			e.noteWrite(resp.Header.Revision, number)
		}
		return err
	}
	stale := func() {}
	for {
		term, err := win()
		if err != nil {
			if ctx.Err() == nil {
				s.fail(cli, "%v", err)
			}
			return
		}
		number, rose := e.enter(cli, term, time.Since(s.r.start))
		if !rose {
			s.fail(cli, "term %d has revision %d, which is not above all before it", number, term.Revision())
		}
		select {
		case f := <-e.ambush:
			f(cli)
		default:
		}
		// The work needs etcd, so a leader that is cut off leads until it is told.
		for pause(term.Context(), between(random, 50*time.Millisecond, 300*time.Millisecond)) && write(term.Context(), term, number) != nil {
		}
		stale()
		stale = func() { _ = write(ctx, term, number) }
		_ = term.Resign(ctx) // it goes on in the background
	}
}

// enter looks at the contexts themselves, so it does not matter how soon their
// leaders get to run. rose is false if a live term's revision is not the highest.
func (e *election) enter(cli *client, term *recipe.Term, at time.Duration) (number int, rose bool) {
	e.mu.Lock()
	defer e.mu.Unlock()
	rose = true
	for n, rival := range e.terms {
		if term.Revision() <= rival.Revision() && term.Context().Err() == nil {
			rose = false
		}
		if rival.Context().Err() == nil && term.Context().Err() == nil {
			e.overlaps = append(e.overlaps, fmt.Errorf("%s won term %d at %.3fs while term %d lasted", cli.name, len(e.terms), at.Seconds(), n))
		}
	}
	e.terms = append(e.terms, term)
	return len(e.terms) - 1, rose
}

func (e *election) noteWrite(revision int64, number int) {
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.writes == nil {
		e.writes = make(map[int64]int)
	}
	e.writes[revision] = number
}

func (e *election) checkWrites() (problems []error) {
	latest := 0
	for _, revision := range slices.Sorted(maps.Keys(e.writes)) {
		if number := e.writes[revision]; number < latest {
			problems = append(problems, fmt.Errorf("term %d wrote at revision %d, after term %d had", number, revision, latest))
		}
		latest = max(latest, e.writes[revision])
	}
	return problems
}
