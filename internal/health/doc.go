// Package health decides which members are fit for calls. It has no network, clock or
// lock: package balancer tells it what has happened, and when, and acts on its verdicts.
//
// Each connection has a [Member], whose record only this package can read or write.
// Observations go in through the methods in observe.go. [Review] then compares the
// members, and gives each a [Verdict], of which the chief part is its [State].
//
// A member proves its health by completing a request that takes a quorum. The program's
// writes and linearizable reads do that, so a member is probed only when they leave doubt,
// or when it carries a stream. Three words describe a member that may be bad:
//
//   - It is in doubt while a proof is wanted that is newer than the one it has. A call
//     that is late, fails or misses its deadline has that effect.
//   - It is troubled if it refuses a probe, or if a probe is overdue.
//   - It is behind if it is troubled, and an untroubled peer has since proved a quorum.
//     Only then does work leave it. So nothing moves when it is the link, the client or
//     the whole cluster that is slow. Keep-alive streams stay even then, on a leader that
//     is only backlogged.
//
// # One failover
//
// A, B and C are 1 ms away, so their timeout is 102 ms. A leads, and freezes.
//
//	   0 ms  A Put and a Get go to A.
//	 102 ms  The Put is late, which puts all members in doubt. Each is probed, and
//	         new writes are held.
//	 204 ms  All probes are overdue, since B and C wait for A. Each member is sent
//	         a gRPC health check. B and C answer theirs, so they are Stuck: the link
//	         works and the quorum is gone. Writes stay held. A is Silent.
//	1300 ms  B is elected. The probes of B and C are repeated, and succeed. The held
//	         writes go out. A is now behind, so the Get is copied to B or C.
//	1600 ms  A has been behind for 300 ms, so its streams are told to move.
//	3204 ms  A has been troubled for 3 s, and a second connection to it is tried.
//
// The Put stays on A until its deadline, because it may have been applied.
//
// # A new kind of bad member
//
// If a probe's error tells it, have outcomeOf in package sidecall return [Failed] for that
// error. If calls meet the error too, have failedOn in package balancer call
// [Member.CallFailed], or no probe may be sent. If it shows in timing, extend Member.trouble.
// Routing, failover and the report follow from being troubled.
package health
