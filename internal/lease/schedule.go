package lease

import (
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdx/etcdx/internal/retry"
)

const (
	// clientv3Tick is how often clientv3 looks for leases to renew. So does grpc-proxy,
	// which answers a renewal only when it makes its own next one.
	clientv3Tick = 500 * time.Millisecond
	minInterval  = 500 * time.Millisecond
	// Renewals are rounded to a tick, so that they go out in batches.
	tick = 100 * time.Millisecond
	// So many leases take noticeable CPU. Among them, one with a TTL of crowdTTL or more
	// can spare the half second, and is renewed as often as clientv3 would.
	crowd    = 1000
	crowdTTL = 10 * time.Second
	// minPatience is the shortest silence that puts a stream in doubt. An 800 ms round
	// trip stays below it.
	minPatience = time.Second
	// minReadGap bounds the rate of quorum reads, however many leases there are.
	minReadGap = 250 * time.Millisecond
	// probeGap is a little more than the time between the client's own quorum reads,
	// while it has a stream open.
	probeGap = 2500 * time.Millisecond
	// earningInterval leaves room for a slow answer within maxEarningGap.
	earningInterval = 250 * time.Millisecond
	// minFirstResponse is the confirmed time with which a first response stops waiting
	// for its quorum read.
	minFirstResponse = time.Second
)

// A lease is one that is being kept alive. It has ended once it has no listener.
type lease struct {
	record    // the ledger's, as of the last look
	id        clientv3.LeaseID
	listeners []*listener
	firstWait *firstWait // nil if the deadline alone says when it closes
	heard     bool       // this renewer has had an acknowledgement
	denied    bool       // it is in renewer.denied, and no sender sends it

	renewed   time.Time     // when the latest renewal was queued
	roundTrip time.Duration // of the latest that was acknowledged, or zero
	// waitingSince is when an unanswered renewal was queued. It is zero once the latest
	// has been answered.
	waitingSince time.Time
	queuedOn     *sender // the last that has it in its queue, or nil
}

// A firstWait is the wait for a first response, of a lease whose deadline is near or unknown.
type firstWait struct {
	until time.Time // when it is given up
	// blocks is set if KeepAlive waits too, since a channel must not be open past the deadline.
	blocks bool
	resp   *response // the latest acknowledgement, which waits for a reading; or nil
}

// firstTimeout is clientv3's wait for a lease's first response.
func firstTimeout(dialTimeout time.Duration) time.Duration {
	if dialTimeout > 0 {
		return dialTimeout + time.Second
	}
	return 5 * time.Second
}

func (g *ledger) newLease(id clientv3.LeaseID, now time.Time, wait time.Duration) *lease {
	known, mayRunOut := g.takeUp(id, now, wait)
	l := &lease{id: id, record: known}
	switch {
	case known.ttl == 0:
		l.firstWait = &firstWait{until: now.Add(wait), blocks: mayRunOut}
	case known.deadline.Sub(now) < min(known.ttl/2, wait):
		// An answer may come too late for an open channel, as after a slow Grant, and the
		// lease still be alive: the renewal arrives sooner, or another client has made one.
		l.firstWait = &firstWait{until: now.Add(wait), blocks: true}
	}
	return l
}

func (l *lease) ended() bool   { return len(l.listeners) == 0 }
func (l *lease) waiting() bool { return !l.waitingSince.IsZero() }

// closesAt returns when the listeners are told that the lease may be gone.
func (l *lease) closesAt() time.Time {
	if l.firstWait != nil {
		return retry.Latest(l.deadline, l.firstWait.until)
	}
	return l.deadline
}

func byUrgency(a, b *lease) int { return a.closesAt().Compare(b.closesAt()) }

// interval is the time from one renewal to the next. The TTL is zero until it is known.
func interval(ttl time.Duration) time.Duration {
	return max(ttl/3-clientv3Tick, ttl/6, minInterval)
}

// renewAfter is the interval, less the latest round trip. On a slow link or in a starved process,
// the lease then has as much time left when an answer arrives as it would on a quick one. The
// rate of renewals at most doubles.
func (l *lease) renewAfter() time.Duration {
	usual := interval(l.ttl)
	return max(usual-l.roundTrip, usual/2, minInterval)
}

// repeatAt is when an unanswered renewal is repeated: when its answer is later than the last one
// was. Workaround: grpc-proxy holds renewals until it makes its own, up to TTL/3 later, and then
// answers all. The TTL counts from the last of them.
func (l *lease) repeatAt() time.Time {
	return l.sent.Add(interval(l.ttl) + l.roundTrip + max(clientv3Tick, l.ttl/20))
}

// nextRetry returns when to try a denied lease again: most often when it matters most.
func (l *lease) nextRetry() time.Time {
	return l.renewed.Add(min(max(l.closesAt().Sub(l.renewed)/4, minReadGap), interval(l.ttl)))
}

// patience is how long a stream may leave a renewal of l unanswered, and all others too,
// before further streams are tried. It is just more than grpc-proxy may take, unless
// that would leave them no time.
func (l *lease) patience(now time.Time) time.Duration {
	return max(min(l.ttl/3+clientv3Tick+tick, l.closesAt().Sub(now)*3/4), minPatience)
}

// readGap is how much older than a renewal of l a quorum read may be, and still serve it.
// The deadline is that much earlier, until the next read.
func (l *lease) readGap() time.Duration { return max(interval(l.ttl)/4, minReadGap) }

// awaitsRead reports whether the latest reading is too old for l's acknowledgement.
func (l *lease) awaitsRead(latest reading) bool {
	return l.ttl > 0 && latest.sent.Before(l.sent.Add(-l.readGap()))
}

// waitsForProbeUntil returns until when l needs no read of its own. Where probes come as
// often as its renewals, their readings leave it no less time in an outage.
func (l *lease) waitsForProbeUntil(latest reading) time.Time {
	if l.firstWait != nil || interval(l.ttl) < probeGap {
		return time.Time{}
	}
	return latest.sent.Add(probeGap)
}

// nextRead returns when to repeat a read that l awaits. The gap is a share of the time that
// l has left, so that an outage takes few reads whatever the TTL, and most when they matter.
func (l *lease) nextRead(latest reading, lastSent time.Time) time.Time {
	gap := l.closesAt().Sub(lastSent) / 4
	if l.firstWait != nil { // a first response is waiting, so the gaps begin short and double
		gap = min(gap, lastSent.Sub(l.sent))
	}
	if probeBy := l.waitsForProbeUntil(latest); !probeBy.IsZero() && !lastSent.After(latest.sent) {
		return probeBy // there is nothing to repeat yet
	}
	return lastSent.Add(max(gap, minReadGap))
}
