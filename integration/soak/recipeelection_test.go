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
	mu       sync.Mutex
	terms    []*recipe.Term
	writes   map[int64]int // by revision, the term whose fence let a write through
	overlaps []error
}

// campaign leads for a while, again and again. It also writes under the fence of
// its previous term, as a leader that was paused would.
func (s *recipes) campaign(ctx context.Context, cli *client, random *rand.Rand) {
	write := func(ctx context.Context, term *recipe.Term, number int) error {
		ctx, cancel := context.WithTimeout(ctx, longestCall)
		defer cancel()
		resp, err := cli.Txn(ctx).If(term.Fence()).Then(clientv3.OpPut(s.prefix+"fenced", "")).Commit()
		if err == nil && resp.Succeeded {
			s.election.noteWrite(resp.Header.Revision, number)
		}
		return err
	}
	stale := func() {}
	for {
		term, err := recipe.Campaign(ctx, cli.Client, s.prefix+"election", cli.name, sessionTTL*time.Second)
		if err != nil {
			if ctx.Err() == nil {
				s.fail(cli, "%v", err)
			}
			return
		}
		number := s.election.enter(cli, term, time.Since(s.r.start))
		// The work needs etcd, so a leader that is cut off leads until it is told.
		for pause(term.Context(), between(random, 50*time.Millisecond, 300*time.Millisecond)) && write(term.Context(), term, number) != nil {
		}
		stale()
		stale = func() { _ = write(ctx, term, number) }
		_ = term.Resign(ctx) // it goes on in the background
	}
}

// enter looks at the contexts themselves, so it does not matter how soon their
// leaders get to run.
func (e *election) enter(cli *client, term *recipe.Term, at time.Duration) (number int) {
	e.mu.Lock()
	defer e.mu.Unlock()
	for n, rival := range e.terms {
		if rival.Context().Err() == nil && term.Context().Err() == nil {
			e.overlaps = append(e.overlaps, fmt.Errorf("%s won term %d at %.3fs while term %d lasted", cli.name, len(e.terms), at.Seconds(), n))
		}
	}
	e.terms = append(e.terms, term)
	return len(e.terms) - 1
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
