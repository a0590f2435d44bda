package watch

import (
	"context"
	"sync"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
)

// A mailbox hands responses to one watch's reader, in order, however long the
// reader takes. It has a goroutine only while the reader is behind.
type mailbox struct {
	ch      chan clientv3.WatchResponse
	ready   chan struct{}   // closed once the watch has started or ended
	gone    <-chan struct{} // the watch's context has ended
	owner   *watcher
	unhook  func() bool // stops listening to the watch's context
	blocked func(backlog int, waited time.Duration)

	isReady bool // guarded by the group's lock, like all calls but drain

	mu      sync.Mutex
	backlog []clientv3.WatchResponse
	// While draining is set, only drain may send on ch or close it.
	draining bool
	ended    bool
}

func newMailbox(ctx context.Context, owner *watcher) *mailbox {
	return &mailbox{ch: make(chan clientv3.WatchResponse, 1), ready: make(chan struct{}), gone: ctx.Done(), owner: owner}
}

func (m *mailbox) started() {
	if !m.isReady {
		m.isReady = true
		close(m.ready)
	}
}

func (m *mailbox) deliver(resp clientv3.WatchResponse) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.ended {
		return
	}
	if !m.draining {
		select {
		case m.ch <- resp:
			return
		default:
		}
		m.draining = true
		go m.drain()
	}
	m.backlog = append(m.backlog, resp)
}

func (m *mailbox) end() {
	m.mu.Lock()
	defer m.mu.Unlock()
	if !m.ended && !m.draining {
		close(m.ch)
	}
	m.ended = true
	m.unhook()
	m.started()
}

func (m *mailbox) drain() {
	for {
		m.mu.Lock()
		batch := m.backlog
		m.backlog = nil
		if len(batch) == 0 {
			m.draining = false
			if m.ended {
				close(m.ch)
			}
			m.mu.Unlock()
			return
		}
		m.mu.Unlock()

		for i := range batch {
			if !m.send(batch[i], len(batch)-i) {
				m.mu.Lock()
				m.ended, m.backlog = true, nil
				m.mu.Unlock()
				break
			}
			batch[i] = clientv3.WatchResponse{}
		}
	}
}

func (m *mailbox) send(resp clientv3.WatchResponse, backlog int) bool {
	if m.blocked != nil {
		defer func(since time.Time) { m.blocked(backlog, time.Since(since)) }(time.Now())
	}
	select {
	case m.ch <- resp:
		return true
	case <-m.gone:
	case <-m.owner.closed:
	case <-m.owner.cfg.Closed.Done():
	}
	return false
}

// The limits of clientv3's log for WithWatchBufLog.
const (
	backlogLogInterval  = 5 * time.Second
	backlogLogThreshold = 100 * time.Millisecond
)

func (w *watcher) backlogLogger(req *pb.WatchCreateRequest) func(int, time.Duration) {
	var total time.Duration
	since := time.Now()
	return func(backlog int, waited time.Duration) {
		total += waited
		if time.Since(since) < backlogLogInterval {
			return
		}
		if total > backlogLogThreshold {
			w.cfg.Logger().Info("etcdx: a watch is backlogged, its reader may be too slow",
				zap.ByteString("range-start", req.Key), zap.ByteString("range-end", req.RangeEnd),
				zap.Int("buffer-size", backlog), zap.Duration("time-blocked", total))
		}
		total, since = 0, time.Now()
	}
}
