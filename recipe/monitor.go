package recipe

import (
	"cmp"
	"container/list"
	"context"
	"sync"
	"sync/atomic"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdx/etcdx/internal/retry"
)

const (
	// readingLife is how long a quorum read serves. It is a little more than the time
	// between the client's probes, so that at rest the monitor sends nothing. With
	// sideCallTimeout, it has an outage reported 4 to 6.5 s after it began.
	readingLife = 2500 * time.Millisecond
	// minHeartbeatGap leaves a watch time to catch up between two heartbeats.
	minHeartbeatGap = 1500 * time.Millisecond
	// readAgainAfter is when a read is sent beside one whose member may hang.
	readAgainAfter = time.Second
)

// monitors has the monitor of each client that has readers.
var monitors struct {
	mu sync.Mutex // also guards each monitor's permits
	of map[*clientv3.Client]*monitor
}

// A monitor tells all of a client's readers whether etcd is still there, and at which
// revision. A silent watch shows neither.
type monitor struct {
	c       *clientv3.Client
	permits list.List    // of each reader's permit, the next to be used first
	readers atomic.Int32 // the length of permits
	latest  atomic.Pointer[heartbeat]
	stop    context.CancelFunc
	done    chan struct{}
}

// A permit is a read that one reader may make, and that costs etcd little. The monitor
// makes it if the client has no reading to share.
type permit struct {
	span
	values context.Context // the reader's, for its metadata
}

// A heartbeat is the result of one quorum read. It never changes.
type heartbeat struct {
	sent time.Time
	// At most one of these is set. A read that was refused shows neither a revision nor an outage.
	header *pb.ResponseHeader
	outage error

	lastOutage time.Time     // when a heartbeat last had an outage, or zero
	replaced   chan struct{} // closed when there is a later heartbeat
}

// joinMonitor adds a reader of cheap to c's monitor, which runs until the last has left.
func joinMonitor(ctx context.Context, c *clientv3.Client, cheap span) (m *monitor, leave func()) {
	monitors.mu.Lock()
	defer monitors.mu.Unlock()
	if monitors.of == nil {
		monitors.of = make(map[*clientv3.Client]*monitor)
	}
	if monitors.of[c] == nil {
		monitors.of[c] = startMonitor(c)
	}
	m = monitors.of[c]
	place := m.permits.PushBack(&permit{cheap, context.WithoutCancel(ctx)})
	m.readers.Add(1)
	return m, func() { m.leave(place) }
}

func startMonitor(c *clientv3.Client) *monitor {
	ctx, stop := context.WithCancel(context.Background())
	m := &monitor{c: c, stop: stop, done: make(chan struct{})}
	m.latest.Store(&heartbeat{sent: time.Now(), replaced: make(chan struct{})})
	go m.run(ctx)
	return m
}

func (m *monitor) leave(place *list.Element) {
	monitors.mu.Lock()
	m.permits.Remove(place)
	last := m.readers.Add(-1) == 0
	if last {
		delete(monitors.of, m.c)
	}
	monitors.mu.Unlock()
	if last {
		m.stop()
		<-m.done
	}
}

// nextPermit gives the readers turns, since any one may have lost its permission. It
// returns nil once they have all left.
func (m *monitor) nextPermit() *permit {
	monitors.mu.Lock()
	defer monitors.mu.Unlock()
	next := m.permits.Front()
	if next == nil {
		return nil
	}
	m.permits.MoveToBack(next)
	return next.Value.(*permit)
}

func (m *monitor) run(ctx context.Context) {
	defer close(m.done)
	for {
		last := m.latest.Load()
		pause := max(readingLife-time.Since(last.sent), minHeartbeatGap)
		if last.outage != nil {
			pause = 0 // a read is always out, to see the outage end
		}
		if err := sleep(ctx, m.c, pause); err != nil {
			return
		}
		p := m.nextPermit()
		if p == nil {
			return
		}
		b := m.read(ctx, p)
		b.lastOutage, b.replaced = last.lastOutage, make(chan struct{})
		if b.outage != nil {
			b.lastOutage = time.Now()
		}
		m.latest.Store(b)
		close(last.replaced)
	}
}

func (m *monitor) read(ctx context.Context, p *permit) *heartbeat {
	ctx, release := until(p.values, ctx)
	defer release()
	ctx, cancel := sideCall(ctx, sideCallTimeout)
	defer cancel()
	began := time.Now()
	b, err := m.readShared(ctx)
	if b == nil && ctx.Err() == nil {
		b, err = m.readOwn(ctx, p)
	}
	switch {
	case b != nil:
		return b
	case ctx.Err() != nil:
		return &heartbeat{sent: began, outage: cmp.Or(err, ctx.Err())}
	default:
		return &heartbeat{sent: began}
	}
}

// readShared returns the client's own quorum read. It returns nil if c is not from
// etcdx.New, or if that read fails or shows no revision that a rollback would lower.
func (m *monitor) readShared(ctx context.Context) (*heartbeat, error) {
	read := sharedRead(m.c)
	if read == nil {
		return nil, nil
	}
	var asked atomic.Bool
	policy := retry.Policy{Gap: func(time.Duration) time.Duration { return readAgainAfter }}
	return race(ctx, m.c, policy, func(ctx context.Context) (*heartbeat, error) {
		notBefore := time.Now().Add(-readingLife)
		if again := asked.Swap(true); again {
			notBefore = time.Now() // or else it would join the read that is late
		}
		header, sent, err := read(ctx, notBefore)
		if header == nil {
			return nil, err
		}
		return &heartbeat{sent: sent, header: header}, nil
	})
}

func (m *monitor) readOwn(ctx context.Context, p *permit) (*heartbeat, error) {
	sent := time.Now()
	resp, err := get(ctx, m.c, p.start, clientv3.WithRange(p.end), clientv3.WithCountOnly())
	if err != nil {
		return nil, err
	}
	return &heartbeat{sent: sent, header: resp.Header}, nil
}
