package lease

import (
	"context"
	"errors"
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
	// readTimeout ends a quorum read that hangs. Later ones have not waited for it.
	readTimeout = 30 * time.Second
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
	began  time.Time

	leases   map[clientv3.LeaseID]*lease
	starting map[*lease]struct{} // whose first response waits for a reading
	attendAt time.Time           // no lease needs attention before this
	idleAt   time.Time           // when to stop; zero while there are leases

	sessions []*session // those that are not retired, oldest first
	// carrier gets all renewals. It is the oldest session, or nil if there is none.
	carrier *session
	// silentAt is when the carrier will be in doubt. It is zero while no answer is owed.
	silentAt time.Time

	reading  reading   // the ledger's, as of the last Step
	readSent time.Time // when the latest quorum read was, answered or not
	readErr  error     // of the latest that returned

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
	if len(r.leases) == 0 || !r.silent(now) {
		return minPatience
	}
	return min(max(r.mostUrgent().closesAt().Sub(now)/10, minHedgeGap), maxHedgeGap)
}

// mostUrgent returns the lease that closes first. There must be one.
func (r *renewer) mostUrgent() *lease {
	return slices.MinFunc(slices.Collect(maps.Values(r.leases)), byUrgency)
}

// Step implements stream.Engine.
func (r *renewer) Step(now time.Time) time.Time {
	r.takeReading(now)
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
	next := r.reportIfDue(now)
	if len(r.leases) == 0 {
		return retry.Earliest(next, r.stopIfIdle(now))
	}
	r.idleAt = time.Time{}
	r.Want()
	if r.silent(now) {
		r.Doubt(errclass.ErrNotAcknowledged)
	} else {
		next = retry.Earliest(next, r.silentAt)
	}
	return retry.Earliest(next, r.attendAt)
}

// attend does what is due for l, and has it attended again in time for what is next.
func (r *renewer) attend(l *lease, now time.Time) {
	if !l.closesAt().After(now) {
		l.deadline = r.ledger.lookup(l.id).deadline // a later reading may have moved it
	}
	if !l.closesAt().After(now) {
		r.lose(l, &uncertainError{r.lastFailure(l)})
		return
	}
	next := l.nextRenewal(r.began, len(r.leases))
	switch {
	case next.After(now):
	case r.carrier != nil && r.carrier.behindOn(l):
		next = now.Add(tick) // or when the answer comes
	default:
		r.renew(l, now)
		next = l.nextRenewal(r.began, len(r.leases))
	}
	if l.awaitsRead(r.reading) {
		if !l.nextRead(r.readSent).After(now) {
			r.read(now)
		}
		next = retry.Earliest(next, l.nextRead(r.readSent))
	}
	r.attendAt = retry.Earliest(r.attendAt, retry.Earliest(next, l.closesAt()))
}

// lastFailure returns why l's renewals are not getting through. It has to be quick, since
// thousands of leases can run out at once, and all must close within expiryMargin.
func (r *renewer) lastFailure(l *lease) error {
	switch {
	case r.Err() != nil:
		return r.Err()
	case !l.awaitsRead(r.reading):
		return errclass.ErrNotAcknowledged
	case r.readErr != nil:
		return r.readErr
	default:
		return errUnconfirmed
	}
}

// renew has a renewal of l sent.
func (r *renewer) renew(l *lease, now time.Time) {
	l.renewed, l.waitingSince = now, retry.Earliest(l.waitingSince, now)
	r.expectAnswer(l, now)
	if r.carrier != nil {
		r.carrier.enqueue(l)
	}
}

// expectAnswer has the carrier put in doubt, unless it answers something in time for l.
func (r *renewer) expectAnswer(l *lease, now time.Time) {
	r.silentAt = retry.Earliest(r.silentAt, now.Add(l.patience(now)))
}

func (r *renewer) silent(now time.Time) bool { return !r.silentAt.IsZero() && !r.silentAt.After(now) }

// chooseCarrier gives a new carrier the renewals that the last one left unanswered.
func (r *renewer) chooseCarrier(now time.Time) {
	if r.carrier != nil || len(r.sessions) == 0 {
		return
	}
	r.carrier = r.sessions[0]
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
	l.waitingSince = time.Time{}
	if a.sent.Before(l.renewed) || r.reading.outdates(a) {
		l.waitingSince = l.renewed
	}
	switch {
	case l.start != nil:
		if !l.start.blocks { // an open channel waits no longer than the TTL
			l.start.until = retry.Earliest(l.start.until, a.expiry(a.sent))
		}
		l.start.resp, r.starting[l] = resp, struct{}{}
		r.startIfConfirmed(l, now)
	case l.deadline.After(now):
		l.deliver(resp)
	}
	r.attend(l, now)
}

// startIfConfirmed gives the listeners their first response, once it can be relied on.
func (r *renewer) startIfConfirmed(l *lease, now time.Time) {
	l.deadline = r.ledger.lookup(l.id).deadline
	if l.awaitsRead(r.reading) || !l.deadline.After(now) {
		return
	}
	l.deliver(l.start.resp)
	l.start = nil
	delete(r.starting, l)
	r.attendAt = retry.Earliest(r.attendAt, l.deadline)
}

// read starts a quorum read. Reads overlap, like renewals, so that a slow link does not
// slow their rate.
func (r *renewer) read(now time.Time) {
	r.readSent = now
	go func() {
		ctx, cancel := retry.CancelAfter(r.ctx, readTimeout)
		defer cancel()
		got, err := r.client.QuorumRead(ctx)
		// A refusal gives term 0, which confirms every acknowledgement.
		if err == nil || errors.Is(err, stream.ErrReadRefused) {
			r.ledger.read(reading{sent: now, cluster: got.ID, term: got.Term})
			err = nil
		}
		if ctx.Err() == nil {
			r.Update(func() { r.readErr = errclass.Sentinel(err) })
		}
	}()
}

// takeReading acts on the ledger's latest reading, if that is new. It may also be from
// a Grant, or from another lease client.
func (r *renewer) takeReading(now time.Time) {
	previous := r.reading
	r.reading = r.ledger.latestReading()
	if r.reading == previous {
		return
	}
	r.readSent = retry.Latest(r.readSent, r.reading.sent)
	for l := range r.starting {
		r.startIfConfirmed(l, now)
	}
	if r.reading.term == previous.term {
		return
	}
	if previous.term != 0 && !r.silentAt.IsZero() { // the carrier may be waiting for the old leader
		r.silentAt = retry.Earliest(r.silentAt, now.Add(minHedgeGap))
	}
	for _, l := range r.leases {
		if l.ttl > 0 && r.reading.outdates(l.ack) {
			r.renew(l, now)
		}
	}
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
	works := r.carrier != nil && r.carrier.stream.Primary() && r.silentAt.IsZero()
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
