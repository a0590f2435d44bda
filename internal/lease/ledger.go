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
	// run out. There has to be an end, since many are granted and left to expire.
	expiredRetention = time.Minute
)

// A reading is a request that took a quorum: when it was sent, and who answered it.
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
	return a.cluster != 0 && cluster != 0 && a.cluster != cluster
}

// outdates reports whether a is from a term that r shows to be over.
func (r reading) outdates(a ack) bool { return r.term > a.term && !a.foreignTo(r.cluster) }

// confirmsUntil returns the deadline that r and a give together, or zero.
func (r reading) confirmsUntil(a ack) time.Time {
	if r.sent.IsZero() || a.sent.IsZero() || r.term > a.term || a.foreignTo(r.cluster) {
		return time.Time{}
	}
	return a.expiry(retry.Earliest(a.sent, r.sent))
}

// A record is what is known of one lease.
type record struct {
	ack                // the one that was sent last; zero if there is none
	deadline time.Time // zero if nothing has been confirmed
}

// with returns rec with its deadline as far out as r allows.
func (rec record) with(r reading) record {
	rec.deadline = retry.Latest(rec.deadline, r.confirmsUntil(rec.ack))
	return rec
}

// A ledger works out each lease's deadline, by the rule in the package comment. It
// outlasts the KeepAlive calls, so that a later one starts from the right deadline.
// The zero value knows nothing.
type ledger struct {
	mu      sync.Mutex
	reading reading                     // the one that was sent last
	records map[clientv3.LeaseID]record // to which reading has yet to be applied
	sweepAt int                         // the size at which to drop the records that expired long ago
}

// read notes a reading.
func (g *ledger) read(r reading) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if r.sent.Before(g.reading.sent) {
		return
	}
	if r.term != g.reading.term || r.cluster != g.reading.cluster { // r may not confirm all that the old one did
		for id, rec := range g.records {
			g.records[id] = rec.with(g.reading)
		}
	}
	g.reading = r
}

func (g *ledger) latestReading() reading {
	g.mu.Lock()
	defer g.mu.Unlock()
	return g.reading
}

// granted notes a Grant, which is a reading too.
func (g *ledger) granted(id clientv3.LeaseID, a ack) {
	own := reading{sent: a.sent, cluster: a.cluster, term: a.term}
	g.read(own)
	g.mu.Lock()
	defer g.mu.Unlock()
	g.store(id, record{ack: a}.with(own))
}

// acknowledged notes a renewal, and returns the lease's record. Answers may come in
// any order.
func (g *ledger) acknowledged(id clientv3.LeaseID, a ack) record {
	g.mu.Lock()
	defer g.mu.Unlock()
	rec := g.records[id].with(g.reading)
	rec.deadline = retry.Latest(rec.deadline, g.reading.confirmsUntil(a))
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
	return g.records[id].with(g.reading)
}

// forget drops a lease that is gone. Its deadline may be years away.
func (g *ledger) forget(id clientv3.LeaseID) {
	g.mu.Lock()
	defer g.mu.Unlock()
	delete(g.records, id)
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
