package balancer

import (
	"crypto/tls"
	"crypto/x509"
	"math/bits"
	"time"

	gbalancer "google.golang.org/grpc/balancer"
	"google.golang.org/grpc/connectivity"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/resolver"

	"github.com/etcdx/etcdx/internal/cause"
	"github.com/etcdx/etcdx/internal/health"
	"github.com/etcdx/etcdx/internal/retry"
)

// Each try of a second connection has about twice as long as the one before.
var spareBackoff = retry.Backoff{Min: 4 * time.Second, Max: 30 * time.Second}

// An endpoint is one address. It is guarded by group.mu.
type endpoint struct {
	Endpoint
	addrs   []resolver.Address
	cluster uint64    // the ID that it last showed, or zero
	down    time.Time // since when it has had no connection

	// main is its connection, and spare a second one that is being tried.
	main, spare *subConn
	spareTries  retry.Backoff
	spareUntil  time.Time // when the current try ends, and the next may begin

	// schemeCheck is the other kind of handshake, while that is being tried.
	schemeCheck gbalancer.SubConn
	hangUps     int
}

// A subConn is a SubConn that reconnects whenever its connection has closed.
type subConn struct {
	sc      gbalancer.SubConn
	creds   meteredCreds
	dialing time.Time
	conn    *Conn // nil while it is not connected
}

func (g *group) newEndpoint(addrs []resolver.Address) (*endpoint, error) {
	now, addr := time.Now(), addrs[0].Addr
	e := &endpoint{Endpoint: Endpoint{Name: addr, Addr: addr, Since: now}, addrs: addrs, down: now, spareTries: spareBackoff}
	e.TLS, e.CustomDialer = g.creds.Info().SecurityProtocol == "tls", g.customDialer
	if g.pool != nil {
		if clusters := g.pool.clusters.Load(); clusters != nil {
			e.cluster = (*clusters)[addr]
		}
	}
	var err error
	e.main, err = g.newSubConn(e)
	return e, err
}

func (g *group) newSubConn(e *endpoint) (*subConn, error) {
	sub := &subConn{dialing: time.Now()}
	sub.creds.TransportCredentials = g.creds
	var err error
	sub.sc, err = g.connect(e, &sub.creds, func(s gbalancer.SubConnState) { g.update(e, sub, s) })
	return sub, err
}

// connect starts a SubConn, whose listener runs under g.mu.
func (g *group) connect(e *endpoint, creds credentials.TransportCredentials, listener func(gbalancer.SubConnState)) (gbalancer.SubConn, error) {
	//nolint:staticcheck // There are several addresses only behind an HTTP proxy, and CredsBundle has no successor.
	sc, err := g.cc.NewSubConn(e.addrs, gbalancer.NewSubConnOptions{CredsBundle: bundle{creds}, StateListener: func(s gbalancer.SubConnState) {
		g.change(func() { listener(s) })
	}})
	if err == nil {
		sc.Connect()
	}
	return sc, err
}

func (g *group) update(e *endpoint, sub *subConn, s gbalancer.SubConnState) {
	now := time.Now()
	switch state := s.ConnectivityState; {
	case state == connectivity.Connecting:
		sub.dialing = now
		return
	case sub != e.main && sub != e.spare: // it has been retired
		sub.shutDown(now)
	case state == connectivity.Ready && sub == e.spare:
		sub.conn = g.newConn(e, sub, now)
	case state == connectivity.Ready:
		sub.conn = g.newConn(e, sub, now)
		e.Connected, e.HasWorked, e.WrongScheme, e.Err = true, true, false, nil
	case sub == e.spare:
		e.closeSpare(now) // the reviewer opens another in its own time
	case state == connectivity.TransientFailure:
		e.Err, e.FailedAt = cause.MoreTelling(e.Err, cause.Original(s.ConnectionError)), now
		g.checkScheme(e)
	case state == connectivity.Idle:
		g.lose(e, now)
		e.Since = now
		sub.sc.Connect()
	}
	g.publish()
}

// lose takes note that e's connection has closed, or that the server is closing it.
func (g *group) lose(e *endpoint, now time.Time) {
	if !e.Connected {
		return
	}
	e.main.drain(now)
	e.Connected, e.down = false, now
	if g.calling(now) {
		g.doubtAll(now) // it may have been the leader's
	}
}

// drain ends the probes on sub's connection. The calls on it go on.
func (sub *subConn) drain(now time.Time) {
	if sub.conn != nil {
		sub.conn.drain(now)
		sub.conn = nil
	}
}

// shutDown closes sub's connection once the calls on it have ended.
func (sub *subConn) shutDown(now time.Time) {
	sub.drain(now)
	go sub.sc.Shutdown() // with a member that has stopped reading, it takes seconds
}

// retire gives sub no more calls. Its connection is monitored for as long as it is in use.
func (g *group) retire(sub *subConn, now time.Time) {
	if sub.conn == nil || g.interval == 0 {
		sub.shutDown(now)
		return
	}
	sub.conn.retired = now
}

func (e *endpoint) closeSpare(now time.Time) {
	if e.spare != nil {
		e.spare.shutDown(now)
		e.spare = nil
	}
}

func (g *group) remove(e *endpoint) {
	now := time.Now()
	g.retire(e.main, now)
	e.main = nil
	e.closeSpare(now)
	if e.schemeCheck != nil {
		go e.schemeCheck.Shutdown()
	}
	g.reportRemoved(e)
}

func (g *group) reportRemoved(e *endpoint) {
	e.Removed = true
	g.setStatus(e, e.Status.Become(health.Unknown, nil, time.Now()))
}

// setStatus has the client told if s is a new state.
func (g *group) setStatus(e *endpoint, s health.Status) {
	was := e.Status.State
	e.Status = s
	if s.State != was {
		ep := e.Endpoint
		g.news = append(g.news, func() { g.pool.cfg.MemberChanged(ep, was) })
		g.broadcast()
	}
}

// trySpare opens a second connection beside a troubled one, and switches if that does
// better. A member that is only paused or slow answers on the old one first.
func (g *group) trySpare(e *endpoint, needed bool, now time.Time) {
	old := e.main.conn
	wanted := needed && old != nil && old.standing != health.Stray && old.health.NeedsSpare(g.peers(), now)
	switch {
	case !wanted:
		e.closeSpare(now)
	case e.spare != nil && e.spare.conn != nil && e.spare.conn.health.Replaces(&old.health, e.spare.conn.standing, now):
		g.retire(e.main, now)
		e.main, e.spare = e.spare, nil
		g.notify()
	case now.After(e.spareUntil):
		if now.Sub(e.spareUntil) > spareBackoff.Max {
			e.spareTries.Reset()
		}
		e.closeSpare(now)
		e.spareUntil = now.Add(e.spareTries.Next() + 2*old.health.Timeout())
		if sub, err := g.newSubConn(e); err == nil { // it fails only on a connection that is closing
			e.spare = sub
		}
	}
}

// checkScheme finds out why an endpoint that has never worked closes connections
// at once. It tries TLS in place of plain text or the reverse, through the
// caller's dialer, with no client certificate and no request.
func (g *group) checkScheme(e *endpoint) {
	if e.HasWorked || e.WrongScheme || e.schemeCheck != nil || cause.KindOf(e.Err) != cause.HungUp {
		return
	}
	e.hangUps++
	if bits.OnesCount(uint(e.hangUps)) != 1 {
		return // less and less often, while a proxy's backend stays down
	}
	other := insecure.NewCredentials()
	if !e.TLS {
		other = credentials.NewTLS(&tls.Config{RootCAs: x509.NewCertPool()}) // any certificate is answer enough
	}
	var sc gbalancer.SubConn
	sc, _ = g.connect(e, other, func(s gbalancer.SubConnState) {
		if sc != e.schemeCheck || s.ConnectivityState == connectivity.Connecting {
			return
		}
		e.WrongScheme, e.schemeCheck = !e.HasWorked && e.speaksOtherScheme(s), nil
		go sc.Shutdown()
		g.broadcast()
	})
	e.schemeCheck = sc
}

func (e *endpoint) speaksOtherScheme(s gbalancer.SubConnState) bool {
	kind := cause.KindOf(cause.Original(s.ConnectionError))
	switch {
	case s.ConnectivityState == connectivity.Ready:
		return true
	case e.TLS:
		return false // a proxy that speaks TLS may answer plain text in HTTP/1.1, which proves nothing
	default:
		return kind == cause.NotGRPC || kind.TLS() && kind != cause.NotTLS
	}
}
