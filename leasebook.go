package etcdx

import (
	"maps"
	"slices"
	"sync"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
)

// lapsedMemory is how long a lease is remembered at least, once its time has run
// out. There has to be an end, since many leases are granted and left to expire.
const lapsedMemory = time.Minute

// A leaseBook is what all the lease clients of one client share. The zero
// value is ready to use.
type leaseBook struct {
	mu sync.Mutex
	// deadlines has the leases that were granted or renewed here. They count from
	// origin, which takes a third of the memory of a time.Time.
	deadlines map[clientv3.LeaseID]time.Duration
	origin    time.Time
	sweepAt   int // the size at which to drop those that lapsed long ago
	// keepers are those behind KeepAlive that have leases or a stream.
	keepers map[*keeper]struct{}
	// leaving has the streams that have been told to end, and have not yet.
	leaving map[*renewalStream]struct{}
}

// note records until when the lease is known to live.
func (b *leaseBook) note(id clientv3.LeaseID, deadline time.Time) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.deadlines == nil {
		b.origin = time.Now()
	}
	if len(b.deadlines) >= b.sweepAt {
		horizon, kept := time.Since(b.origin)-lapsedMemory, make(map[clientv3.LeaseID]time.Duration)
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

// recall returns what was noted of the lease, or zero.
func (b *leaseBook) recall(id clientv3.LeaseID) time.Time {
	b.mu.Lock()
	defer b.mu.Unlock()
	if at, ok := b.deadlines[id]; ok {
		return b.origin.Add(at)
	}
	return time.Time{}
}

// forget drops a lease that is gone. Its deadline may be years away.
func (b *leaseBook) forget(id clientv3.LeaseID) {
	b.mu.Lock()
	defer b.mu.Unlock()
	delete(b.deadlines, id)
}

func (b *leaseBook) enroll(k *keeper) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.keepers == nil {
		b.keepers = make(map[*keeper]struct{})
	}
	b.keepers[k] = struct{}{}
}

func (b *leaseBook) dismiss(k *keeper) {
	b.mu.Lock()
	defer b.mu.Unlock()
	delete(b.keepers, k)
}

func (b *leaseBook) enrolled() []*keeper {
	b.mu.Lock()
	defer b.mu.Unlock()
	return slices.Collect(maps.Keys(b.keepers))
}

// seeOff waits for s on behalf of Close.
func (b *leaseBook) seeOff(s *renewalStream) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.leaving == nil {
		b.leaving = make(map[*renewalStream]struct{})
	}
	b.leaving[s] = struct{}{}
}

func (b *leaseBook) left(s *renewalStream) {
	b.mu.Lock()
	defer b.mu.Unlock()
	delete(b.leaving, s)
}

// awaitStreams waits for the streams that are ending, and cuts those that take
// longer than limit.
func (b *leaseBook) awaitStreams(limit time.Duration) {
	b.mu.Lock()
	streams := slices.Collect(maps.Keys(b.leaving))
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
