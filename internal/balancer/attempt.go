package balancer

import (
	"context"
	"sync/atomic"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	gbalancer "google.golang.org/grpc/balancer"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/etcdx/etcdx/internal/errclass"
	"github.com/etcdx/etcdx/internal/health"
)

// A Route says what one attempt needs from the picker.
type Route struct {
	// Only is the one connection that may take it.
	Only *Conn
	// Avoid is a connection to pass over, if another is of any use.
	Avoid *Conn
	// Stream, if set, is advised for as long as the attempt lasts.
	Stream Movable
	Kind   Kind
	// Serializable is set for a read that takes no quorum, and that a learner can serve.
	Serializable bool
	// RequireLeader adds the metadata of clientv3.WithRequireLeader. It is added
	// after all interceptors, so that a call which one of them makes lacks it.
	RequireLeader bool
	// AwaitLeader holds it for as long as the members say that they have no
	// leader. A probe brings news of one at once, so there is no need to poll.
	AwaitLeader bool
	// Identified makes the attempt wait until a new connection has named its cluster. It is set
	// if a reply from another cluster could not be discarded and the call repeated, or if the
	// call's token could hang on a restored member.
	Identified bool
	// Anonymous leaves out the client's token.
	Anonymous bool
}

// An attempt is the record of one pass of a call through the program's interceptors and the
// picker. As a rule it sends one request. An interceptor may make that none, or several.
type attempt struct {
	route Route
	began stamp                 // the limits on holding it count from here
	timer atomic.Pointer[Timer] // nil unless one is watching it

	blockedIn   atomic.Pointer[balancer] // nil unless the picker is holding it, or held it last
	conn        atomic.Pointer[Conn]     // nil until it has been picked
	pickedAt    stamp
	addedLeader atomic.Bool

	// These are from gRPC's reports, which only an attempt with a Timer gets. They are guarded
	// by the Timer's lock, and can be read once it has stopped.
	succeeded     bool
	serverTimeout bool
	failures      []error
}

// Steer starts a new attempt. The caller has claimed the call.
func (a *attempt) Steer(route Route, began time.Time) {
	a.route = route
	a.began.store(began)
	if a.Blocked() || a.Conn() != nil {
		a.blockedIn.Store(nil)
		a.conn.Store(nil)
		a.addedLeader.Store(false)
		a.succeeded, a.serverTimeout, a.failures = false, false, nil
	}
}

func (a *attempt) picked(conn *Conn, now time.Time) {
	if a.Blocked() {
		a.blockedIn.Store(nil)
	}
	a.pickedAt.store(now)
	a.conn.Store(conn)
}

// Conn returns the connection that got the attempt, or nil.
func (a *attempt) Conn() *Conn { return a.conn.Load() }

// PickedAt returns a time just before the latest request was sent, or zero.
func (a *attempt) PickedAt() time.Time { return a.pickedAt.load() }

// AddedLeader reports whether the picker made the attempt require a leader, because it could
// not tell that its member has one.
func (a *attempt) AddedLeader() bool { return a.addedLeader.Load() }

// Blocked reports whether the attempt was left waiting in the picker.
func (a *attempt) Blocked() bool { return a.blockedIn.Load() != nil }

// BlockedBy returns the endpoints that the attempt waited for, or nil.
func (a *attempt) BlockedBy() []Endpoint {
	eps, _ := a.blockedIn.Load().describe()
	return eps
}

// Requests returns how the attempt's requests ended, before any interceptor saw that.
func (a *attempt) Requests() (anySucceeded bool, failures []error) { return a.succeeded, a.failures }

// ServerTimeout reports whether the attempt ended with a bare "deadline exceeded" that came
// from the server, and not from a context or an interceptor.
func (a *attempt) ServerTimeout() bool { return a.serverTimeout }

func (a *attempt) requestEnded(info gbalancer.DoneInfo) {
	if info.Err == nil {
		a.succeeded = true
		return
	}
	a.failures = append(a.failures, info.Err)
	st := status.Convert(info.Err)
	bareTimeout := st.Code() == codes.DeadlineExceeded && st.Message() == context.DeadlineExceeded.Error()
	a.serverTimeout = bareTimeout && info.BytesReceived
}

// The rest of this file makes each attempt evidence about its member.

// Delivered notes that a whole message has arrived.
func (a *attempt) Delivered() {
	if conn := a.Conn(); conn != nil {
		conn.meter.delivered.Store(conn.meter.received.Load())
	}
}

// monitored returns the attempt's connection, or nil if the attempt is not to count as evidence
// about its member. An attempt that is pinned to one connection does not count: as a rule it is
// a probe, whose result is reported separately.
func (a *attempt) monitored() *Conn {
	if conn := a.Conn(); conn != nil && conn.balancer.monitors() && a.route.Only == nil {
		return conn
	}
	return nil
}

// Heard is Delivered for a message with this header.
func (a *attempt) Heard(h health.Header) {
	a.Delivered()
	if conn := a.monitored(); conn != nil {
		conn.hear(h)
	}
}

// Answered is Heard for the success of a unary call. One that took a quorum shows that the
// member is healthy, and spares it a probe.
func (a *attempt) Answered(h health.Header, tookQuorum bool) {
	a.Heard(h)
	conn := a.monitored()
	if conn == nil {
		return
	}
	sent, now := a.PickedAt(), time.Now()
	took := now.Sub(sent)
	conn.paces[a.route.sort()].add(took, now)
	if tookQuorum {
		conn.proved.advance(sent)
		conn.proofTook.Store(int64(max(took, 1)))
		if took > health.Timeout(0) {
			conn.slowProofAt.store(now)
		}
	}
	// Leave a call that waited for an election out of the usual time. It would lengthen the
	// timeout of the next call, and so delay failover if that one goes to the failed leader.
	metElection := conn.identity.Load().NewTermAt.After(sent)
	if limit := traitsOf[a.route.Kind].maxUsual; limit > 0 && !metElection {
		conn.balancer.pool.usual[a.route.Kind].add(min(took, limit), now)
	}
}

// Doubt has the member of a stream probed.
func (a *attempt) Doubt() {
	if conn := a.monitored(); conn != nil {
		conn.balancer.withLock(func() { conn.member.CallFailed(time.Now()) })
	}
}

// failedOn tells conn's member and pace of a request that has failed. An ordinary error, such as
// a denied permission, says nothing of the member and is ignored. A new error that shows a bad
// member needs a case here, so that the member is probed.
func (a *attempt) failedOn(conn *Conn, err error) {
	sent, now, v := a.PickedAt(), time.Now(), errclass.Inspect(err)
	// A proxy that fails in the member's place does not use etcd's words.
	proxyFailed := v.ServerText() == "" && (v.Code == codes.Unavailable || v.Code == codes.Internal)
	switch {
	case errclass.Is(err, rpctypes.ErrNoLeader):
		conn.balancer.withLock(func() { conn.member.CallRefused(errclass.Sentinel(err), now) })
	case proxyFailed, v.Class == errclass.LeaderChange:
		conn.balancer.withLock(func() { conn.member.CallFailed(now) })
	case v.Class == errclass.DeadlineExceeded && !conn.proved.load().After(sent):
		conn.balancer.mu.Lock()
		defer conn.balancer.mu.Unlock()
		if review := conn.member.CallMissed(sent, now); review {
			conn.balancer.wakeReviewer()
		}
	}
	switch v.Class {
	case errclass.Unavailable, errclass.LeaderChange, errclass.DeadlineExceeded:
		conn.paces[a.route.sort()].add(max(now.Sub(sent), failureTime), now)
	}
}
