package ordinary

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"

	"github.com/etcdx/etcdx/integration/internal/cluster"
	"github.com/etcdx/etcdx/integration/internal/kit"
)

// A pair is the two sides, to which the same things happen.
type pair struct {
	clientv3, etcdx *side
	log             *observer.ObservedLogs // etcdx's
	// witness is replaced for each chore.
	witness *witness
}

// startPair returns once every job works on both sides. The keys are under prefix.
func startPair(t *testing.T, c *cluster.Cluster, prefix string, forClientv3, forEtcdx clientv3.Config) *pair {
	t.Helper()
	core, log := observer.New(zap.InfoLevel)
	forEtcdx.Logger = zap.New(core)
	began := time.Now()
	p := &pair{
		clientv3: startSide(t, kit.Clientv3.Start(t, forClientv3), c.Admin(), prefix+"clientv3/", false),
		etcdx:    startSide(t, kit.Etcdx.Start(t, forEtcdx), c.Admin(), prefix+"etcdx/", true),
		log:      log,
		witness:  witnessReads(t, c.Admin()),
	}
	working := func(w *worker) bool { return w.workedSince(began) }
	// A member can refuse a simple token that is a moment old. clientv3's watch then ends,
	// which upstream's resolver does not tell.
	err := cluster.Wait(kit.Patience, func() (err error) {
		for _, w := range p.clientv3.await(ttl, working) {
			w.restart()
			err = fmt.Errorf("clientv3: %s never began to work: %v", w.job.name, w.takeSetbacks())
		}
		return err
	})
	for _, w := range p.etcdx.await(kit.Patience, working) {
		err = errors.Join(err, fmt.Errorf("etcdx: %s never began to work: %v", w.job.name, w.takeSetbacks()))
	}
	if err != nil {
		p.witness.fail(t, err.Error())
	}
	for _, j := range jobs { // the comparison begins here
		p.clientv3.workers[j.name].takeSetbacks()
		p.etcdx.workers[j.name].takeSetbacks()
	}
	return p
}

// rest stops the calls of both sides, or starts them again.
func (p *pair) rest(resting bool) {
	p.clientv3.resting.Store(resting)
	p.etcdx.resting.Store(resting)
}

// callAlone has both sides make one call, and waits for it.
func (p *pair) callAlone(ctx context.Context, name string) {
	var calling sync.WaitGroup
	for _, s := range []*side{p.clientv3, p.etcdx} {
		calling.Go(func() { s.workers[name].runAndNote(ctx, 0) })
	}
	calling.Wait()
}

// await waits until all workers are ready, and returns those that were not in time.
func (s *side) await(limit time.Duration, ready func(*worker) bool) (late []*worker) {
	_ = cluster.Wait(limit, func() error {
		late = nil
		for _, j := range jobs {
			if w := s.workers[j.name]; !ready(w) {
				late = append(late, w)
			}
		}
		if len(late) > 0 {
			return fmt.Errorf("%d jobs are not ready", len(late))
		}
		return nil
	})
	return late
}

// An allowance is what etcdx may lose although clientv3 did not. The zero value is nothing.
type allowance struct {
	// errors matches what a request gets if it is sent at the wrong moment, whichever client
	// sends it. They may fail a call, but not end a job that was working.
	errors []func(error) bool
	// leases is set if no lease can be confirmed or earn time.
	leases bool
	// stalls is set if the trouble lasts, and stops clientv3's work too. etcdx must then go
	// on with only the jobs that clientv3 goes on with.
	stalls bool
}

func (a allowance) covers(j job, s setback) bool {
	if a.leases && j.leased {
		return true
	}
	return !s.ended && slices.ContainsFunc(a.errors, func(matches func(error) bool) bool { return matches(s.err) })
}

func is(target error) func(error) bool {
	return func(err error) bool { return errors.Is(err, target) }
}

// compare waits for the jobs to make new progress, and fails the test for each in which
// etcdx has done worse than clientv3 since the last comparison. If the machine has stalled,
// only a wrong result fails it, and any other loss skips it.
func (p *pair) compare(t *testing.T, allowed allowance) {
	t.Helper()
	mark := time.Now()
	p.clientv3.await(ttl, func(w *worker) bool { return w.workedSince(mark) || w.setBackSince(mark) })
	stuck := p.etcdx.await(kit.Patience, func(w *worker) bool {
		switch {
		case w.workedSince(mark), allowed.leases && w.job.leased:
			return true
		default:
			return allowed.stalls && !p.clientv3.workers[w.job.name].workedSince(mark)
		}
	})
	var losses []string
	for _, w := range stuck {
		losses = append(losses, fmt.Sprintf("etcdx: %s has made no progress for %v", w.job.name, kit.Patience))
	}
	for _, j := range jobs {
		if faults := p.takeFaults(t, j, allowed, mark); len(faults) > 0 {
			losses = append(losses, fmt.Sprintf("etcdx: %s %v%s", j.name, faults[0], andMore(faults)))
		}
	}

	log := p.log.FilterMessageSnippet("etcdx").All()
	p.log.TakeAll()
	if len(losses) == 0 {
		return
	}
	for _, line := range log {
		t.Log("log:", line.Time.Format(timeOfDay), line.Message, line.ContextMap())
	}
	p.witness.fail(t, strings.Join(losses, "\n"))
}

// takeFaults returns etcdx's setbacks in one job that neither clientv3's nor the allowance excuse.
func (p *pair) takeFaults(t *testing.T, j job, allowed allowance, mark time.Time) (faults []setback) {
	t.Helper()
	theirs := p.clientv3.workers[j.name]
	lost := theirs.takeSetbacks()
	if len(lost) > 0 {
		t.Logf("clientv3: %s %v%s", j.name, lost[0], andMore(lost))
	} else if !theirs.workedSince(mark) {
		t.Logf("clientv3: %s is silent", j.name)
		theirs.restart()
	}

	var accepted []setback
	for _, s := range p.etcdx.workers[j.name].takeSetbacks() {
		shared := slices.ContainsFunc(lost, func(their setback) bool { return their.ended || !s.ended })
		switch {
		case errors.Is(s.err, errWrong):
			t.Errorf("etcdx: %s %v", j.name, s)
		case shared || allowed.covers(j, s):
			accepted = append(accepted, s)
		default:
			faults = append(faults, s)
		}
	}
	if len(accepted) > 0 {
		t.Logf("accepted of etcdx: %s %v%s", j.name, accepted[0], andMore(accepted))
	}
	return faults
}

func andMore(setbacks []setback) string {
	if len(setbacks) == 1 {
		return ""
	}
	return fmt.Sprintf(" (and %d more)", len(setbacks)-1)
}
