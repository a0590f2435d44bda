package proxy

import (
	"bytes"
	"context"
	"crypto/tls"
	"errors"
	"io"
	"net"
	"sync"
	"sync/atomic"
	"time"
)

// A stream is a connection that can be half closed: TCP or TLS.
type stream interface {
	io.ReadWriter
	CloseWrite() error
}

// A link is one client's connection and its counterpart to the target.
type link struct {
	proxy  *Proxy
	client *net.TCPConn
	caller string // common name of the client's certificate, if any

	ctx    context.Context // ends with the link
	cancel context.CancelFunc

	dark       atomic.Bool
	clientGone atomic.Bool
}

func newLink(p *Proxy, client net.Conn) *link {
	ctx, cancel := context.WithCancel(context.Background())
	return &link{proxy: p, client: client.(*net.TCPConn), ctx: ctx, cancel: cancel}
}

// close ends the link. It does not block.
func (l *link) close() {
	l.cancel()
	l.clientGone.Store(true)
	_ = l.client.Close()
}

func (l *link) reset() {
	_ = l.client.SetLinger(0)
	l.close()
}

// run forwards until both directions have ended, or the link is closed.
func (l *link) run() {
	var readers sync.WaitGroup
	defer readers.Wait()
	defer l.close()

	client, err := l.handshake()
	if err != nil {
		return
	}
	up, down := newQueue(), newQueue()
	readers.Go(func() {
		l.read(client, up)
		l.clientGone.Store(true)
	})

	// A silent link must not even reveal that the target is down.
	if !l.await(time.Time{}) {
		return
	}
	conn, err := new(net.Dialer).DialContext(l.ctx, "tcp", l.proxy.target())
	if err != nil {
		return
	}
	server := conn.(*net.TCPConn)
	context.AfterFunc(l.ctx, func() { _ = server.Close() })
	readers.Go(func() { l.read(server, down) })

	var writer sync.WaitGroup
	writer.Go(func() { l.write(server, up, upstream, &l.proxy.toServer) })
	l.write(client, down, downstream, &l.proxy.toClient)
	writer.Wait()
}

func (l *link) handshake() (stream, error) {
	if l.proxy.tls == nil {
		return l.client, nil
	}
	conn := tls.Server(l.client, l.proxy.tls)
	if err := conn.Handshake(); err != nil {
		return nil, err
	}
	if chain := conn.ConnectionState().PeerCertificates; len(chain) > 0 {
		l.caller = chain[0].Subject.CommonName
	}
	return conn, nil
}

// read never waits for the writer, so that a delay costs no throughput.
func (l *link) read(src io.Reader, q *queue) {
	buf := make([]byte, 16<<10)
	var free time.Time // when all that was read has had its turn on the wire
	for {
		n, err := src.Read(buf)
		if now := time.Now(); now.After(free) {
			free = now
		}
		if rate := l.proxy.rate.Load(); rate > 0 {
			free = free.Add(time.Duration(n) * time.Second / time.Duration(rate))
		}
		if !l.dark.Load() {
			due := free.Add(time.Duration(l.proxy.delay.Load()))
			q.push(chunk{data: bytes.Clone(buf[:n]), err: err, due: due})
		}
		if err != nil {
			return
		}
	}
}

func (l *link) write(dst stream, q *queue, dir direction, count *atomic.Int64) {
	for {
		c, ok := q.pop(l.ctx)
		if !ok || !l.await(c.due) {
			return
		}
		for len(c.data) > 0 {
			n := len(c.data)
			if b := l.proxy.bottleneck.Load(); b != nil {
				var due time.Time
				if n, due = b.reserve(dir, n); !l.await(due) {
					return
				}
			}
			// Counted first, so that whoever has the bytes also sees the count.
			count.Add(int64(n))
			if _, err := dst.Write(c.data[:n]); err != nil {
				// The other direction ends the link, once it has delivered
				// dst's last words. They may be a TLS alert.
				return
			}
			c.data = c.data[n:]
		}
		switch {
		case errors.Is(c.err, io.EOF):
			_ = dst.CloseWrite()
			return
		case c.err != nil:
			l.reset()
			return
		}
	}
}

// await blocks until due has passed and traffic may flow. It reports false if
// the link ends first, as a dark one always does.
func (l *link) await(due time.Time) bool {
	if d := time.Until(due); d > 0 {
		select {
		case <-time.After(d):
		case <-l.ctx.Done():
		}
	}
	for l.ctx.Err() == nil {
		resumed := l.proxy.pause(l.caller)
		if resumed == nil && !l.dark.Load() {
			return true
		}
		select {
		case <-resumed:
		case <-l.ctx.Done():
		}
	}
	return false
}
