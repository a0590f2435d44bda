package balancer

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"math/bits"
	"slices"
	"time"

	gbalancer "google.golang.org/grpc/balancer"
	"google.golang.org/grpc/connectivity"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/resolver"

	"github.com/etcdx/etcdx/internal/cause"
	"github.com/etcdx/etcdx/internal/health"
)

// An endpoint is one address. It is guarded by group.mu.
type endpoint struct {
	group  *group
	addrs  []resolver.Address
	dial   Endpoint
	health health.Endpoint
	// link is its connection, and spare a second one that is being tried.
	link, spare *link
	// schemeCheck is the other kind of handshake, while that is being tried.
	schemeCheck gbalancer.SubConn
	hangUps     int
	reported    health.State
	removed     bool
}

// A link is a SubConn, which reconnects whenever its connection has closed.
type link struct {
	sc      gbalancer.SubConn
	creds   meteredCreds
	dialing time.Time
	conn    *Conn // nil while it is not connected
}

func (g *group) newEndpoint(addrs []resolver.Address) (*endpoint, error) {
	now := time.Now()
	e := &endpoint{group: g, addrs: addrs, health: health.Endpoint{Down: now}}
	e.dial = Endpoint{Addr: addrs[0].Addr, Since: now}
	e.dial.TLS, e.dial.CustomDialer = g.creds.Info().SecurityProtocol == "tls", g.customDialer
	if g.pool != nil {
		if clusters := g.pool.clusters.Load(); clusters != nil {
			e.health.Cluster = (*clusters)[e.dial.Addr]
		}
	}
	var err error
	e.link, err = g.newLink(e)
	return e, err
}

func (g *group) newLink(e *endpoint) (*link, error) {
	l := &link{dialing: time.Now()}
	l.creds.TransportCredentials = g.creds
	var err error
	l.sc, err = g.connect(e, &l.creds, func(s gbalancer.SubConnState) { g.update(e, l, s) })
	return l, err
}

// connect starts a SubConn, whose listener runs under g.mu.
func (g *group) connect(e *endpoint, creds credentials.TransportCredentials, listener func(gbalancer.SubConnState)) (gbalancer.SubConn, error) {
	//nolint:staticcheck // There are several addresses only behind an HTTP proxy, and CredsBundle has no successor.
	sc, err := g.cc.NewSubConn(e.addrs, gbalancer.NewSubConnOptions{CredsBundle: bundle{creds}, StateListener: func(s gbalancer.SubConnState) {
		g.mu.Lock()
		defer g.mu.Unlock()
		if !e.removed {
			listener(s)
		}
	}})
	if err == nil {
		sc.Connect()
	}
	return sc, err
}

func (g *group) update(e *endpoint, l *link, s gbalancer.SubConnState) {
	now := time.Now()
	switch state := s.ConnectivityState; {
	case l != e.link && l != e.spare:
		return
	case state == connectivity.Connecting:
		l.dialing = now
		return
	case state == connectivity.Ready && l == e.spare:
		e.health.Spare = e.open(l, now)
	case state == connectivity.Ready:
		e.health.Conn = e.open(l, now)
		e.dial.HasWorked, e.dial.WrongScheme, e.dial.Err, e.health.DialErr = true, false, nil, nil
	case l == e.spare:
		g.closeSpare(e) // the policy asks for another in its own time
	case state == connectivity.TransientFailure:
		e.dial.Err, e.dial.FailedAt = cause.MoreTelling(e.dial.Err, cause.Original(s.ConnectionError)), now
		if g.checkScheme(e); e.schemeCheck == nil { // else the report waits for the right hint
			e.health.DialErr = e.dial.Err
		}
	case state == connectivity.Idle && e.health.Removed:
		g.remove(e)
	case state == connectivity.Idle:
		if l.conn != nil {
			g.policy.Lost(&e.health, now)
			g.drain(l)
		}
		e.dial.Since = now
		l.sc.Connect()
	}
	g.publish()
	g.notify()
}

func (e *endpoint) open(l *link, now time.Time) *health.Conn {
	handshake := now.Sub(l.dialing)
	l.conn = &Conn{
		sc: l.sc, endpoint: e, meter: l.creds.latest.Load(), handshake: handshake, health: health.NewConn(now, handshake),
		streams: make(map[Stream]struct{}), probes: make(map[*health.Probe]context.CancelFunc),
	}
	l.conn.meter.delivered.Store(l.conn.meter.received.Load()) // the handshake is no part of a message
	l.conn.ready.Store(true)
	return l.conn.health
}

// drain takes l's connection out of use. The calls on it go on.
func (g *group) drain(l *link) {
	if l.conn == nil {
		return
	}
	l.conn.ready.Store(false)
	for _, cancel := range l.conn.probes {
		cancel()
	}
	if g.interval > 0 && l != l.conn.endpoint.spare {
		g.draining = append(g.draining, l.conn)
	}
	l.conn = nil
}

// shutDown closes l's connection once the calls on it have ended.
func (g *group) shutDown(l *link) {
	g.drain(l)
	// Closing a connection to a member that has stopped reading takes seconds.
	g.mu.Defer(func() { go l.sc.Shutdown() })
}

func (g *group) closeSpare(e *endpoint) {
	if e.spare != nil {
		g.shutDown(e.spare)
		e.spare, e.health.Spare = nil, nil
	}
}

func (g *group) remove(e *endpoint) {
	e.removed = true
	g.all = slices.DeleteFunc(g.all, func(other *endpoint) bool { return other == e })
	if e.health.Conn != nil {
		e.health.Drain(time.Now())
	}
	g.shutDown(e.link)
	g.closeSpare(e)
	if e.schemeCheck != nil {
		g.mu.Defer(e.schemeCheck.Shutdown)
	}
}

// checkScheme finds out why an endpoint that has never worked closes connections
// at once. It tries TLS in place of plain text or the reverse, through the
// caller's dialer, with no client certificate and no request.
func (g *group) checkScheme(e *endpoint) {
	if e.dial.HasWorked || e.dial.WrongScheme || e.schemeCheck != nil || cause.KindOf(e.dial.Err) != cause.HungUp {
		return
	}
	if e.hangUps++; bits.OnesCount(uint(e.hangUps)) != 1 {
		return // less and less often, while a proxy's backend stays down
	}
	other := insecure.NewCredentials()
	if !e.dial.TLS {
		other = credentials.NewTLS(&tls.Config{RootCAs: x509.NewCertPool()}) // any certificate is answer enough
	}
	var sc gbalancer.SubConn
	sc, _ = g.connect(e, other, func(s gbalancer.SubConnState) {
		if sc != e.schemeCheck || s.ConnectivityState == connectivity.Connecting {
			return
		}
		kind := cause.KindOf(cause.Original(s.ConnectionError))
		// A proxy that speaks TLS may answer plain text in HTTP/1.1, which proves nothing.
		answered := s.ConnectivityState == connectivity.Ready || !e.dial.TLS && (kind == cause.NotGRPC || kind.TLS() && kind != cause.NotTLS)
		e.dial.WrongScheme, e.schemeCheck = answered && !e.dial.HasWorked, nil
		e.health.DialErr = e.dial.Err
		g.mu.Defer(sc.Shutdown)
		g.notify()
		g.broadcast()
	})
	e.schemeCheck = sc
}
