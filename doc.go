// Package etcdx is a drop-in replacement for clientv3.New. It returns a real
// *clientv3.Client whose errors say what happened, and whose calls, watches and
// leases keep working for as long as a quorum is reachable.
//
// # Differences from clientv3
//
//  1. Server errors carry a gRPC status, so err == rpctypes.ErrCompacted is
//     false. Use errors.Is and errors.As.
//  2. A deadline that passed with no connection is a [*DialError], so
//     err == context.DeadlineExceeded needs errors.Is there too.
//     [WithPlainErrors] undoes these two.
//  3. With Config.DialTimeout set, [New] waits for a connection.
//     [WithLazyDial] undoes this.
//  4. A watch or keep-alive under clientv3.WithRequireLeader rides out an
//     election, and moves to a member that has a leader.
//  5. The client probes its members, passes over one that is clearly slower,
//     repeats a read that waits on a bad member, and holds a write while there
//     is no quorum. Interceptors see the probes.
//     [WithHealthInterval] with zero undoes this.
//  6. A watch or lease ends with [ErrClusterChanged] when its cluster has been
//     replaced, and so does a watch when its history has been rolled back.
//  7. A KeepAlive channel closes before the lease can expire, which is earlier
//     than clientv3's.
//  8. A member that is down is redialed at least every 2 s. While others
//     serve, that slows to every 20 s if it stays down or its name is unknown.
//  9. Auto-sync adopts only endpoints that work.
//
// # Handling an error
//
// [Classify] sorts any error from any etcd client into a [Class], and
// [StatusOf] gives its gRPC status. Before repeating a write, ask
// [MaybeApplied]; in an interceptor, ask [SafeToRetry].
//
// # Finding out why there is no connection
//
// A [DialError] has each endpoint's own cause. [Diagnose] checks each endpoint
// further, as far as its leader and a login.
//
// # Monitoring
//
// [CheckQuorum] is a readiness check, and [Members] gives each member's state.
// [WithObserver] reports what happens in the client, and [IsProbe] keeps the
// client's own calls out of metrics.
//
// # Watching
//
// A watch delivers every event once and in order, until its context ends, the
// client closes, or it reports why it cannot go on. [OpenWatch] returns an
// error if a watch cannot start.
//
// # Holding a lease
//
// A KeepAlive channel closes before its lease can expire. [LeaseContext] turns
// that into a context, with a cause.
//
// Package recipe has a cache, a registration, an election, a lock, a gRPC
// resolver, and writes that can safely be sent again.
package etcdx
