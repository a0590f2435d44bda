package lease

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdx/etcdx/internal/compat"
	"github.com/etcdx/etcdx/internal/errclass"
	"github.com/etcdx/etcdx/internal/event"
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
	// idleAfter keeps a stream open between one short session and the next.
	idleAfter = time.Second
	// reportGap is the least time between two reports of losses. They come in bursts,
	// and the log gets a line for each report.
	reportGap = 100 * time.Millisecond
)

var (
	errClusterGone = fmt.Errorf("%w: the lease belongs to one that the client no longer uses", errclass.ErrClusterChanged)
	errUnconfirmed = fmt.Errorf("%w by a leader that a quorum has confirmed", errclass.ErrNotAcknowledged)
)

type (
	request  = pb.LeaseKeepAliveRequest
	response = pb.LeaseKeepAliveResponse
)

// A renewer is the stream.Engine behind KeepAlive. It lasts from a lease client's first
// lease until it has had none for a moment. Its supervisor's lock guards it.
type renewer struct {
	*stream.Supervisor
	cfg    *Config
	ledger *ledger
	crew   *crew

	leases      map[clientv3.LeaseID]*lease
	unconfirmed map[*lease]struct{}    // whose first response waits for a reading
	strict      map[*listener]struct{} // that require a leader
	schedule    schedule
	idleAt      time.Time // when to stop; zero while there are leases

	sessions []*session // those that are not retired, oldest first
	// carrier gets all renewals. It is the oldest session, or nil if there is none.
	carrier *session
	// silentAt is when the carrier will be in doubt. It is zero while no answer is owed.
	silentAt time.Time

	reads    quorumReads
	losses   []loss    // not yet reported
	reportAt time.Time // nor will they be before this
}

// A lease is one that has listeners.
type lease struct {
	id        clientv3.LeaseID
	listeners []*listener
	cluster   uint64        // zero if unknown
	term      uint64        // of the latest acknowledgement
	ttl       time.Duration // zero if unknown
	// deadline is the ledger's, as of the last look. It is zero if there is none.
	deadline time.Time
	start    *start // nil once the listeners have had a response

	renewed time.Time // when the latest renewal was due
	// waitingSince is when an unanswered renewal was due. It is zero once the latest has
	// been answered.
	waitingSince time.Time
	heldBack     bool // the latest renewal waits for the answer to the one before
	queuedOn     *session

	// These are the schedule's.
	wakeAt time.Duration
	index  int
}

func (l *lease) waiting() bool { return !l.waitingSince.IsZero() }

// closesAt returns when the listeners are told that the lease may be gone.
func (l *lease) closesAt() time.Time {
	if l.start != nil {
		return latest(l.deadline, l.start.grace)
	}
	return l.deadline
}

func byUrgency(a, b *lease) int { return a.closesAt().Compare(b.closesAt()) }

func newRenewer(cfg *Config) *renewer {
	r := &renewer{
		cfg: cfg, ledger: &cfg.Registry.ledger, crew: newCrew(context.Background()),
		leases:      make(map[clientv3.LeaseID]*lease),
		unconfirmed: make(map[*lease]struct{}),
		strict:      make(map[*listener]struct{}),
		schedule:    schedule{origin: time.Now()},
		reads:       newQuorumReads(),
	}
	r.Supervisor = supervise(r.crew, cfg.Opener, r.hedgeGap, r)
	cfg.Registry.add(r)
	return r
}

// supervise returns a supervisor of keep-alive streams. They require a leader, so that
// on a member with none they fail instead of waiting.
func supervise(c *crew, opener stream.Opener, hedgeGap func(time.Duration) time.Duration, e stream.Engine[request, response]) *stream.Supervisor {
	return stream.NewSupervisor(clientv3.WithRequireLeader(c.ctx), stream.Config{
		Opener:        opener,
		Method:        compat.MethodLeaseKeepAlive,
		MaxBackoff:    maxBackoff,
		HedgeGap:      hedgeGap,
		MaxCandidates: maxHedges,
		Go:            c.Go,
	}, e)
}

func (r *renewer) hedgeGap(time.Duration) time.Duration {
	l, now := r.mostUrgent(), time.Now()
	if l == nil || !r.silent(now) {
		return minPatience
	}
	return min(max(l.closesAt().Sub(now)/10, minHedgeGap), maxHedgeGap)
}

// mostUrgent returns the lease that closes first, or nil.
func (r *renewer) mostUrgent() *lease {
	if len(r.leases) == 0 {
		return nil
	}
	return slices.MinFunc(r.schedule.leases, byUrgency)
}

// Step implements stream.Engine.
func (r *renewer) Step(now time.Time) time.Time {
	r.takeReading(now)
	r.chooseCarrier(now)
	next := r.runSchedule(now)
	if r.Leaderless(now) {
		r.endStrict()
	}
	next = earliest(next, r.reportIfDue(now))
	if len(r.leases) == 0 {
		return earliest(next, r.stopIfIdle(now))
	}
	r.idleAt = time.Time{}
	r.Want()
	return earliest(next, earliest(r.doubtIfSilent(now), r.rereadIfDue(now)))
}

// runSchedule renews and closes what is due, and returns when the next thing is.
func (r *renewer) runSchedule(now time.Time) time.Time {
	var timedOut error // one for all, so that they are reported together
	for {
		l, at := r.schedule.first()
		if l == nil || at.After(now) {
			return at
		}
		if !l.closesAt().After(now) {
			l.deadline = r.ledger.lookup(l.id).deadline // a later reading may have moved it
		}
		switch {
		case !l.closesAt().After(now):
			if timedOut == nil {
				timedOut = &uncertainError{r.lastFailure()}
			}
			r.lose(l, timedOut)
		case r.schedule.nextRenewal(l.renewed, l.ttl).After(now):
			r.schedule.update(l)
		case r.carrier != nil && r.carrier.behindOn(l):
			l.renewed, l.heldBack = now, true
			r.expectAnswer(l, now)
			r.schedule.update(l)
		default:
			r.renew(l, now)
		}
	}
}

// lastFailure returns why renewals are not getting through.
func (r *renewer) lastFailure() error {
	switch {
	case r.Err() != nil:
		return errclass.Sentinel(r.Err())
	case !r.reads.lagging():
		return errclass.ErrNotAcknowledged
	case r.reads.err != nil:
		return errclass.Sentinel(r.reads.err)
	default:
		return errUnconfirmed
	}
}

// renew has a renewal of l sent, and schedules the next.
func (r *renewer) renew(l *lease, now time.Time) {
	l.renewed, l.waitingSince, l.heldBack = now, earliest(l.waitingSince, now), false
	r.schedule.update(l)
	r.expectAnswer(l, now)
	if r.carrier != nil {
		r.carrier.enqueue(l)
	}
}

// expectAnswer has the carrier put in doubt, unless it answers something in time for l.
func (r *renewer) expectAnswer(l *lease, now time.Time) {
	wait := min(patience(l.ttl), max(l.closesAt().Sub(now)*3/4, minPatience))
	r.silentAt = earliest(r.silentAt, now.Add(wait))
}

// chooseCarrier gives a new carrier the renewals that the last one left unanswered.
func (r *renewer) chooseCarrier(now time.Time) {
	previous := r.carrier
	r.carrier = nil
	if len(r.sessions) > 0 {
		r.carrier = r.sessions[0]
	}
	if r.carrier == nil || r.carrier == previous {
		return
	}
	waiting := slices.DeleteFunc(slices.Clone(r.schedule.leases), func(l *lease) bool { return !l.waiting() })
	slices.SortFunc(waiting, byUrgency)
	for _, l := range waiting {
		r.expectAnswer(l, now)
		r.carrier.enqueue(l)
	}
}

func (r *renewer) silent(now time.Time) bool { return !r.silentAt.IsZero() && !r.silentAt.After(now) }

// doubtIfSilent returns when to look again, or zero.
func (r *renewer) doubtIfSilent(now time.Time) time.Time {
	if !r.silent(now) {
		return r.silentAt
	}
	r.Doubt(errclass.ErrNotAcknowledged)
	return time.Time{}
}

// acknowledged takes the answer to a renewal of l.
func (r *renewer) acknowledged(l *lease, a ack, resp *response, now time.Time) {
	l.cluster, l.term, l.ttl = a.cluster, a.term, a.ttl
	l.deadline = r.ledger.acknowledged(l.id, a)
	switch {
	case l.heldBack:
		l.waitingSince = time.Time{}
		r.renew(l, now)
	case a.sent.Before(l.renewed) || r.reads.latest.outdates(a):
		l.waitingSince = l.renewed
	default:
		l.waitingSince = time.Time{}
	}
	r.reads.needed = latest(r.reads.needed, a.sent.Add(-readGap(a.ttl)))
	if l.start != nil {
		l.start.answered(a, resp)
		r.unconfirmed[l] = struct{}{}
		r.startIfConfirmed(l, now)
	} else if l.deadline.After(now) {
		l.deliver(resp)
	}
	r.schedule.update(l)
}

// Failed implements stream.Engine. Unless the cluster or the client has gone, Step asks
// for another stream: the cause may be mended before the leases run out.
func (r *renewer) Failed(err error) {
	switch errclass.Of(err) {
	case errclass.Closed:
		r.halt()
	case errclass.ClusterChanged:
		current := r.cfg.Opener.Cluster().ID
		for _, l := range r.leases {
			if l.start == nil || differ(l.cluster, current) {
				r.lose(l, errClusterGone)
			}
		}
	}
}

// revoked ends a lease that this client has revoked.
func (r *renewer) revoked(id clientv3.LeaseID) {
	if l := r.leases[id]; l != nil {
		r.drop(l, rpctypes.ErrLeaseNotFound)
	}
}

// stopIfIdle is for a renewer with no leases. It returns when to look again, or zero.
func (r *renewer) stopIfIdle(now time.Time) time.Time {
	if r.idleAt.IsZero() {
		r.idleAt = now.Add(idleAfter)
	}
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
	r.reads.cancel()
	r.Drain()
	r.cfg.Registry.dismiss(r.crew)
	r.cfg.Registry.remove(r) // last, so that Close finds one or the other
}

// lose ends a lease against its holder's will.
func (r *renewer) lose(l *lease, why error) {
	if !l.ended() {
		r.drop(l, why)
		r.addLoss(l, why)
	}
}

// A loss is of the leases that had one cause.
type loss struct {
	why error
	ids []clientv3.LeaseID
}

func (r *renewer) addLoss(l *lease, why error) {
	for i, earlier := range r.losses {
		if errors.Is(why, earlier.why) {
			r.losses[i].ids = append(earlier.ids, l.id)
			return
		}
	}
	r.losses = append(r.losses, loss{why, []clientv3.LeaseID{l.id}})
}

// reportIfDue returns when to look again, or zero.
func (r *renewer) reportIfDue(now time.Time) time.Time {
	if len(r.losses) == 0 {
		return time.Time{}
	}
	if now.Before(r.reportAt) {
		return r.reportAt
	}
	r.reportLosses()
	r.reportAt = now.Add(reportGap)
	return time.Time{}
}

func (r *renewer) reportLosses() {
	var about *stream.Stream
	if r.carrier != nil {
		about = r.carrier.stream
	}
	for _, l := range r.losses {
		r.Report(about, event.LeaseLost, l.why, l.ids...)
	}
	r.losses = nil
}
