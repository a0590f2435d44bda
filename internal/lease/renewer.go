package lease

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdx/etcdx/internal/compat"
	"github.com/etcdx/etcdx/internal/errclass"
	"github.com/etcdx/etcdx/internal/retry"
	"github.com/etcdx/etcdx/internal/stream"
)

const (
	// maxBackoff leaves a 5 s lease several attempts.
	maxBackoff = 500 * time.Millisecond
	// In a silence, hedges follow each other at a tenth of the time that the most
	// urgent lease has left, within these limits.
	minHedgeGap = 250 * time.Millisecond
	maxHedgeGap = 2 * time.Second
	maxHedges   = 12
	// idleAfter keeps a stream open between one short-lived lease and the next.
	idleAfter = time.Second
)

var (
	errClusterGone = fmt.Errorf("%w: the lease belongs to one that the client no longer uses", errclass.ErrClusterChanged)
	errUnconfirmed = fmt.Errorf("%w by a leader that a quorum has confirmed", errclass.ErrNotAcknowledged)
	errNoLeader    = &uncertainError{rpctypes.ErrNoLeader}
)

type (
	request  = pb.LeaseKeepAliveRequest
	response = pb.LeaseKeepAliveResponse
)

// A renewer is the stream.Engine behind KeepAlive. It lasts from a lease client's first
// lease until it has had none for a moment. Its supervisor's lock guards it.
type renewer struct {
	*stream.Supervisor
	owner  *lessor
	client Client
	ledger *ledger
	ctx    context.Context // of its quorum reads
	cancel context.CancelFunc
	began  time.Time // ticks count from here

	leases   map[clientv3.LeaseID]*lease // each has a listener
	starting map[*lease]struct{}         // whose first response waits for a reading
	attendAt time.Time                   // no lease needs attention before this; zero means that any may
	idleAt   time.Time                   // when to stop; zero while there are leases

	senders []*sender // those that are not retired, oldest first
	// carrier gets all renewals. It is the oldest sender, or nil if there is none.
	carrier *sender
	// lateAt is when the carrier will be in doubt. It is zero while no answer is owed.
	lateAt time.Time

	renewed time.Time // when the latest renewal of any lease was queued

	tenure   tenure    // the ledger's, as of the last Step
	readSent time.Time // when the latest quorum read was, answered or not; never before tenure.sent
	readErr  error     // of the latest read of its own that returned, or nil
	refusals refusalRun

	denied         []*lease // those that are, longest untried first; may hold some that have ended
	retryingDenied bool     // one of them is being tried

	losses   map[string]loss // not yet reported, by the text of their cause
	reportAt time.Time       // nor will they be before this
}

func newRenewer(owner *lessor) *renewer {
	r := &renewer{
		owner: owner, client: owner.client, ledger: &owner.ledger, began: time.Now(),
		leases:   make(map[clientv3.LeaseID]*lease),
		starting: make(map[*lease]struct{}),
		losses:   make(map[string]loss),
	}
	r.ctx, r.cancel = context.WithCancel(context.Background())
	r.Supervisor = owner.supervise(r.ctx, r.hedgeGap, r)
	return r
}

// supervise returns a supervisor of keep-alive streams that have ctx's values. They require
// a leader, so that on a member with none they fail instead of waiting.
func (c *lessor) supervise(ctx context.Context, hedgeGap func(time.Duration) time.Duration, e stream.Engine[request, response]) *stream.Supervisor {
	return stream.NewSupervisor(clientv3.WithRequireLeader(context.WithoutCancel(ctx)), stream.Config{
		Opener:        c.client,
		Method:        compat.MethodLeaseKeepAlive,
		MaxBackoff:    maxBackoff,
		HedgeGap:      hedgeGap,
		MaxCandidates: maxHedges,
		Go:            c.spawn,
	}, e)
}

func (r *renewer) hedgeGap(time.Duration) time.Duration {
	now := time.Now()
	if l := r.mostUrgent(); l != nil && r.late(now) {
		return min(max(l.closesAt().Sub(now)/10, minHedgeGap), maxHedgeGap)
	}
	return minPatience
}

// mostUrgent returns the lease that closes first among those that are not denied, or nil.
func (r *renewer) mostUrgent() (first *lease) {
	for _, l := range r.leases {
		if !l.denied && (first == nil || byUrgency(l, first) < 0) {
			first = l
		}
	}
	return first
}

// Step implements stream.Engine.
func (r *renewer) Step(now time.Time) time.Time {
	r.takeTenure(now)
	r.chooseCarrier(now)
	if !now.Before(r.attendAt) {
		r.attendAt = time.Time{}
		for _, l := range r.leases {
			r.attend(l, now)
		}
	}
	if r.Leaderless(now) {
		for _, l := range r.leases {
			r.lostLeader(l)
		}
	}
	next := retry.Earliest(r.reportIfDue(now), r.retryDenied(now))
	if len(r.leases) == 0 {
		return retry.Earliest(next, r.stopIfIdle(now))
	}
	r.idleAt = time.Time{}
	r.Want()
	if r.late(now) {
		r.Doubt(errclass.ErrNotAcknowledged)
	} else {
		next = retry.Earliest(next, r.lateAt)
	}
	return retry.Earliest(next, r.attendAt)
}

// attend does what is due for l, and has it attended again in time for what is next.
func (r *renewer) attend(l *lease, now time.Time) {
	if l.deadline.Sub(now) <= l.ttl/2 {
		l.deadline = retry.Latest(l.deadline, r.ledger.lookup(l.id).deadline) // the tenure may have moved it
	}
	if !l.closesAt().After(now) {
		r.lose(l, r.whyRanOut(l))
		return
	}
	next := l.closesAt()
	if !l.denied {
		next = retry.Earliest(next, r.renewIfDue(l, now))
	}
	if l.awaitsRead(r.tenure.reading) {
		next = retry.Earliest(next, r.confirm(l, now))
	}
	r.attendAt = retry.Earliest(r.attendAt, next)
}

// renewIfDue returns when to look again.
func (r *renewer) renewIfDue(l *lease, now time.Time) time.Time {
	if next := r.nextRenewal(l); next.After(now) {
		return next
	}
	if r.carrier != nil && r.carrier.behindOn(l) {
		return now.Add(tick) // or when the answer comes
	}
	r.renew(l, now)
	return r.nextRenewal(l)
}

func (r *renewer) nextRenewal(l *lease) time.Time {
	wait, batch := interval(l.ttl), tick
	hasRoom := r.hasRoom(pendingEach)
	switch {
	case len(r.leases) >= crowd && l.ttl >= crowdTTL:
		wait, batch = l.ttl/3, clientv3Tick
	case hasRoom:
		wait = l.renewAfter()
	}
	round := func(t time.Time) time.Time { return r.began.Add(t.Sub(r.began).Round(batch)) }
	next := round(l.renewed.Add(wait))
	if repeat := round(l.repeatAt()); hasRoom && l.waiting() && repeat.After(l.renewed) {
		return retry.Earliest(next, repeat)
	}
	return next
}

// hasRoom reports whether a renewal may be sent ahead of the schedule, if so many may be
// unanswered for each lease.
func (r *renewer) hasRoom(each int) bool {
	return r.carrier != nil && !r.carrier.backlogged() && r.carrier.pending() < each*len(r.leases)
}

// whyRanOut returns why l's renewals have not got through. It has to be quick, since
// thousands of leases can run out at once, and all must close within expiryMargin.
func (r *renewer) whyRanOut(l *lease) error {
	switch {
	case l.denied:
		return rpctypes.ErrPermissionDenied
	case r.Err() != nil:
		return &uncertainError{r.Err()}
	case !l.awaitsRead(r.tenure.reading):
		return &uncertainError{errclass.ErrNotAcknowledged}
	case r.readErr != nil:
		return &uncertainError{r.readErr}
	default:
		return &uncertainError{errUnconfirmed}
	}
}

// renew has a renewal of l sent, unless l is denied.
func (r *renewer) renew(l *lease, now time.Time) {
	if l.denied {
		return
	}
	r.renewed, l.renewed, l.waitingSince = now, now, retry.Earliest(l.waitingSince, now)
	r.expectAnswer(l, now)
	if r.carrier != nil {
		r.carrier.enqueue(l)
	}
}

// expectAnswer has the carrier put in doubt, unless it answers something in time for l.
func (r *renewer) expectAnswer(l *lease, now time.Time) {
	r.lateAt = retry.Earliest(r.lateAt, now.Add(l.patience(now)))
}

func (r *renewer) late(now time.Time) bool { return !r.lateAt.IsZero() && !r.lateAt.After(now) }

// chooseCarrier gives a new carrier the renewals that the last one left unanswered.
func (r *renewer) chooseCarrier(now time.Time) {
	if r.carrier != nil || len(r.senders) == 0 {
		return
	}
	r.carrier = r.senders[0]
	for _, l := range slices.SortedFunc(maps.Values(r.leases), byUrgency) {
		if l.waiting() {
			r.expectAnswer(l, now)
			r.carrier.enqueue(l)
		}
	}
}

// acknowledged takes the answer to a renewal of l.
func (r *renewer) acknowledged(l *lease, a ack, resp *response, now time.Time) {
	l.record, l.heard = r.ledger.acknowledged(l.id, a), true
	l.waitingSince, l.roundTrip = time.Time{}, now.Sub(a.sent)
	stillOwed := a.sent.Before(l.renewed) || r.tenure.outdates(a)
	if stillOwed && !l.denied {
		l.waitingSince = l.renewed
	}
	switch {
	case l.firstWait != nil:
		if !l.firstWait.blocks { // an open channel waits no longer than the TTL
			l.firstWait.until = retry.Earliest(l.firstWait.until, a.expiry(a.sent))
		}
		l.firstWait.resp, r.starting[l] = resp, struct{}{}
		r.startIfConfirmed(l, now)
	case l.deadline.After(now):
		l.deliver(resp)
	}
	r.attend(l, now)
}

// startIfConfirmed gives the listeners their first response, once it can be relied on.
func (r *renewer) startIfConfirmed(l *lease, now time.Time) {
	l.deadline = r.ledger.lookup(l.id).deadline
	left := l.deadline.Sub(now)
	worthWaiting := left < minFirstResponse && l.awaitsRead(r.tenure.reading)
	if left <= 0 || worthWaiting {
		return
	}
	l.deliver(l.firstWait.resp)
	l.firstWait = nil
	delete(r.starting, l)
	r.attendAt = retry.Earliest(r.attendAt, l.deadline)
}

// Failed implements stream.Engine. Unless the cluster or the client has gone, Step asks
// for another stream: the cause may be mended before the leases run out.
func (r *renewer) Failed(err error) {
	switch errclass.Of(err) {
	case errclass.Closed:
		r.halt()
	case errclass.ClusterChanged:
		for _, l := range r.leases {
			if l.heard || l.foreignTo(r.client.Cluster().ID) {
				r.lose(l, errClusterGone)
			}
		}
	}
}

// stopIfIdle is for a renewer with no leases. It returns when to look again, or zero.
func (r *renewer) stopIfIdle(now time.Time) time.Time {
	r.idleAt = retry.Earliest(r.idleAt, now.Add(idleAfter))
	works := r.carrier != nil && r.carrier.stream.Primary() && r.lateAt.IsZero()
	if works && now.Before(r.idleAt) {
		return r.idleAt
	}
	r.halt()
	return time.Time{}
}

// halt ends all leases and streams, and the renewer.
func (r *renewer) halt() {
	for _, l := range r.leases {
		r.drop(l, errHalted)
	}
	r.reportLosses()
	r.cancel()
	r.Drain()
	r.owner.remove(r)
}
