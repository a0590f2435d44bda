package sidebyside

import (
	"context"
	"slices"
	"testing"
	"time"

	"github.com/etcdx/etcdx/integration/internal/kit"
)

// A witness finds out when a quorum could be proved over a side's links.
type witness struct {
	began  time.Time
	proofs kit.Record[proof]
}

// A proof is a linearizable read that succeeded.
type proof struct{ sent, answered time.Time }

// witnessKey marks the context of a witness's read.
type witnessKey struct{}

// startWitness reads through w's first client at each tick, until the round ends. A read
// counts as sent when it was due, so that a stall of this process shows too.
func startWitness(w *workload) *witness {
	wit := &witness{began: time.Now()}
	ctx := context.WithValue(w.ctx, witnessKey{}, true)
	w.background.Go(func() {
		for due := wit.began; ctx.Err() == nil; due = due.Add(tick) {
			time.Sleep(time.Until(due))
			w.background.Go(func() {
				if _, err := w.client(0).Get(ctx, "key"); err == nil {
					wit.proofs.Add(proof{due, time.Now()})
				}
			})
		}
	})
	return wit
}

// longestOutage returns how old the newest proof got, at worst, between two times.
func (wit *witness) longestOutage(from, to time.Time) (longest time.Duration) {
	proofs := wit.proofs.All()
	slices.SortFunc(proofs, func(a, b proof) int { return a.answered.Compare(b.answered) })
	newest := wit.began
	for _, p := range proofs {
		if p.answered.After(to) {
			break
		}
		if p.answered.After(from) {
			longest = max(longest, p.answered.Sub(newest))
		}
		if p.sent.After(newest) {
			newest = p.sent
		}
	}
	return max(longest, to.Sub(newest))
}

func TestTheWitnessTimesAnOutageFromTheSendingOfTheLastProof(t *testing.T) {
	wit := &witness{began: time.Now()}
	at := func(second int) time.Time { return wit.began.Add(time.Duration(second) * time.Second) }
	for _, p := range [][2]int{{0, 1}, {1, 2}, {6, 7}, {2, 8}, {8, 9}} {
		wit.proofs.Add(proof{at(p[0]), at(p[1])})
	}
	for _, c := range []struct{ from, to, want int }{{0, 2, 2}, {0, 5, 4}, {0, 9, 6}, {7, 9, 3}, {9, 20, 12}} {
		if got := wit.longestOutage(at(c.from), at(c.to)); got != time.Duration(c.want)*time.Second {
			t.Errorf("from %d s to %d s: got %v, want %d s", c.from, c.to, got, c.want)
		}
	}
}
