package lease

import (
	"container/heap"
	"time"
)

const (
	// clientv3Tick is how often clientv3 looks for leases to renew. So does grpc-proxy,
	// which answers a renewal only when it makes its own next one.
	clientv3Tick = 500 * time.Millisecond
	minInterval  = 500 * time.Millisecond
	// Renewals are rounded to a step, so that they go out in batches.
	step = 100 * time.Millisecond
	// So many leases take noticeable CPU. Among them, one with a TTL of crowdTTL or more
	// can spare the half second, and is renewed as often as clientv3 would.
	crowd    = 1000
	crowdTTL = 10 * time.Second
	// minPatience is the shortest silence that puts a stream in doubt. An 800 ms round
	// trip stays below it.
	minPatience = time.Second
	// minReadGap bounds the rate of quorum reads, however many leases there are.
	minReadGap = 250 * time.Millisecond
)

// interval is the time from one renewal to the next. The TTL is zero until it is known.
func interval(ttl time.Duration) time.Duration {
	return max(ttl/3-clientv3Tick, ttl/6, minInterval)
}

// patience is how long a stream may leave a renewal unanswered, and all others too,
// before further streams are tried. It is just more than grpc-proxy may take.
func patience(ttl time.Duration) time.Duration {
	return max(ttl/3+clientv3Tick+step, minPatience)
}

// readGap is how much older than a renewal a quorum read may be, and still serve it.
// The deadline is that much earlier, until the next read.
func readGap(ttl time.Duration) time.Duration { return max(interval(ttl)/4, minReadGap) }

// A schedule orders leases by the time at which each next needs attention.
type schedule struct {
	origin time.Time // from which steps are counted
	leases leaseHeap
}

// nextRenewal returns when to renew a lease that was last renewed at sent.
func (s *schedule) nextRenewal(sent time.Time, ttl time.Duration) time.Time {
	if len(s.leases) >= crowd && ttl >= crowdTTL {
		return s.origin.Add((sent.Sub(s.origin) + ttl/3).Round(clientv3Tick))
	}
	return s.origin.Add((sent.Sub(s.origin) + interval(ttl)).Round(step))
}

// update moves l to its next renewal, or to its deadline if that is sooner.
func (s *schedule) update(l *lease) {
	at := min(s.nextRenewal(l.renewed, l.ttl).Sub(s.origin), l.closesAt().Sub(s.origin))
	if at != l.wakeAt {
		l.wakeAt = at
		heap.Fix(&s.leases, l.index)
	}
}

func (s *schedule) add(l *lease)    { heap.Push(&s.leases, l) }
func (s *schedule) remove(l *lease) { heap.Remove(&s.leases, l.index) }

// first returns the lease that is next and its time, or nil and zero.
func (s *schedule) first() (*lease, time.Time) {
	if len(s.leases) == 0 {
		return nil, time.Time{}
	}
	return s.leases[0], s.origin.Add(s.leases[0].wakeAt)
}

type leaseHeap []*lease

func (h leaseHeap) Len() int           { return len(h) }
func (h leaseHeap) Less(i, j int) bool { return h[i].wakeAt < h[j].wakeAt }

func (h leaseHeap) Swap(i, j int) {
	h[i], h[j] = h[j], h[i]
	h[i].index, h[j].index = i, j
}

func (h *leaseHeap) Push(x any) {
	l := x.(*lease)
	l.index = len(*h)
	*h = append(*h, l)
}

func (h *leaseHeap) Pop() any {
	last := len(*h) - 1
	l := (*h)[last]
	(*h)[last], *h = nil, (*h)[:last]
	return l
}
