package main

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdx/etcdx/integration/internal/cluster"
	"github.com/etcdx/etcdx/integration/internal/load"
)

const (
	// patience bounds the setting of the stage, and the election.
	patience = 30 * time.Second
	// holdersPerMember start evenly spread over renewalCycle, so that the fault
	// finds each at another point of it.
	holdersPerMember = 4
)

// renewalCycle returns the longest time between renewals: a third of the TTL,
// which clientv3 rounds up to the next half second.
func renewalCycle() time.Duration {
	const step = 500 * time.Millisecond
	return (time.Duration(*leaseTTL) * time.Second / 3).Truncate(step) + step
}

var errShifted = errors.New("the stage shifted before the fault")

// A result is how one kind of client fared in one run.
type result struct {
	calls, watch time.Duration // or never
	leases, lost int

	reads, writes tally
	// slowest is the longest that a call took to succeed, and lag is the same but
	// for the outage.
	slowest, lag time.Duration
	hurried      hurriedResult

	// The rest is about the run, and the same for every kind.
	outage time.Duration // from the fault until the cluster could serve
	// disturbed is set if calls failed later that never went near the victim:
	// the machine was overloaded, or there was another election.
	disturbed bool
}

// A tally counts calls.
type tally struct{ failed, all int }

func tallyOf(calls load.Calls) tally { return tally{len(calls.Failed()), len(calls)} }

// A stage is a cluster with one member singled out.
type stage struct {
	*cluster.Cluster
	ctx            context.Context // ends with the run, and closes its clients
	leader, victim *cluster.Member
	survivors      []*cluster.Member
}

// A cast is the clients of one kind. Each has one job, so that none learns of
// the fault from another's traffic.
type cast struct {
	caller, loaded, hurrier *clientv3.Client
	watcher                 *watcher
	holders                 []*holder

	steady, load, hurried *load.Load // on caller, loaded and hurrier
}

// run measures every kind against one fault. phase, from 0 to 1, moves the fault
// within the clients' cycles of renewals and probes.
func run(f fault, phase float64) ([]result, error) {
	c, err := cluster.New(cluster.Config{Size: 3, TLS: *secure, Auth: *secure, Fsync: f.fsync})
	if err != nil {
		return nil, err
	}
	defer c.Close()
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	s, err := newStage(ctx, c, f)
	if err != nil {
		return nil, err
	}

	casts, errs := make([]cast, len(kinds)), make([]error, len(kinds))
	var joining sync.WaitGroup
	for i, k := range kinds {
		joining.Go(func() { casts[i], errs[i] = s.join(k) })
	}
	joining.Wait()
	if err := errors.Join(errs...); err != nil {
		return nil, err
	}
	spared, err := s.connectSpared()
	if err != nil {
		return nil, err
	}
	loadConfig := followerLoad
	if f.leader {
		loadConfig = leaderLoad
	}
	for i := range casts {
		casts[i].steady = load.Start(ctx, casts[i].caller, steadyCalls)
		casts[i].load = load.Start(ctx, casts[i].loaded, loadConfig)
		casts[i].hurried = load.Start(ctx, casts[i].hurrier, hurriedLoad)
	}
	control := load.Start(ctx, spared, hurriedLoad)
	time.Sleep(time.Second/2 + time.Duration(phase*float64(time.Second)))
	if err := s.verify(casts); err != nil {
		return nil, fmt.Errorf("%w: %w", errShifted, err)
	}

	striking := time.Now()
	if err := f.cause(s.victim); err != nil {
		return nil, err
	}
	struck := time.Now()
	var ending sync.WaitGroup
	endWithWindow := func(l *load.Load) {
		ending.Go(func() {
			time.Sleep(time.Until(struck.Add(loadWindow)))
			l.Stop(patience)
		})
	}
	endWithWindow(control)
	for _, cast := range casts {
		endWithWindow(cast.load)
		endWithWindow(cast.hurried)
	}
	serving, err := s.firstWrite()
	if err != nil {
		return nil, err
	}
	results, err := s.observe(casts, serving)
	if err != nil {
		return nil, err
	}

	ending.Wait()
	for i, cast := range casts {
		calls := cast.load.Calls().EndedAfter(striking)
		writes := calls.Writes()
		if !loadConfig.Writes {
			writes = cast.steady.Calls().EndedAfter(striking).BeganBefore(struck.Add(loadWindow)).Writes()
		}
		r := &results[i]
		r.outage = serving.Sub(struck)
		r.reads, r.writes = tallyOf(calls.Reads()), tallyOf(writes)
		r.slowest, r.lag = calls.Succeeded().Slowest(), lag(calls.Succeeded(), serving)
		r.hurried = tallyHurried(cast.hurried.Calls().EndedAfter(striking), control.Calls(), serving)
	}
	return results, nil
}

// observe waits out the limit, and returns how each cast's steady calls, watch and
// leases fared.
func (s *stage) observe(casts []cast, serving time.Time) ([]result, error) {
	control := load.Start(s.ctx, s.Admin(), steadyCalls)
	time.Sleep(time.Until(serving.Add(*limit)))
	disturbed := recovery(control.Calls(), serving) > goneTargets.calls
	results := make([]result, len(casts))
	for i, cast := range casts {
		results[i] = result{
			calls: recovery(cast.steady.Calls(), serving), watch: cast.watcher.delay(serving),
			leases: len(cast.holders), disturbed: disturbed,
		}
	}
	control.Stop(0)

	live, err := s.liveLeases()
	if err != nil {
		return nil, err
	}
	for i, cast := range casts {
		cast.steady.Stop(0)
		for _, h := range cast.holders {
			if h.closed.Load() || !live[h.lease] {
				results[i].lost++
			}
		}
	}
	return results, nil
}

func newStage(ctx context.Context, c *cluster.Cluster, f fault) (*stage, error) {
	leader, err := c.Leader()
	if err != nil {
		return nil, err
	}
	without := func(m *cluster.Member) []*cluster.Member {
		return slices.DeleteFunc(slices.Clone(c.Members), func(other *cluster.Member) bool { return other == m })
	}
	victim := leader
	if !f.leader {
		victim = without(leader)[0]
	}
	return &stage{Cluster: c, ctx: ctx, leader: leader, victim: victim, survivors: without(victim)}, nil
}

// join starts the clients of one kind.
func (s *stage) join(k kind) (c cast, err error) {
	if c.caller, err = s.connectCaller(k); err != nil {
		return c, err
	}
	if c.loaded, err = s.connectCaller(k); err != nil {
		return c, err
	}
	if c.hurrier, err = s.connectCaller(k); err != nil {
		return c, err
	}
	if c.watcher, err = s.startWatcher(k); err != nil {
		return c, err
	}
	servers := []*cluster.Member{s.victim}
	if s.victim == s.leader {
		// A healthy follower forwards renewals to the leader, and waits for it.
		servers = append(servers, s.survivors[0])
	}
	tick := time.Tick(renewalCycle() / holdersPerMember)
	for i := range holdersPerMember {
		if i > 0 {
			<-tick
		}
		for _, m := range servers {
			h, err := s.startHolder(k, m)
			if err != nil {
				return c, err
			}
			c.holders = append(c.holders, h)
		}
	}
	return c, nil
}

// verify checks that the fault will hit the member in the role, and with the
// streams, that the table says.
func (s *stage) verify(casts []cast) error {
	leader, err := s.Leader()
	if err != nil {
		return err
	}
	if leader != s.leader {
		return fmt.Errorf("%v took over from %v", leader, s.leader)
	}
	// A stream says where it is only by answering, which would set etcdx's
	// probes in step with the fault. So ask the member.
	watches, err := s.victim.Metric("etcd_debugging_mvcc_watcher_total")
	if err != nil {
		return err
	}
	if int(watches) != len(casts) {
		return fmt.Errorf("%v serves %v of %d watches", s.victim, watches, len(casts))
	}
	for _, c := range casts {
		for _, h := range c.holders {
			if h.closed.Load() || h.renewedBy.Load() != h.server.ID {
				return fmt.Errorf("%v does not renew lease %x", h.server, h.lease)
			}
		}
	}
	return nil
}

// firstWrite returns when the survivors first committed a write, which is the
// event that the watchers wait for. Attempts overlap, because one that was
// forwarded to the old leader is never answered.
func (s *stage) firstWrite() (time.Time, error) {
	ctx, cancel := context.WithTimeout(s.ctx, patience)
	defer cancel()
	committed := make(chan time.Time, 1)
	for tick := time.Tick(25 * time.Millisecond); ; {
		for _, m := range s.survivors {
			go func() {
				if _, err := m.Client().Put(ctx, watchedKey, ""); err == nil {
					select {
					case committed <- time.Now():
					default:
					}
				}
			}()
		}
		select {
		case at := <-committed:
			return at, nil
		case <-ctx.Done():
			return time.Time{}, fmt.Errorf("the survivors committed nothing in %v\n%s", patience, s.LogTails())
		case <-tick:
		}
	}
}
