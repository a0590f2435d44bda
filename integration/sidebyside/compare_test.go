package sidebyside

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"

	"github.com/etcdx/etcdx"
	"github.com/etcdx/etcdx/integration/internal/cluster"
)

// survivableOutage is how long a lease can go without an answer, wherever it is in
// its cycle. That is two thirds of the TTL, less a margin for a crowded machine.
const survivableOutage = leaseTTL / 2

// serverTimeout is how long etcd works on a request before it gives up.
const serverTimeout = 7 * time.Second

// allowed returns how long etcdx may take for what took clientv3 d. What comes
// later than that counts as lost.
func (r *round) allowed(d time.Duration) time.Duration {
	// The round trips are for a reconnect or a login, which may hit only one side.
	return 2*d + 3*r.plan.roundTrip + 5*time.Second
}

// compareEvents waits for the last events, over links that are still slow.
func (r *round) compareEvents() {
	written := time.Now()
	_ = cluster.Wait(patience, func() error { // what is still missing then is reported below
		waiting, _ := r.ours.heard(r.history)
		plainWaiting, plainLast := r.plain.heard(r.history)
		if waiting == 0 || plainWaiting == 0 && time.Since(written) > r.allowed(max(plainLast.Sub(written), 0)) {
			return nil
		}
		return fmt.Errorf("%d watches are waiting", waiting)
	})

	plain := r.plain.watchesNow()
	var lost []string
	complete, plainComplete := 0, 0
	for i, w := range r.ours.watchesNow() {
		want := r.history[w.key]
		plainKept := plain[i].err == nil && slices.Equal(plain[i].revisions, want)
		if plainKept {
			plainComplete++
		}
		inOrder := len(w.revisions) <= len(want) && slices.Equal(w.revisions, want[:len(w.revisions)])
		switch {
		case w.err == nil && slices.Equal(w.revisions, want):
			complete++
		case !inOrder, plainKept, w.err != nil && plain[i].err == nil:
			lost = append(lost, fmt.Sprintf("%s has revisions %v of %v, and the error %v", w.key, w.revisions, want, w.err))
		}
	}
	r.t.Logf("watches with every event after %v, of %d: etcdx %d, clientv3 %d",
		time.Since(written).Round(time.Millisecond), len(plain), complete, plainComplete)
	r.report("watches", lost)
}

func (r *round) compareCalls(elected bool) {
	slowest := r.plain.slowest()
	var lost []string
	failed, plainFailed := 0, 0
	for i, c := range r.ours.calls {
		if c.err != nil {
			failed++
		}
		switch took := c.ended.Sub(c.began); {
		case r.plain.calls[i].err != nil:
			plainFailed++
		case c.write && etcdx.MaybeApplied(c.err) && r.metReset(c), elected:
		case etcdx.IsTransient(c.err) && min(took, slowest) >= serverTimeout: // the member is overloaded
		case errors.Is(c.err, rpctypes.ErrLeaseNotFound): // compareLeases judges that
		case c.err != nil, took > r.allowed(slowest):
			lost = append(lost, fmt.Sprintf("call %d, a %s, took %v and returned %v", i, c.name, took, c.err))
		}
	}
	r.t.Logf("failed calls, of %d: etcdx %d, clientv3 %d; the slowest: %v, %v", len(r.ours.calls), failed, plainFailed,
		r.ours.slowest().Round(time.Millisecond), slowest.Round(time.Millisecond))
	r.report("calls", lost)
}

func (r *round) compareLeases(elected bool) {
	lost, plainLost := r.lostLeases(r.ours), r.lostLeases(r.plain)
	outage := max(r.plain.longestOutage(), r.plan.transferTime())
	fair := plainLost == 0 && outage < survivableOutage && !elected
	r.t.Logf("lost leases, of %d: etcdx %d, clientv3 %d; the longest outage: %v; compared: %t",
		r.plan.leases, lost, plainLost, outage.Round(time.Millisecond), fair)
	if lost > 0 && fair {
		r.t.Errorf("etcdx lost %d leases, and clientv3 none", lost)
	}
}

// lostLeases counts the leases that have expired, or the channels that have closed
// if those are more.
func (r *round) lostLeases(w *workload) int {
	ctx, cancel := context.WithTimeout(r.t.Context(), patience)
	defer cancel()
	expired := 0
	for _, id := range w.leases {
		resp, err := r.cluster.Admin().TimeToLive(ctx, id)
		check(r.t, err)
		if resp.TTL < 0 {
			expired++
		}
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	return max(expired, w.closedLeases)
}

func (r *round) report(what string, lost []string) {
	if len(lost) > 0 {
		r.t.Errorf("etcdx lost %d %s that clientv3 kept. The first: %s", len(lost), what, lost[0])
	}
}
