package sidebyside

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc/metadata"

	"github.com/etcdx/etcdx/integration/internal/cluster"
	"github.com/etcdx/etcdx/integration/internal/kit"
)

const (
	// tick is the time between a side's reads, and between its other calls.
	tick = 200 * time.Millisecond
	// keysPerTxn is within etcd's limit on a transaction.
	keysPerTxn = 100
)

// A round puts the sides through one plan. The busy clients outlive it.
type round struct {
	t       *testing.T
	cluster *cluster.Fixture
	plan    plan
	prefix  string

	trio[*workload]
	tokensExpire bool
	first        *pb.ResponseHeader // from before the round
	history      map[string][]int64 // the revisions at which each watched key was written
	resets       []span
	witness      *witness
}

type span struct{ from, to time.Time }

// run fails the test for what etcdx has lost, and returns the figures.
func (r *round) run(sides trio[*side]) []figure {
	// The metadata gives the watches a new stream. On the last round's, clientv3
	// would have them refused for its stale token, and there would be nothing to compare.
	ctx, cancel := context.WithCancel(metadata.AppendToOutgoingContext(r.t.Context(), "round", r.prefix))
	r.trio = mapTrio(sides, func(s *side) *workload { return &workload{side: s, ctx: ctx} })
	defer func() {
		cancel()
		for _, w := range r.all() {
			w.callers.Wait()
			w.background.Wait()
			for _, c := range w.habitual {
				_ = c.client.Close()
			}
		}
	}()
	r.first, r.history = r.header(), make(map[string][]int64)
	r.witness = startWitness(r.plain)
	r.open()

	began := time.Now()
	for _, w := range r.all() {
		w.shape(r.plan)
		w.requests.take()
		for _, c := range w.habitual {
			c.sent.take()
		}
	}
	r.play()
	r.compareEvents()
	for _, w := range r.all() {
		w.callers.Wait()
		w.mend()
	}
	elapsed := time.Since(began)
	r.cluster.Leader()
	elected := r.header().RaftTerm != r.first.RaftTerm
	sent := mapTrio(sides, func(s *side) traffic { return s.requests.take() })
	figures := r.figures(sent, elapsed)
	r.compareRequests(sent, elapsed, elected)
	r.compareCalls(elected)
	r.compareLeases()
	return figures
}

func (r *round) key(i int) string { return fmt.Sprint(r.prefix, i) }

func (r *round) header() *pb.ResponseHeader {
	ctx, cancel := context.WithTimeout(r.t.Context(), patience)
	defer cancel()
	resp, err := r.cluster.Admin().Get(ctx, "key")
	kit.Check(r.t, err)
	return resp.Header
}

// open starts the callers, the watches and the leases, over links that are still sound.
func (r *round) open() {
	for _, w := range r.all() {
		w.addCallers(r.t)
	}
	r.onEachSide((*workload).warmCallers)
	r.onEachSide(func(w *workload) error {
		var opening []<-chan struct{}
		for i := range r.plan.watches {
			opening = append(opening, w.watch(r.key(i), r.first.Revision+1))
		}
		for timeout := time.After(2 * patience); len(opening) > 0; opening = opening[1:] {
			select {
			case <-opening[0]:
			case <-timeout:
				return fmt.Errorf("a watch did not open; it is etcdx's: %t", w == r.ours)
			}
		}
		return nil
	})
	for range r.plan.leases {
		r.onEachSide(func(w *workload) error { return cluster.Wait(patience, w.holdLease) })
	}
}

// onEachSide runs f for all sides at once, and ends the test if it fails.
func (r *round) onEachSide(f func(*workload) error) {
	var errs kit.Record[error]
	var running sync.WaitGroup
	for _, w := range r.all() {
		running.Go(func() { errs.Add(f(w)) })
	}
	running.Wait()
	kit.Check(r.t, errors.Join(errs.All()...))
}

// play runs the plan's steps beside the calls and the events.
func (r *round) play() {
	defer kit.Starve(*spinners)()
	start := time.Now()
	var background sync.WaitGroup
	defer background.Wait()
	background.Go(func() {
		for _, s := range r.plan.steps {
			time.Sleep(time.Until(start.Add(s.at)))
			if s.action == staleTokens {
				background.Go(r.staleTokens) // it may be slow, and must not prolong a pause
			} else {
				r.impair(s)
			}
		}
	})
	large := strings.Repeat("x", r.plan.largeValue)
	background.Go(func() {
		for n := range int(roundLength / tick) {
			time.Sleep(time.Until(start.Add(time.Duration(n) * tick)))
			// The sides take turns to be first, which is quicker on a busy machine.
			for sides, i := r.all(), 0; i < len(sides); i++ {
				w := sides[(n+i)%len(sides)]
				w.keepHabits(n, r.plan)
				// Each kind of request comes with a deadline and without.
				w.start(get, n, n%2 == 0)
				w.start(otherRequests[n%len(otherRequests)], n, n%2 == 1)
				switch {
				case n == 10:
					w.start(put(large), n, true)
				case n%10 == 5:
					w.watch(r.key(n), r.first.Revision+1)
				}
			}
		}
	})

	r.write(large, 0, 1)
	for n := 1; time.Since(start) < roundLength; n++ {
		r.write("small", n, n+5)
		time.Sleep(tick)
	}
	for from := 0; from < r.plan.watches; from += keysPerTxn {
		r.write("last", from, min(from+keysPerTxn, r.plan.watches))
	}
}

func (r *round) impair(s step) {
	if s.action == reset || s.action == kill {
		// On a busy machine the step itself can take seconds.
		began := time.Now()
		defer func() { r.resets = append(r.resets, span{began, time.Now()}) }()
	}
	switch member := r.cluster.Members[s.target]; s.action {
	case freeze:
		member.Freeze()
	case thaw:
		member.Thaw()
	case isolate:
		member.Isolate()
	case rejoin:
		member.Rejoin()
	case kill:
		member.Kill()
	case restart:
		if err := member.Restart(); err != nil {
			r.t.Error(err)
		}
	default:
		for _, w := range r.all() {
			w.impair(s, r.plan)
		}
	}
}

// staleTokens makes a change to auth, after which every signed token is refused.
func (r *round) staleTokens() {
	err := cluster.Wait(patience, func() error {
		ctx, cancel := context.WithTimeout(r.t.Context(), patience)
		defer cancel()
		_, err := r.cluster.Admin().RoleAdd(ctx, fmt.Sprint(time.Now().UnixNano()))
		return err
	})
	if err != nil {
		r.t.Errorf("making the tokens stale: %v", err)
	}
}

// write puts value into a range of the watched keys, exactly once, and adds that
// to the history.
func (r *round) write(value string, from, to int) {
	marker := fmt.Sprint(r.prefix, "written/", value[:4], from)
	ops := []clientv3.Op{clientv3.OpPut(marker, "")}
	for i := from; i < to; i++ {
		ops = append(ops, clientv3.OpPut(r.key(i), value))
	}
	var resp *clientv3.TxnResponse
	kit.Check(r.t, cluster.Wait(patience, func() (err error) {
		ctx, cancel := context.WithTimeout(r.t.Context(), patience)
		defer cancel()
		resp, err = r.cluster.Admin().Txn(ctx).
			If(clientv3.Compare(clientv3.Version(marker), "=", 0)).Then(ops...).Else(clientv3.OpGet(marker)).Commit()
		return err
	}))
	revision := resp.Header.Revision
	if !resp.Succeeded {
		revision = resp.Responses[0].GetResponseRange().Kvs[0].ModRevision
	}
	for i := from; i < to; i++ {
		r.history[r.key(i)] = append(r.history[r.key(i)], revision)
	}
}

// metReset reports whether c may have been on a connection that was reset.
func (r *round) metReset(c *call) bool {
	const noticedWithin = 2 * time.Second
	return slices.ContainsFunc(r.resets, func(reset span) bool {
		return c.ended.After(reset.from) && c.began.Before(reset.to.Add(noticedWithin))
	})
}
