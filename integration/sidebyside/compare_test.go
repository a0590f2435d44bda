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
	"github.com/etcdx/etcdx/integration/internal/kit"
)

// bearableOutage returns how long a lease must outlast the lack of any proof of a quorum.
// That is what docs/leases.md promises, less a margin for a crowded machine.
func bearableOutage() time.Duration {
	const margin = 500 * time.Millisecond
	if *grpcProxy { // it answers a renewal up to a third of the TTL late
		return leaseTTL/3 - margin
	}
	return leaseTTL*2/3 - margin
}

// serverTimeout returns how long etcd works on a request before it gives up.
func serverTimeout() time.Duration { return 5*time.Second + 2**election }

// allowed returns how long etcdx may take for what took clientv3 d. What comes
// later than that counts as lost.
func (r *round) allowed(d time.Duration) time.Duration {
	// The round trips are for a reconnect or a login, which may hit only one side.
	return 2*d + 3*slices.Max(r.plan.roundTrips) + 5*time.Second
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
	var lost []string
	failed, plainFailed := 0, 0
	for i, c := range r.ours.calls {
		if c.err != nil {
			failed++
		}
		took, slowest := c.took(), r.plain.slowest(c.local)
		outcomeUnknown := c.write && etcdx.MaybeApplied(c.err)
		switch {
		case r.plain.calls[i].err != nil:
			plainFailed++
		case outcomeUnknown && (elected || r.metReset(c)):
		case etcdx.IsTransient(c.err) && min(took, slowest) >= serverTimeout(): // the member is overloaded
		case errors.Is(c.err, rpctypes.ErrLeaseNotFound): // compareLeases judges that
		case c.err != nil, took > r.allowed(slowest):
			lost = append(lost, fmt.Sprintf("call %d, a %s (with a deadline: %t), took %v and returned %v (maybe applied: %t)",
				i, c.name, c.deadline, took, c.err, outcomeUnknown))
		}
	}
	r.t.Logf("failed calls, of %d: etcdx %d, clientv3 %d; the slowest: %v, %v", len(r.ours.calls), failed, plainFailed,
		r.ours.slowest(false).Round(time.Millisecond), r.plain.slowest(false).Round(time.Millisecond))
	r.report("calls", lost)
}

// compareRequests limits what etcdx adds to the servers' load.
func (r *round) compareRequests(sent trio[traffic], elapsed time.Duration, elected bool) {
	probes, others, plain := sent.ours.probes, sent.ours.others, sent.plain.others
	r.t.Logf("requests in %v: etcdx %d and %d probes, clientv3 %d", elapsed.Round(time.Second), others.total(), probes.total(), plain.total())

	// Each connection may get a new watch stream, a keep-alive stream and a login.
	connections := len(r.ours.clients) * len(r.ours.links)
	limit := plain.total()*11/10 + 3*connections
	if elected || r.plan.singlesOut() {
		limit += len(r.ours.calls) / 2 // copies of the reads that waited on a bad member, or for a leader
	}
	if elected && *grpcProxy {
		limit += 12 * len(r.ours.clients) // keep-alive streams beside one on which the proxy is silent
	}
	if r.plan.has(staleTokens) || r.tokensExpire {
		limit += len(r.ours.calls) // each call that happens to be in flight logs in, and is sent again
	}
	if others.total() > limit {
		r.t.Errorf("besides its probes, etcdx sent more than %d requests: %v; clientv3 sent %v", limit, others, plain)
	}

	// A member in trouble gets about a probe a second, and a health check beside it. Each
	// client also makes quorum reads for its leases.
	perSecond := 2*connections + len(r.ours.clients)
	if r.ours.auth {
		perSecond += connections // a second request follows a probe that is refused
	}
	if float64(probes.total()) > float64(perSecond)*elapsed.Seconds() {
		r.t.Errorf("etcdx sent more than %d probes a second: %v", perSecond, probes)
	}
}

func (r *round) compareLeases() {
	var unexplained []string
	lost, plainLost := 0, 0
	for i, l := range r.ours.leases {
		twin := r.plain.leases[i]
		plainKept := !r.expired(twin) && r.plain.closedAt(twin).IsZero()
		if !plainKept {
			plainLost++
		}
		expired := r.expired(l)
		closed := r.ours.closedAt(l)
		if closed.IsZero() {
			if expired {
				r.t.Errorf("lease %d has expired, and etcdx has not closed its channel", i)
			}
			continue
		}
		lost++
		from := closed.Add(-leaseTTL)
		if outage := r.witness.longestOutage(from, closed); plainKept && outage < bearableOutage() && !r.clogged(from, closed) {
			unexplained = append(unexplained, fmt.Sprintf("lease %d closed after %v, although a quorum was proved at least every %v",
				i, closed.Sub(r.witness.began), outage))
		}
	}
	r.t.Logf("lost leases, of %d: etcdx %d, clientv3 %d; the longest outage: %v", r.plan.leases, lost, plainLost,
		r.witness.longestOutage(r.witness.began, time.Now()).Round(time.Millisecond))
	r.report("leases", unexplained)
}

// clogged reports whether one of clientv3's own calls was held up in that time for
// longer than a lease can bear. Which leases wait behind a large message is chance.
func (r *round) clogged(from, to time.Time) bool {
	for _, c := range r.plain.calls {
		if c.took() >= bearableOutage() && c.ended.After(from) && c.began.Before(to) {
			return true
		}
	}
	return false
}

func (r *round) expired(l *lease) bool {
	ctx, cancel := context.WithTimeout(r.t.Context(), patience)
	defer cancel()
	resp, err := r.cluster.Admin().TimeToLive(ctx, l.id)
	kit.Check(r.t, err)
	return resp.TTL < 0
}

func (r *round) report(what string, lost []string) {
	if len(lost) > 0 {
		r.t.Errorf("etcdx lost %d %s that clientv3 kept. The first: %s", len(lost), what, lost[0])
	}
}
