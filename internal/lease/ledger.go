package lease

import (
	"maps"
	"sync"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdx/etcdx/internal/retry"
)

const (
	// expiryMargin is how early a channel closes, to allow for a late timer and for
	// the holder's own scheduling.
	expiryMargin = 50 * time.Millisecond
	// maxTTL keeps sums of times from overflowing. etcd allows 285 years.
	maxTTL = 100 * 365 * 24 * 60 * 60
	// expiredRetention is how long a lease is remembered at least, once its time has
	// run out. There has to be an end, since many are left to expire.
	expiredRetention = time.Minute
	// maxEarningGap is the longest pause that a leader can hide between two
	// acknowledgements that earn time.
	maxEarningGap = time.Second
)

// A reading is a request that took a quorum: when it was sent, and who answered it.
// Term zero stands for reads that are refused for good, and confirms every acknowledgement.
type reading struct {
	sent          time.Time
	cluster, term uint64
}

// An ack is a renewal or a Grant that was acknowledged.
type ack struct {
	sent          time.Time
	cluster, term uint64
	ttl           time.Duration
}

func newAck(sent time.Time, header *pb.ResponseHeader, ttl int64) ack {
	return ack{sent: sent, cluster: header.GetClusterId(), term: header.GetRaftTerm(), ttl: seconds(ttl)}
}

func seconds(ttl int64) time.Duration { return time.Duration(min(ttl, maxTTL)) * time.Second }

// expiry returns until when a's lease can be relied on, if its TTL runs from start.
func (a ack) expiry(start time.Time) time.Time { return start.Add(a.ttl - expiryMargin) }

// foreignTo reports whether a is known to be from another cluster than this one. Zero
// means unknown.
func (a ack) foreignTo(cluster uint64) bool {
	bothKnown := a.cluster != 0 && cluster != 0
	return bothKnown && a.cluster != cluster
}

// outdates reports whether a is from a term that r shows to be over.
func (r reading) outdates(a ack) bool { return r.term > a.term && !a.foreignTo(r.cluster) }

// A tenure is how long a leader is known to have been in office: until the latest reading,
// and for the time that its acknowledgements have earned since.
type tenure struct {
	reading
	// proven is a time from before which no later leader counts a TTL. It is never
	// before reading.sent, and is zero until there has been a reading.
	proven time.Time
	// failed is set from a read's failure until the next reading. No time is earned then.
	failed bool
}

// confirmsUntil returns the deadline that t and a give together, or zero.
func (t tenure) confirmsUntil(a ack) time.Time {
	if t.proven.IsZero() || a.sent.IsZero() {
		return time.Time{}
	}
	if t.term > a.term || a.foreignTo(t.cluster) {
		return time.Time{}
	}
	return a.expiry(retry.Earliest(a.sent, t.proven))
}

// canEarn reports whether a is an acknowledgement that t may earn time with.
func (t tenure) canEarn(a ack) bool {
	sameLeader := a.term == t.term && !a.foreignTo(t.cluster)
	return sameLeader && !t.failed
}

// A record is what is known of one lease.
type record struct {
	ack                // the one that was sent last; zero if there is none
	deadline time.Time // zero if nothing has been confirmed
}

// with returns rec with its deadline as far out as t allows.
func (rec record) with(t tenure) record {
	rec.deadline = retry.Latest(rec.deadline, t.confirmsUntil(rec.ack))
	return rec
}

// A ledger works out each lease's deadline, by the rule in the package comment. It
// outlasts the KeepAlive calls, so that a later one starts from the right deadline.
// The zero value knows nothing.
type ledger struct {
	mu      sync.Mutex
	tenure  tenure
	lastAck ack // the latest that was given to earn, or zero
	// earnsFrom is when the first arrived of the acknowledgements in a row that end with lastAck.
	earnsFrom time.Time

	records map[clientv3.LeaseID]record // of leases that were kept alive; tenure has yet to be applied
	sweepAt int                         // the size at which to drop the records that expired long ago
	grants  grants                      // of leases that are not in records
}

// read notes a reading.
func (g *ledger) read(r reading) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if r.sent.Before(g.tenure.sent) {
		return
	}
	if r.term == g.tenure.term && r.cluster == g.tenure.cluster {
		g.tenure = tenure{reading: r, proven: retry.Latest(g.tenure.proven, r.sent)}
		return
	}
	for id, rec := range g.records { // r may not confirm all that the old tenure did
		g.records[id] = rec.with(g.tenure)
	}
	g.tenure = tenure{reading: r, proven: r.sent}
}

// readFailed notes the failure of the quorum read that was sent at this time.
func (g *ledger) readFailed(sent time.Time) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if sent.After(g.tenure.sent) {
		g.tenure.failed = true
	}
}

// earn takes an acknowledgement that has arrived at now, from a member that gives none
// while its disk hangs.
func (g *ledger) earn(a ack, now time.Time) {
	g.mu.Lock()
	defer g.mu.Unlock()
	last, t := g.lastAck, &g.tenure
	if !a.sent.After(last.sent) {
		return
	}
	g.lastAck = a
	// The leader gave both answers between the first send and the second arrival.
	inARow := t.canEarn(last) && t.canEarn(a) && now.Sub(last.sent) <= maxEarningGap
	if !inARow {
		g.earnsFrom = now // it may have been paused until this moment
		return
	}
	from := retry.Latest(retry.Latest(g.earnsFrom, last.sent), t.proven)
	t.proven = t.proven.Add(max(a.sent.Sub(from), 0))
}

func (g *ledger) latestTenure() tenure {
	g.mu.Lock()
	defer g.mu.Unlock()
	return g.tenure
}

// granted notes a Grant, which is a reading too.
func (g *ledger) granted(id clientv3.LeaseID, a ack) {
	g.read(reading{sent: a.sent, cluster: a.cluster, term: a.term})
	g.mu.Lock()
	defer g.mu.Unlock()
	if _, kept := g.records[id]; kept {
		g.records[id] = recordOfGrant(a)
	} else {
		g.grants.add(id, a)
	}
}

func recordOfGrant(a ack) record { return record{ack: a, deadline: a.expiry(a.sent)} }

// takeUp returns the record of a lease that is to be kept alive, or zeros. For zeros,
// mayRunOut reports whether it may be a forgotten Grant that runs out within wait.
func (g *ledger) takeUp(id clientv3.LeaseID, now time.Time, wait time.Duration) (rec record, mayRunOut bool) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if a, found := g.grants.find(id); found {
		g.grants.remove(id)
		g.store(id, recordOfGrant(a))
	}
	rec, known := g.records[id]
	return rec.with(g.tenure), !known && g.grants.forgotOneDueWithin(now, wait)
}

// acknowledged notes a renewal, and returns the lease's record. Answers may come in
// any order.
func (g *ledger) acknowledged(id clientv3.LeaseID, a ack) record {
	g.mu.Lock()
	defer g.mu.Unlock()
	rec := g.find(id)
	g.grants.remove(id)
	rec.deadline = retry.Latest(rec.deadline, g.tenure.confirmsUntil(a))
	if !a.sent.Before(rec.sent) {
		rec.ack = a
	}
	if limit := rec.expiry(rec.sent); rec.deadline.After(limit) {
		rec.deadline = limit // the ID has been granted again, with a shorter TTL
	}
	g.store(id, rec)
	return rec
}

// lookup returns the lease's record, or zeros.
func (g *ledger) lookup(id clientv3.LeaseID) record {
	g.mu.Lock()
	defer g.mu.Unlock()
	return g.find(id)
}

func (g *ledger) find(id clientv3.LeaseID) record {
	if a, found := g.grants.find(id); found {
		return recordOfGrant(a)
	}
	return g.records[id].with(g.tenure)
}

// forget drops a lease that is gone. Its deadline may be years away.
func (g *ledger) forget(id clientv3.LeaseID) {
	g.mu.Lock()
	defer g.mu.Unlock()
	delete(g.records, id)
	g.grants.remove(id)
}

func (g *ledger) store(id clientv3.LeaseID, rec record) {
	if len(g.records) >= g.sweepAt {
		horizon := rec.sent.Add(-expiredRetention)
		maps.DeleteFunc(g.records, func(_ clientv3.LeaseID, old record) bool { return old.expiry(old.sent).Before(horizon) })
		g.records = maps.Collect(maps.All(g.records)) // since a map never shrinks
		g.sweepAt = 2*len(g.records) + 64
	}
	g.records[id] = rec
}
