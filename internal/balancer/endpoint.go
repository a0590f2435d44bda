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

// gRPC logs a warning for each attempt to connect that fails. So while other members serve,
// an endpoint that is not about to come back is redialed only every slowRedial. That is one
// whose name does not resolve, or that has been down for longDown.
const (
	slowRedial = 20 * time.Second
	longDown   = time.Minute
)

// Each try of a second connection has about twice as long as the one before.
var spareBackoff = retry.Backoff{Min: 4 * time.Second, Max: 30 * time.Second}

// An endpoint is one address. It is guarded by group.mu.
type endpoint struct {
	Endpoint
	addrs   []resolver.Address
	cluster uint64    // the ID that it last showed, or zero
	down    time.Time // since when it has had no connection
	// redialAt is zero unless the next attempt to connect has been put off.
	redialAt time.Time

	// main is its connection, and spare a second one that is being tried.
	main, spare *subConn
	spareTries  retry.Backoff
	spareUntil  time.Time // when the current try ends, and the next may begin

	// schemeCheck is the other kind of handshake, while that is being tried.
	schemeCheck gbalancer.SubConn
	hangUps     int
}

// A subConn reconnects whenever its connection has closed.
type subConn struct {
	// scs has a SubConn for each address, of which there are several only behind an HTTP
	// proxy. They take turns, and all but the current one are idle.
	scs     []gbalancer.SubConn
	current int
	creds   meteredCreds
	dialing time.Time
	conn    *Conn // nil while it is not connected
}

func (g *group) newEndpoint(addrs []resolver.Address) (*endpoint, error) {
	now, addr := time.Now(), addrs[0].Addr
	e := &endpoint{Endpoint: Endpoint{Name: addr, Addr: addr, Since: now}, addrs: addrs, down: now, spareTries: spareBackoff}
	e.TLS, e.CustomDialer = g.creds.Info().SecurityProtocol == "tls", g.customDialer
	if g.pool != nil {
		if last := g.pool.last.Load(); last != nil {
			e.cluster = last.clusters[addr]
		}
	}
	var err error
	e.main, err = g.newSubConn(e)
	return e, err
}

func (sub *subConn) sc() gbalancer.SubConn { return sub.scs[sub.current] }

func (g *group) newSubConn(e *endpoint) (*subConn, error) {
	sub := &subConn{dialing: time.Now()}
	sub.creds.TransportCredentials = g.creds
	for i, addr := range e.addrs {
		sc, err := g.prepare(addr, &sub.creds, func(s gbalancer.SubConnState) {
			if i == sub.current {
				g.update(e, sub, s)
			}
		})
		if err != nil {
			return nil, err
		}
		sub.scs = append(sub.scs, sc)
	}
	sub.sc().Connect()
	return sub, nil
}

// prepare returns an idle SubConn, whose listener runs under g.mu.
func (g *group) prepare(addr resolver.Address, creds credentials.TransportCredentials, listener func(gbalancer.SubConnState)) (gbalancer.SubConn, error) {
	return g.cc.NewSubConn([]resolver.Address{addr}, gbalancer.NewSubConnOptions{
		CredsBundle:   bundle{creds}, //nolint:staticcheck // It has no successor.
		StateListener: func(s gbalancer.SubConnState) { g.withLock(func() { listener(s) }) },
	})
}

// tryNextAddress follows a failure to connect, and reports whether all have now failed. An
// address that gRPC is still backing off from is dialed when it says that it is idle.
func (sub *subConn) tryNextAddress() (allFailed bool) {
	if len(sub.scs) > 1 {
		sub.current = (sub.current + 1) % len(sub.scs)
		sub.sc().Connect()
	}
	return sub.current == 0
}

func (g *group) update(e *endpoint, sub *subConn, s gbalancer.SubConnState) {
	now := time.Now()
	switch state := s.ConnectivityState; {
	case g.ctx.Err() != nil:
		return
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
	case state == connectivity.TransientFailure && !sub.tryNextAddress():
		return
	case sub == e.spare:
		e.closeSpare(now) // the reviewer opens another in its own time
	case state == connectivity.TransientFailure:
		e.Err, e.FailedAt = cause.MoreTelling(e.Err, cause.Original(s.ConnectionError)), now
		g.checkScheme(e)
	case state == connectivity.Idle:
		g.lose(e, now)
		g.reconnect(e, now)
	}
	g.publish()
}

func (g *group) reconnect(e *endpoint, now time.Time) {
	e.Since = now
	notComingSoon := cause.KindOf(e.Err) == cause.UnknownHost || now.Sub(e.down) >= longDown
	if g.pool != nil && notComingSoon {
		e.redialAt = e.main.dialing.Add(slowRedial) // the reviewer dials sooner if no member serves
		return
	}
	e.main.sc().Connect()
}

// lose takes note that e's connection has closed, or that the server is closing it.
func (g *group) lose(e *endpoint, now time.Time) {
	if !e.Connected {
		return
	}
	e.main.drain(now)
	e.Connected, e.down = false, now
	if g.calling(now) {
		g.suspectLeader(now) // it may have been the leader's
	}
}

// drain ends the probes on sub's connection. The calls on it go on.
func (sub *subConn) drain(now time.Time) {
	if sub.conn != nil {
		sub.conn.stop()
		sub.conn.member.Closing(now)
		sub.conn = nil
	}
}

// shutDown closes sub's connection once the calls on it have ended.
func (sub *subConn) shutDown(now time.Time) {
	sub.drain(now)
	for _, sc := range sub.scs {
		go sc.Shutdown() // with a member that has stopped reading, it takes seconds
	}
}

// retire gives sub no more calls. Its connection is monitored for as long as it is in use.
func (g *group) retire(sub *subConn, now time.Time) {
	if sub.conn == nil || !g.monitors() {
		sub.shutDown(now)
		return
	}
	sub.conn.retiredAt = now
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
	e.closeExtras(now)
	g.reportRemoved(e)
}

func (e *endpoint) closeExtras(now time.Time) {
	e.closeSpare(now)
	if e.schemeCheck != nil {
		go e.schemeCheck.Shutdown()
	}
}

func (g *group) reportRemoved(e *endpoint) {
	e.Removed = true
	g.setReport(e, e.Report.Unwatched(time.Now()))
}

// setReport has the client told if r has a new label.
func (g *group) setReport(e *endpoint, r health.Report) {
	was := e.Report.Label
	e.Report = r
	if r.Label != was {
		ep := e.Endpoint
		g.callbacks = append(g.callbacks, func() { g.pool.cfg.MemberChanged(ep, was) })
		g.broadcast()
	}
}

// trySpare opens a second connection beside a troubled one, and switches if that does
// better. A member that is only paused or slow answers on the old one first.
func (g *group) trySpare(e *endpoint, now time.Time) {
	old := e.main.conn
	switch {
	case old == nil || !old.member.Verdict().TrySpare:
		e.closeSpare(now)
	case e.spare != nil && e.spare.conn != nil && e.spare.conn.member.Replaces(old.member):
		g.retire(e.main, now)
		e.main, e.spare = e.spare, nil
		g.wakeReviewer()
	case now.After(e.spareUntil):
		if now.Sub(e.spareUntil) > spareBackoff.Max {
			e.spareTries.Reset()
		}
		e.closeSpare(now)
		e.spareUntil = now.Add(e.spareTries.Next() + 2*health.Timeout(old.member.Verdict().RoundTrip))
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
	done := false
	sc, err := g.prepare(e.addrs[e.main.current], other, func(s gbalancer.SubConnState) {
		if done || s.ConnectivityState == connectivity.Connecting {
			return
		}
		done = true
		go e.schemeCheck.Shutdown()
		e.WrongScheme, e.schemeCheck = !e.HasWorked && e.speaksOtherScheme(s), nil
		g.broadcast()
	})
	if err == nil { // it fails only on a connection that is closing
		e.schemeCheck = sc
		sc.Connect()
	}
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
