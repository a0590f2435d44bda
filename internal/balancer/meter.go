package balancer

import (
	"context"
	"encoding/binary"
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
	delivered atomic.Int64 // the value of received when the latest whole message arrived
	lastByte  stamp        // when one was last read
	gap       atomic.Int64 // the longest wait for a recent large read
	written   atomic.Int64 // the bytes of each write that has begun
	flushed   atomic.Int64 // the bytes of each write that has ended
	requests  atomic.Int64 // the HTTP/2 streams that have been opened
	closed    atomic.Bool

	// Only gRPC's one writer uses these. header holds as much of the next frame's header as has
	// been written. inPayload is how many bytes of the current frame's payload, or of the
	// preface, are still to come.
	header    []byte
	inPayload int
}

// The parts of HTTP/2 that the meter needs to tell where a request begins.
const (
	prefaceSize     = 24
	frameHeaderSize = 9
	headersFrame    = 1
)

// countRequests counts the HEADERS frames in p, each of which starts a request. That is how the
// balancer learns that a probe has left. gRPC does not say when a request stops waiting for a
// free stream, and a count of bytes would include other streams' messages.
func (m *meter) countRequests(p []byte) {
	for len(p) > m.inPayload {
		p, m.inPayload = p[m.inPayload:], 0
		n := min(len(p), frameHeaderSize-len(m.header))
		m.header, p = append(m.header, p[:n]...), p[n:]
		if h := m.header; len(h) == frameHeaderSize {
			m.header, m.inPayload = h[:0], int(binary.BigEndian.Uint32(h)>>8)
			if h[3] == headersFrame {
				m.requests.Add(1)
			}
		}
	}
	m.inPayload -= len(p)
}

// blocked reports whether a write is under way. A write lasts long if the member has stopped
// reading.
func (m *meter) blocked() bool { return m.flushed.Load() < m.written.Load() }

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
	m.countRequests(p)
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
	m := &meter{Conn: secured, inPayload: prefaceSize}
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
