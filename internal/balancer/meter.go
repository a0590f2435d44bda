package balancer

import (
	"context"
	"net"
	"sync/atomic"
	"time"

	"google.golang.org/grpc/credentials"
)

const (
	// largeRead is more than a reply to a probe, and less than a full TCP segment.
	largeRead = 1 << 10
	// A transfer counts as stalled after three of its usual gaps, within these limits.
	minStall, maxStall = time.Second, 10 * time.Second
)

// A meter is a connection that notes when bytes arrive. gRPC reports only whole
// messages, and a large one on a thin link would look like silence.
type meter struct {
	net.Conn
	received  atomic.Int64 // all bytes that have been read
	delivered atomic.Int64 // received, when the latest whole message was seen
	lastByte  stamp        // when one was last read
	gap       atomic.Int64 // the longest wait for a recent large read
	written   atomic.Int64 // the bytes of each write that has begun
	flushed   atomic.Int64 // the bytes of each write that has ended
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

func (m *meter) Write(p []byte) (int, error) {
	defer m.flushed.Store(m.written.Add(int64(len(p))))
	return m.Conn.Write(p)
}

func (m *meter) Close() error {
	m.closed.Store(true)
	return m.Conn.Close()
}

// midMessage reports whether a large message has begun to arrive, and is not complete.
func (m *meter) midMessage() bool { return m.received.Load()-m.delivered.Load() >= largeRead }

// stallsAt returns when a transfer in progress will count as stalled.
func (m *meter) stallsAt() time.Time {
	return m.lastByte.load().Add(min(max(3*time.Duration(m.gap.Load()), minStall), maxStall))
}

// meteredCreds puts a meter on each connection of one SubConn. That works with any
// dialer and any credentials of the caller's. The meter goes on the connection that
// they return, because some need the *net.TCPConn itself.
type meteredCreds struct {
	credentials.TransportCredentials
	latest atomic.Pointer[meter]
}

func (c *meteredCreds) ClientHandshake(ctx context.Context, authority string, raw net.Conn) (net.Conn, credentials.AuthInfo, error) {
	secured, info, err := c.TransportCredentials.ClientHandshake(ctx, authority, raw)
	if err != nil {
		return secured, info, err
	}
	m := &meter{Conn: secured}
	c.latest.Store(m)
	return m, info, nil
}

// bundle is a workaround: gRPC has no other way to give one SubConn credentials of its own.
type bundle struct {
	creds credentials.TransportCredentials
}

func (b bundle) TransportCredentials() credentials.TransportCredentials { return b.creds }
func (b bundle) PerRPCCredentials() credentials.PerRPCCredentials       { return nil }
func (b bundle) NewWithMode(string) (credentials.Bundle, error)         { return b, nil }
