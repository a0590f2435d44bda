package sidebyside

import (
	"context"
	"path"
	"sync"

	"google.golang.org/grpc/stats"

	"github.com/etcdx/etcdx"
)

// A requestCounter is a stats handler. It counts the calls and streams that go out on
// a connection, whoever made them, apart from the witness's.
type requestCounter struct {
	mu   sync.Mutex
	sent traffic
}

func newRequestCounter() *requestCounter {
	c := new(requestCounter)
	c.take()
	return c
}

// A traffic is what some clients have sent.
type traffic struct {
	probes, others counts
	othersByAddr   map[string]int // of the link
}

func (t traffic) logins() int { return t.probes["Authenticate"] + t.others["Authenticate"] }

// counts are by method.
type counts map[string]int

func (c counts) total() (sum int) {
	for _, n := range c {
		sum += n
	}
	return sum
}

func (*requestCounter) TagRPC(ctx context.Context, _ *stats.RPCTagInfo) context.Context   { return ctx }
func (*requestCounter) TagConn(ctx context.Context, _ *stats.ConnTagInfo) context.Context { return ctx }
func (*requestCounter) HandleConn(context.Context, stats.ConnStats)                       {}

func (c *requestCounter) HandleRPC(ctx context.Context, s stats.RPCStats) {
	out, sent := s.(*stats.OutHeader)
	if !sent || ctx.Value(witnessKey{}) != nil {
		return
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if etcdx.IsProbe(ctx) {
		c.sent.probes[path.Base(out.FullMethod)]++
	} else {
		c.sent.others[path.Base(out.FullMethod)]++
		c.sent.othersByAddr[out.RemoteAddr.String()]++
	}
}

// take returns the counts, and starts them afresh.
func (c *requestCounter) take() traffic {
	c.mu.Lock()
	defer c.mu.Unlock()
	sent := c.sent
	c.sent = traffic{probes: counts{}, others: counts{}, othersByAddr: make(map[string]int)}
	return sent
}
