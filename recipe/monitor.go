package recipe

import (
	"container/list"
	"context"
	"sync"
	"sync/atomic"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdx/etcdx"
)

// An outage is reported 4 to 6 s after it began, and an election is not.
const (
	probeInterval = 2 * time.Second
	probeTimeout  = 4 * time.Second
)

// monitors has the monitor of each client that has readers.
var monitors struct {
	mu sync.Mutex // also guards each monitor's probes
	of map[*clientv3.Client]*monitor
}

// A monitor makes the quorum reads that tell all of a client's readers whether
// etcd is still there. etcdx.CheckQuorum would not show the store's revision.
type monitor struct {
	c      *clientv3.Client
	probes list.List // of each reader's *probe, the next to be sent first
	latest atomic.Pointer[beat]
	stop   context.CancelFunc
	done   chan struct{}
}

// A probe is a read that one reader is permitted. It is a range, because
// grpc-proxy can answer a read of one key from its cache.
type probe struct {
	values     context.Context // the reader's, for its metadata
	start, end string
}

// A beat is the result of one probe. It never changes.
type beat struct {
	probe  *probe
	sent   time.Time
	header *pb.ResponseHeader // nil unless it succeeded
	denied error              // concerns only the probe's reader
	outage error

	lastOutage time.Time     // when a beat last had an outage
	replaced   chan struct{} // closed when there is a later beat
}

// joinMonitor adds a reader to c's monitor, which runs until the last has left.
func joinMonitor(c *clientv3.Client, p *probe) (m *monitor, leave func()) {
	monitors.mu.Lock()
	defer monitors.mu.Unlock()
	if monitors.of == nil {
		monitors.of = make(map[*clientv3.Client]*monitor)
	}
	if monitors.of[c] == nil {
		monitors.of[c] = startMonitor(c)
	}
	m = monitors.of[c]
	place := m.probes.PushBack(p)
	return m, func() { m.leave(place) }
}

func startMonitor(c *clientv3.Client) *monitor {
	ctx, stop := context.WithCancel(context.Background())
	m := &monitor{c: c, stop: stop, done: make(chan struct{})}
	m.latest.Store(&beat{replaced: make(chan struct{})})
	go m.run(ctx)
	return m
}

func (m *monitor) leave(place *list.Element) {
	monitors.mu.Lock()
	m.probes.Remove(place)
	last := m.probes.Len() == 0
	if last {
		delete(monitors.of, m.c)
	}
	monitors.mu.Unlock()
	if last {
		m.stop()
		<-m.done
	}
}

// nextProbe gives the readers turns, so that each learns in time of a permission
// that was taken away. It returns nil once they have all left.
func (m *monitor) nextProbe() *probe {
	monitors.mu.Lock()
	defer monitors.mu.Unlock()
	next := m.probes.Front()
	if next == nil {
		return nil
	}
	m.probes.MoveToBack(next)
	return next.Value.(*probe)
}

func (m *monitor) run(ctx context.Context) {
	defer close(m.done)
	for {
		last, pause := m.latest.Load(), probeInterval
		if last.outage != nil {
			pause = 0 // a probe is always out, to see the outage end
		}
		if err := sleep(ctx, m.c, pause); err != nil {
			return
		}
		p := m.nextProbe()
		if p == nil {
			return
		}
		b := m.send(ctx, p)
		b.lastOutage, b.replaced = last.lastOutage, make(chan struct{})
		if b.outage != nil {
			b.lastOutage = time.Now()
		}
		m.latest.Store(b)
		close(last.replaced)
	}
}

func (m *monitor) send(ctx context.Context, p *probe) *beat {
	ctx, release := until(p.values, ctx)
	defer release()
	ctx, cancel := context.WithTimeout(ctx, probeTimeout)
	defer cancel()
	b := &beat{probe: p, sent: time.Now()}
	resp, err := persist(ctx, m.c, func(ctx context.Context) (*clientv3.GetResponse, error) {
		return m.c.Get(ctx, p.start, clientv3.WithRange(p.end), clientv3.WithCountOnly())
	})
	switch {
	case err == nil:
		b.header = resp.Header
	case ctx.Err() != nil:
		b.outage = err
	case etcdx.Classify(err) == etcdx.ClassDenied:
		b.denied = err
	}
	return b
}
