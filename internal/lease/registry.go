package lease

import (
	"maps"
	"slices"
	"sync"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdx/etcdx/internal/stream"
)

const (
	// expiredRetention is how long a lease is remembered at least, once its time has
	// run out. There has to be an end, since many are granted and left to expire.
	expiredRetention = time.Minute
	// onceHedgeGap is the least time between hedges for all KeepAliveOnce calls. The
	// client's budget refills as fast, so they leave its reserve to KeepAlive.
	onceHedgeGap = time.Second
)

// A Registry is what all the lease clients of one client share. The zero
// value is ready to use.
type Registry struct {
	mu sync.Mutex
	// known has the leases that were granted or renewed here.
	known   map[clientv3.LeaseID]knownLease
	origin  time.Time
	sweepAt int // the size at which to drop those that expired long ago
	// renewers are those behind KeepAlive that have leases or a stream.
	renewers map[*renewer]struct{}
	// draining has the streams that have been told to end, and have not yet.
	draining    map[*renewalStream]struct{}
	onceHedgeAt time.Time
}

type knownLease struct {
	validUntil time.Duration // since origin, in a third of the memory of a time.Time
	cluster    uint64
	grantTook  time.Duration // zero once it has been renewed
}

// record notes that the server counts a lease's TTL from start or later. It
// returns until when the lease is known to live, by this or an earlier record.
func (g *Registry) record(id clientv3.LeaseID, cluster uint64, start time.Time, ttl int64, now time.Time) time.Time {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.known == nil {
		g.origin = now
	}
	if len(g.known) >= g.sweepAt {
		g.sweep(now)
	}
	validUntil := expiry(start, ttl).Sub(g.origin)
	// Answers can come in any order. But if more is left than the whole TTL, the ID
	// has been granted again.
	if old, ok := g.known[id]; ok && !differ(old.cluster, cluster) && old.validUntil <= expiry(now, ttl).Sub(g.origin) {
		validUntil = max(validUntil, old.validUntil)
	}
	g.known[id] = knownLease{validUntil: validUntil, cluster: cluster}
	return g.origin.Add(validUntil)
}

// recordGrant is record for a Grant, and also notes its round trip.
func (g *Registry) recordGrant(id clientv3.LeaseID, cluster uint64, sent time.Time, ttl int64, now time.Time) {
	g.record(id, cluster, sent, ttl, now)
	g.mu.Lock()
	defer g.mu.Unlock()
	if l, ok := g.known[id]; ok {
		l.grantTook = now.Sub(sent)
		g.known[id] = l
	}
}

// sweep copies the map, since one never shrinks.
func (g *Registry) sweep(now time.Time) {
	horizon, kept := now.Sub(g.origin)-expiredRetention, make(map[clientv3.LeaseID]knownLease)
	for id, l := range g.known {
		if l.validUntil > horizon {
			kept[id] = l
		}
	}
	g.known, g.sweepAt = kept, 2*len(kept)+64
}

// lookup returns what was recorded of the lease, or zeros.
func (g *Registry) lookup(id clientv3.LeaseID) (validUntil time.Time, l knownLease) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if l, ok := g.known[id]; ok {
		return g.origin.Add(l.validUntil), l
	}
	return time.Time{}, knownLease{}
}

// forget drops a lease that is gone. Its deadline may be years away.
func (g *Registry) forget(id clientv3.LeaseID) {
	g.mu.Lock()
	defer g.mu.Unlock()
	delete(g.known, id)
}

// allowHedge takes a hedge from the client's budget. KeepAliveOnce gets none while
// KeepAlive is being refused, since only KeepAlive has leases to lose.
func (g *Registry) allowHedge(opener stream.Opener, once bool, now time.Time) bool {
	g.mu.Lock()
	defer g.mu.Unlock()
	if once && now.Before(g.onceHedgeAt) {
		return false
	}
	allowed := opener.AllowHedge()
	if once && allowed || !once && !allowed {
		g.onceHedgeAt = now.Add(onceHedgeGap)
	}
	return allowed
}

func (g *Registry) add(r *renewer) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.renewers == nil {
		g.renewers = make(map[*renewer]struct{})
	}
	g.renewers[r] = struct{}{}
}

func (g *Registry) remove(r *renewer) {
	g.mu.Lock()
	defer g.mu.Unlock()
	delete(g.renewers, r)
}

func (g *Registry) active() []*renewer {
	g.mu.Lock()
	defer g.mu.Unlock()
	return slices.Collect(maps.Keys(g.renewers))
}

// trackDraining has Close wait for s.
func (g *Registry) trackDraining(s *renewalStream) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.draining == nil {
		g.draining = make(map[*renewalStream]struct{})
	}
	g.draining[s] = struct{}{}
}

func (g *Registry) drained(s *renewalStream) {
	g.mu.Lock()
	defer g.mu.Unlock()
	delete(g.draining, s)
}

// awaitDraining waits for the streams that are ending, and cancels those that take
// longer than limit.
func (g *Registry) awaitDraining(limit time.Duration) {
	g.mu.Lock()
	streams := slices.Collect(maps.Keys(g.draining))
	g.mu.Unlock()
	timer := time.AfterFunc(limit, func() {
		for _, s := range streams {
			s.cancel()
		}
	})
	defer timer.Stop()
	for _, s := range streams {
		<-s.ctx.Done()
	}
}
