// Package proxy is a loopback TCP proxy that misbehaves on request.
package proxy

import (
	"crypto/tls"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"github.com/etcdx/etcdx/internal/testbed/port"
)

// A Proxy forwards connections to one target. Its faults are independent of
// each other, and its methods are safe for concurrent use.
type Proxy struct {
	target func() string // chooses for each new connection
	tls    *tls.Config   // nil unless the proxy terminates TLS
	port   *port.Port
	wg     sync.WaitGroup

	delay              atomic.Int64 // a time.Duration
	rate               atomic.Int64 // bytes a second, or 0 for no limit
	bottleneck         atomic.Pointer[Bottleneck]
	toServer, toClient atomic.Int64

	mu         sync.Mutex
	listener   net.Listener // nil while refusing
	links      map[*link]struct{}
	accepted   int
	paused     bool
	pausedFrom map[string]bool
	resumed    chan struct{} // closed and replaced whenever a pause ends
	closed     bool
}

// New starts a proxy to target, a host:port.
func New(target string) (*Proxy, error) { return NewTLS(target, nil) }

// NewTLS starts a proxy that terminates TLS and forwards plain TCP to target.
// It knows each caller by its certificate, which is what PauseFrom needs.
func NewTLS(target string, cfg *tls.Config) (*Proxy, error) {
	return newProxy(func() string { return target }, cfg)
}

// NewChoosing starts a proxy that asks target where each new connection is to go.
func NewChoosing(target func() string) (*Proxy, error) { return newProxy(target, nil) }

func newProxy(target func() string, cfg *tls.Config) (*Proxy, error) {
	reserved, err := port.Reserve()
	if err != nil {
		return nil, err
	}
	p := &Proxy{
		target:     target,
		tls:        cfg,
		port:       reserved,
		links:      make(map[*link]struct{}),
		pausedFrom: make(map[string]bool),
		resumed:    make(chan struct{}),
	}
	if err := p.Accept(); err != nil {
		reserved.Release()
		return nil, err
	}
	return p, nil
}

// Addr returns the host:port to dial, which never changes.
func (p *Proxy) Addr() string { return p.port.Addr() }

// Delay holds everything sent from now on for d in each direction, so a round
// trip takes 2d. Throughput is not limited. Zero ends the delay.
func (p *Proxy) Delay(d time.Duration) { p.delay.Store(int64(d)) }

// Throttle limits each direction of each connection to so many bytes a second.
// Zero ends the limit.
func (p *Proxy) Throttle(bytesPerSecond int) { p.rate.Store(int64(bytesPerSecond)) }

// Share sends all of the proxy's traffic through b, which other proxies may use
// too. Nil ends the limit.
func (p *Proxy) Share(b *Bottleneck) { p.bottleneck.Store(b) }

// Reset breaks every current connection with a TCP reset. New ones work.
func (p *Proxy) Reset() {
	p.mu.Lock()
	defer p.mu.Unlock()
	for l := range p.links {
		l.reset()
	}
}

// Darken makes every current connection pass nothing ever again, not even its
// closing, like a firewall that has forgotten it. New connections work.
func (p *Proxy) Darken() {
	p.mu.Lock()
	defer p.mu.Unlock()
	for l := range p.links {
		l.dark.Store(true)
	}
}

// Pause silences all connections, old and new, until Resume. Nothing is lost.
func (p *Proxy) Pause() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.paused = true
}

// Resume undoes Pause, and delivers what was held.
func (p *Proxy) Resume() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.paused = false
	p.wakeLocked()
}

// PauseFrom is Pause for the callers whose certificate has this common name.
func (p *Proxy) PauseFrom(commonName string) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.pausedFrom[commonName] = true
}

// ResumeFrom undoes PauseFrom.
func (p *Proxy) ResumeFrom(commonName string) {
	p.mu.Lock()
	defer p.mu.Unlock()
	delete(p.pausedFrom, commonName)
	p.wakeLocked()
}

func (p *Proxy) wakeLocked() {
	close(p.resumed)
	p.resumed = make(chan struct{})
}

// pause returns nil if caller's traffic may pass, and otherwise a channel that
// closes when it is worth asking again.
func (p *Proxy) pause(caller string) <-chan struct{} {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.paused || p.pausedFrom[caller] {
		return p.resumed
	}
	return nil
}

// Refuse makes new connections fail with ECONNREFUSED until Accept. Current
// ones carry on; follow it with Reset for an outage.
func (p *Proxy) Refuse() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.refuseLocked()
}

func (p *Proxy) refuseLocked() {
	if p.listener != nil {
		_ = p.listener.Close()
		p.listener = nil
	}
}

// Accept undoes Refuse.
func (p *Proxy) Accept() error {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.closed {
		return net.ErrClosed
	}
	if p.listener != nil {
		return nil
	}
	listener, err := p.port.Listen()
	if err != nil {
		return err
	}
	p.listener = listener
	p.wg.Go(func() {
		for {
			conn, err := listener.Accept()
			if err != nil {
				return
			}
			p.admit(listener, conn)
		}
	})
	return nil
}

func (p *Proxy) admit(from net.Listener, conn net.Conn) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.listener != from {
		// Accepted just before Refuse or Close, and must not escape a Reset.
		_ = conn.Close()
		return
	}
	l := newLink(p, conn)
	p.links[l] = struct{}{}
	p.accepted++
	p.wg.Go(func() {
		l.run()
		p.mu.Lock()
		defer p.mu.Unlock()
		delete(p.links, l)
	})
}

// Stats counts what a proxy has seen since it started.
type Stats struct {
	Accepted      int   // connections in all
	Open          int   // connections that are still open at the client's end
	BytesToServer int64 // passed on, so neither held nor dropped
	BytesToClient int64
}

// Stats returns the current counts.
func (p *Proxy) Stats() Stats {
	p.mu.Lock()
	defer p.mu.Unlock()
	s := Stats{Accepted: p.accepted, BytesToServer: p.toServer.Load(), BytesToClient: p.toClient.Load()}
	for l := range p.links {
		if !l.clientGone.Load() {
			s.Open++
		}
	}
	return s
}

// Close breaks all connections and waits for the proxy's goroutines. It may be
// called twice.
func (p *Proxy) Close() {
	p.mu.Lock()
	p.closed = true
	p.refuseLocked()
	p.mu.Unlock()

	p.Reset()
	p.wg.Wait()
	p.port.Release()
}
