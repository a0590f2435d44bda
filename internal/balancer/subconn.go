package balancer

import (
	"time"

	gbalancer "google.golang.org/grpc/balancer"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/resolver"
)

// A subConn reconnects whenever its connection has closed.
type subConn struct {
	// scs has a SubConn for each address, of which there are several only behind an HTTP
	// proxy. They take turns, and all but the current one are idle.
	scs     []gbalancer.SubConn
	current int
	creds   meteredCreds
	dialing time.Time // when the latest attempt to connect began
	conn    *Conn     // nil while it is not connected
}

func (sub *subConn) sc() gbalancer.SubConn { return sub.scs[sub.current] }

func (b *balancer) newSubConn(e *endpoint) (*subConn, error) {
	sub := &subConn{dialing: time.Now()}
	sub.creds.TransportCredentials = b.creds
	for i, addr := range e.addrs {
		sc, err := b.prepare(addr, &sub.creds, func(s gbalancer.SubConnState) {
			if i == sub.current {
				b.update(e, sub, s)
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

// prepare returns an idle SubConn, whose listener runs under b.mu.
func (b *balancer) prepare(addr resolver.Address, creds credentials.TransportCredentials, listener func(gbalancer.SubConnState)) (gbalancer.SubConn, error) {
	//nolint:staticcheck // CredsBundle has no successor, and NewSubConn is marked only because it is to take one address.
	return b.cc.NewSubConn([]resolver.Address{addr}, gbalancer.NewSubConnOptions{
		CredsBundle:   bundle{creds},
		StateListener: func(s gbalancer.SubConnState) { b.withLock(func() { listener(s) }) },
	})
}

// tryNextAddress moves to the next address after a failure to connect, and reports whether all
// have now failed. If gRPC is still backing off from that address, Connect does nothing, and the
// address is dialed once gRPC reports it idle.
func (sub *subConn) tryNextAddress() (allFailed bool) {
	if len(sub.scs) > 1 {
		sub.current = (sub.current + 1) % len(sub.scs)
		sub.sc().Connect()
	}
	return sub.current == 0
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
