package lease

import (
	"maps"
	"slices"
	"sync"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
)

// expiredRetention is how long a lease is remembered at least, once its time has run
// out. There has to be an end, since many leases are granted and left to expire.
const expiredRetention = time.Minute

// A Registry is what all the lease clients of one client share. The zero
// value is ready to use.
type Registry struct {
	mu sync.Mutex
	// deadlines has the leases that were granted or renewed here. They count from
	// origin, which takes a third of the memory of a time.Time.
	deadlines map[clientv3.LeaseID]time.Duration
	origin    time.Time
	sweepAt   int // the size at which to drop those that expired long ago
	// renewers are those behind KeepAlive that have leases or a stream.
	renewers map[*renewer]struct{}
	// draining has the streams that have been told to end, and have not yet.
	draining map[*renewalStream]struct{}
}

// record records until when the lease is known to live.
func (b *Registry) record(id clientv3.LeaseID, deadline time.Time) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.deadlines == nil {
		b.origin = time.Now()
	}
	if len(b.deadlines) >= b.sweepAt {
		horizon, kept := time.Since(b.origin)-expiredRetention, make(map[clientv3.LeaseID]time.Duration)
		for id, at := range b.deadlines {
			if at > horizon {
				kept[id] = at
			}
		}
		b.deadlines, b.sweepAt = kept, 2*len(kept)+64
	}
	at := deadline.Sub(b.origin)
	if known, ok := b.deadlines[id]; !ok || at > known {
		b.deadlines[id] = at
	}
}

// deadline returns what was recorded of the lease, or zero.
func (b *Registry) deadline(id clientv3.LeaseID) time.Time {
	b.mu.Lock()
	defer b.mu.Unlock()
	if at, ok := b.deadlines[id]; ok {
		return b.origin.Add(at)
	}
	return time.Time{}
}

// forget drops a lease that is gone. Its deadline may be years away.
func (b *Registry) forget(id clientv3.LeaseID) {
	b.mu.Lock()
	defer b.mu.Unlock()
	delete(b.deadlines, id)
}

func (b *Registry) add(k *renewer) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.renewers == nil {
		b.renewers = make(map[*renewer]struct{})
	}
	b.renewers[k] = struct{}{}
}

func (b *Registry) remove(k *renewer) {
	b.mu.Lock()
	defer b.mu.Unlock()
	delete(b.renewers, k)
}

func (b *Registry) active() []*renewer {
	b.mu.Lock()
	defer b.mu.Unlock()
	return slices.Collect(maps.Keys(b.renewers))
}

// trackDraining has Close wait for s.
func (b *Registry) trackDraining(s *renewalStream) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.draining == nil {
		b.draining = make(map[*renewalStream]struct{})
	}
	b.draining[s] = struct{}{}
}

func (b *Registry) drained(s *renewalStream) {
	b.mu.Lock()
	defer b.mu.Unlock()
	delete(b.draining, s)
}

// awaitDraining waits for the streams that are ending, and cancels those that take
// longer than limit.
func (b *Registry) awaitDraining(limit time.Duration) {
	b.mu.Lock()
	streams := slices.Collect(maps.Keys(b.draining))
	b.mu.Unlock()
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
