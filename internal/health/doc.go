// Package health decides which members are fit for calls. It is a set of pure
// functions of each connection's [Member] record and the time: it has no network,
// clock or lock. Package balancer keeps the records, and acts on the answers.
//
// A member is healthy when it completes a quorum read. A write or a linearizable
// Get shows that, and so does a probe. Three words describe one that may not be:
//
//   - It is in doubt while a proof is wanted that is newer than the one it has.
//   - It is troubled if it refuses a probe, or if a probe is overdue.
//   - It is behind if it is troubled, and an untroubled peer has since proved a
//     quorum. Work leaves it then. So nothing moves when it is the link, the client
//     or the whole cluster that is slow. After 3 s of total silence it is enough
//     that a peer answers, even to say that it has no leader.
//
// # One failover
//
// A, B and C are 1 ms away, so their timeout is 102 ms. A leads, and freezes.
//
//	   0 ms  A Put and a Get go to A.
//	 102 ms  The Put is late, which puts all members in doubt. Each is probed, and
//	         new writes are held.
//	 204 ms  All probes are overdue, since B and C wait for A. Each member is sent
//	         a gRPC health check. B and C answer theirs, so the link works and the
//	         quorum is gone: writes stay held. Nobody is behind.
//	1300 ms  B is elected. The probes of B and C are repeated, and succeed. The held
//	         writes go out. A is now behind, so the Get is copied to B or C.
//	1301 ms  The new term has B and C asked for their status. Writes go to B.
//	1600 ms  A has been behind for 300 ms, so its streams are told to move.
//	3204 ms  A has been troubled for 3 s, and a second connection to it is tried.
//
// The Put stays on A until its deadline, because it may have been applied.
//
// # Where a call goes
//
// As a rule, calls use the members of the best [Rank] there is. Among those, one is
// near if its quorum read takes at most 15 ms longer than the quickest. That time
// includes a follower's trip to the leader, so it predicts a call's own.
//
// # A new kind of bad member
//
// If a probe can tell it, add an [Outcome], have transport's outcomeOf return it,
// and list it in Outcome.refuses. If it shows in timing, extend Member.trouble.
// Routing and failover follow from being troubled. Status.Connected says how it is
// reported, and Member.NextProbe how often it is probed.
package health
