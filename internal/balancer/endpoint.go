package balancer

import (
	"time"

	gbalancer "google.golang.org/grpc/balancer"
	"google.golang.org/grpc/connectivity"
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

// Each spare connection gets about twice as long as the one before to prove itself.
var spareBackoff = retry.Backoff{Min: 4 * time.Second, Max: 30 * time.Second}

// An endpoint is one address. It is guarded by balancer.mu.
type endpoint struct {
	Endpoint
	addrs   []resolver.Address
	cluster uint64    // the ID that it last showed, or zero
	down    time.Time // since when it has had no connection
	// redialAt is zero unless the next attempt to connect has been put off.
	redialAt time.Time

	// main is its connection, and is nil only once the endpoint has been removed. spare is nil
	// unless a second one is being tried.
	main, spare *subConn
	spareTries  retry.Backoff
	spareUntil  time.Time // when the current try ends, and the next may begin

	schemeCheck gbalancer.SubConn // nil unless the other kind of handshake is being tried
	hangUps     int               // counts the hang-ups that suggested a wrong scheme
}

func (b *balancer) newEndpoint(addrs []resolver.Address) (*endpoint, error) {
	now, addr := time.Now(), addrs[0].Addr
	e := &endpoint{Endpoint: Endpoint{Name: addr, Addr: addr, Since: now}, addrs: addrs, down: now, spareTries: spareBackoff}
	e.TLS, e.CustomDialer = b.creds.Info().SecurityProtocol == "tls", b.customDialer
	if b.pool != nil {
		if last := b.pool.last.Load(); last != nil {
			e.cluster = last.clusters[addr]
		}
	}
	var err error
	e.main, err = b.newSubConn(e)
	return e, err
}

// update takes gRPC's news of one of e's connections.
func (b *balancer) update(e *endpoint, sub *subConn, s gbalancer.SubConnState) {
	now := time.Now()
	switch state := s.ConnectivityState; {
	case b.ctx.Err() != nil:
		return
	case state == connectivity.Connecting:
		sub.dialing = now
		return
	case sub != e.main && sub != e.spare: // it has been retired
		sub.shutDown(now)
	case state == connectivity.Ready && sub == e.spare:
		sub.conn = b.newConn(e, sub, now)
	case state == connectivity.Ready:
		sub.conn = b.newConn(e, sub, now)
		e.Connected, e.HasWorked, e.WrongScheme, e.Err = true, true, false, nil
	case state == connectivity.TransientFailure && !sub.tryNextAddress():
		return
	case sub == e.spare:
		e.closeSpare(now) // the reviewer opens another in its own time
	case state == connectivity.TransientFailure:
		e.Err, e.FailedAt = cause.MoreTelling(e.Err, cause.Original(s.ConnectionError)), now
		b.checkScheme(e)
	case state == connectivity.Idle:
		b.lose(e, now)
		b.reconnect(e, now)
	}
	b.publish()
}

func (b *balancer) reconnect(e *endpoint, now time.Time) {
	e.Since = now
	notComingSoon := cause.ReasonOf(e.Err) == cause.UnknownHost || now.Sub(e.down) >= longDown
	if b.pool != nil && notComingSoon {
		e.redialAt = e.main.dialing.Add(slowRedial) // the reviewer dials sooner if no member serves
		return
	}
	e.main.sc().Connect()
}

// lose takes note that e's connection has closed, or that the server is closing it.
func (b *balancer) lose(e *endpoint, now time.Time) {
	if !e.Connected {
		return
	}
	e.main.drain(now)
	e.Connected, e.down = false, now
	if b.calling(now) {
		b.suspectLeader(now) // it may have been the leader's
	}
}

// retire gives sub no more calls. Its connection is monitored for as long as it is in use.
func (b *balancer) retire(sub *subConn, now time.Time) {
	if sub.conn == nil || !b.monitors() {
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

func (b *balancer) remove(e *endpoint) {
	now := time.Now()
	b.retire(e.main, now)
	e.main = nil
	e.closeExtras(now)
	b.reportRemoved(e)
}

func (e *endpoint) closeExtras(now time.Time) {
	e.closeSpare(now)
	if e.schemeCheck != nil {
		go e.schemeCheck.Shutdown()
	}
}

func (b *balancer) reportRemoved(e *endpoint) {
	e.Removed = true
	b.setReport(e, e.Report.Unwatched(time.Now()))
}

// setReport has the client told if r has a new label.
func (b *balancer) setReport(e *endpoint, r health.Report) {
	was := e.Report.Label
	e.Report = r
	if r.Label != was {
		ep := e.Endpoint
		b.callbacks = append(b.callbacks, func() { b.pool.cfg.MemberChanged(ep, was) })
		b.broadcast()
	}
}

// trySpare opens a second connection beside a troubled one, and switches if that does
// better. A member that is only paused or slow answers on the old one first.
func (b *balancer) trySpare(e *endpoint, now time.Time) {
	old := e.main.conn
	switch {
	case old == nil || !old.member.Verdict().TrySpare:
		e.closeSpare(now)
	case e.spare != nil && e.spare.conn != nil && e.spare.conn.member.Replaces(old.member):
		b.retire(e.main, now)
		e.main, e.spare = e.spare, nil
		b.wakeReviewer()
	case now.After(e.spareUntil):
		if now.Sub(e.spareUntil) > spareBackoff.Max {
			e.spareTries.Reset()
		}
		e.closeSpare(now)
		e.spareUntil = now.Add(e.spareTries.Next() + 2*health.Timeout(old.member.Verdict().RoundTrip))
		if sub, err := b.newSubConn(e); err == nil { // it fails only on a connection that is closing
			e.spare = sub
		}
	}
}
