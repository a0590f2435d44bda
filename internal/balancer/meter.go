package balancer

import (
	"context"
	"net"
	"sync/atomic"
	"time"

	"google.golang.org/grpc/credentials"

	"github.com/etcdx/etcdx/internal/health"
)

// largeRead is more than a reply to a probe, and less than a full TCP segment.
const largeRead = 1 << 10

// A meter is a connection that notes when bytes arrive. gRPC reports only whole
// messages, and a large one on a thin link would look like silence. It sits
// below TLS, which holds back up to 16 kB.
type meter struct {
	net.Conn
	received  atomic.Int64
	delivered atomic.Int64 // received, when the latest whole message was seen
	lastByte  stamp
	gap       atomic.Int64 // the longest wait for a recent large read
	closed    atomic.Bool
}

func (m *meter) Read(p []byte) (int, error) {
	n, err := m.Conn.Read(p)
	if n > 0 {
		now := time.Now()
		if last := m.lastByte.load(); n >= largeRead && !last.IsZero() {
			m.gap.Store(max(int64(now.Sub(last)), m.gap.Load()/8*7))
		}
		m.lastByte.store(now)
		m.received.Add(int64(n))
	}
	return n, err
}

func (m *meter) Close() error {
	m.closed.Store(true)
	return m.Conn.Close()
}

func (m *meter) traffic() health.Traffic {
	received := m.received.Load()
	return health.Traffic{
		Received: received,
		LastByte: m.lastByte.load(),
		Partial:  received-m.delivered.Load() >= largeRead,
		Gap:      time.Duration(m.gap.Load()),
	}
}

// meteredCreds puts a meter under each connection of one SubConn. That works
// with any dialer and any credentials of the caller's.
type meteredCreds struct {
	credentials.TransportCredentials
	latest atomic.Pointer[meter]
}

func (c *meteredCreds) ClientHandshake(ctx context.Context, authority string, raw net.Conn) (net.Conn, credentials.AuthInfo, error) {
	m := &meter{Conn: raw}
	c.latest.Store(m)
	return c.TransportCredentials.ClientHandshake(ctx, authority, m)
}

// bundle is the only way to give one SubConn credentials of its own.
type bundle struct {
	creds credentials.TransportCredentials
}

func (b bundle) TransportCredentials() credentials.TransportCredentials { return b.creds }
func (b bundle) PerRPCCredentials() credentials.PerRPCCredentials       { return nil }
func (b bundle) NewWithMode(string) (credentials.Bundle, error)         { return b, nil }
