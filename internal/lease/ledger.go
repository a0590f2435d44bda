package lease

import (
	"maps"
	"slices"
	"sync"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
)

const (
	// expiryMargin is how early a channel closes, to allow for a late timer and for
	// the holder's own scheduling.
	expiryMargin = 50 * time.Millisecond
	// maxTTL keeps sums of times from overflowing. etcd allows 285 years.
	maxTTL = 100 * 365 * 24 * 60 * 60
	// maxReadings is for how many terms a reading is kept. Forgetting one is safe.
	maxReadings = 8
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

// confirms reports whether no leader later than a's had taken over when r was sent.
func (r reading) confirms(a ack) bool { return r.term <= a.term && !differ(r.cluster, a.cluster) }

// outdates reports whether a is from a term that r shows to be over.
func (r reading) outdates(a ack) bool { return r.term > a.term && !differ(r.cluster, a.cluster) }

// supersedes reports whether r confirms all that other does, and until no earlier.
func (r reading) supersedes(other reading) bool {
	return r.term <= other.term && r.cluster == other.cluster && !r.sent.Before(other.sent)
}

// expiry returns until when a's lease can be relied on, if its TTL runs from start.
func (a ack) expiry(start time.Time) time.Time { return start.Add(a.ttl - expiryMargin) }

// differ reports whether two cluster IDs are both known, and are not the same.
func differ(a, b uint64) bool { return a != 0 && b != 0 && a != b }

func seconds(ttl int64) time.Duration { return time.Duration(min(ttl, maxTTL)) * time.Second }

// A ledger works out each lease's deadline, by the rule in the package comment. The
// zero value knows nothing.
type ledger struct {
	mu       sync.Mutex
	readings []reading // by the time sent; none supersedes another
	records  map[clientv3.LeaseID]record
	sweepAt  int // the size at which to drop the records that expired long ago
}

// A record is what is known of one lease. Its size does not depend on how many
// acknowledgements wait for a reading, because only the latest is kept.
type record struct {
	ack
	// deadline is zero if nothing has been confirmed. Readings that came since it was
	// stored may extend it.
	deadline time.Time
}

// read notes a reading.
func (g *ledger) read(r reading) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if slices.ContainsFunc(g.readings, func(old reading) bool { return old.supersedes(r) }) {
		return
	}
	g.readings = append(slices.DeleteFunc(g.readings, r.supersedes), r)
	slices.SortStableFunc(g.readings, func(a, b reading) int { return a.sent.Compare(b.sent) })
	if len(g.readings) > maxReadings {
		g.readings = slices.Delete(g.readings, 0, 1)
	}
}

// latestReading returns the one that was sent last, or zeros.
func (g *ledger) latestReading() reading {
	g.mu.Lock()
	defer g.mu.Unlock()
	if len(g.readings) == 0 {
		return reading{}
	}
	return g.readings[len(g.readings)-1]
}

// granted notes a Grant, which starts the ID afresh.
func (g *ledger) granted(id clientv3.LeaseID, a ack) {
	g.read(reading{sent: a.sent, cluster: a.cluster, term: a.term})
	g.forget(id)
	g.acknowledged(id, a)
}

// acknowledged notes a renewal, and returns the lease's deadline. Answers may come in
// any order.
func (g *ledger) acknowledged(id clientv3.LeaseID, a ack) time.Time {
	g.mu.Lock()
	defer g.mu.Unlock()
	if len(g.records) >= g.sweepAt {
		g.sweep(a.sent.Add(-expiredRetention))
	}
	rec := g.records[id]
	rec.deadline = latest(g.deadlineOf(rec), g.confirmedUntil(a))
	if !a.sent.Before(rec.sent) {
		rec.ack = a
	}
	if limit := rec.expiry(rec.sent); rec.deadline.After(limit) {
		rec.deadline = limit // the ID has been granted again, with a shorter TTL
	}
	g.records[id] = rec
	return rec.deadline
}

// lookup returns the lease's record with its deadline up to date, or zeros.
func (g *ledger) lookup(id clientv3.LeaseID) record {
	g.mu.Lock()
	defer g.mu.Unlock()
	rec, known := g.records[id]
	if known {
		rec.deadline = g.deadlineOf(rec)
	}
	return rec
}

// forget drops a lease that is gone. Its deadline may be years away.
func (g *ledger) forget(id clientv3.LeaseID) {
	g.mu.Lock()
	defer g.mu.Unlock()
	delete(g.records, id)
}

func (g *ledger) deadlineOf(rec record) time.Time {
	return latest(rec.deadline, g.confirmedUntil(rec.ack))
}

// confirmedUntil returns the deadline that a gives, or zero if no reading confirms it.
func (g *ledger) confirmedUntil(a ack) time.Time {
	for _, r := range slices.Backward(g.readings) {
		if r.confirms(a) && !a.sent.IsZero() {
			return a.expiry(earliest(a.sent, r.sent))
		}
	}
	return time.Time{}
}

// sweep drops the leases that expired before horizon. It copies the map, since one
// never shrinks.
func (g *ledger) sweep(horizon time.Time) {
	maps.DeleteFunc(g.records, func(_ clientv3.LeaseID, rec record) bool { return rec.expiry(rec.sent).Before(horizon) })
	kept := make(map[clientv3.LeaseID]record, len(g.records))
	maps.Copy(kept, g.records)
	g.records, g.sweepAt = kept, 2*len(kept)+64
}

func latest(a, b time.Time) time.Time {
	if a.After(b) {
		return a
	}
	return b
}

// earliest returns the earlier of two times, of which zero means never.
func earliest(a, b time.Time) time.Time {
	if a.IsZero() || !b.IsZero() && b.Before(a) {
		return b
	}
	return a
}
