// Package lease keeps leases alive, and tells their holders before one can expire.
// It has the deadline and the schedule. Streams are a stream.Supervisor's concern,
// and members and tokens its Opener's.
//
// # The deadline
//
// Renewals do not go through raft. An acknowledgement in term T shows only that a
// leader of T or later restarted the lease's TTL, at some time after the renewal was
// sent. That leader may have been deposed already, and its successor knows nothing of
// the renewal. But every leader restarts all TTLs when it applies its first entry, and
// a quorum read that is answered in term T or earlier shows that no later leader had
// done so when the read was sent. So whichever leader comes to free the lease counts
// its TTL from after the renewal was sent, or from after the read was:
//
//	deadline = min(renewal sent, read sent) + TTL - 50 ms
//
// It makes no difference which of the two came first, how long elections take, or who
// was paused. A Grant is both an acknowledgement and a quorum read. Where reads are
// refused for good, as by a gateway, acknowledgements count alone. The ledger holds
// this rule, and has no clock. A lease whose deadline is near or unknown waits for its
// first response as long as clientv3's does.
//
// # Earned time
//
// A quorum read waits for its member to apply what is committed. From etcd 3.7 on, a
// renewal at the leader does not, so that leases outlive an overload. To keep that, the
// read's time in the rule above moves forward while its leader is seen to be running:
// two acknowledgements in a row in the read's term, within 1 s from the first send to
// the second arrival, earn the time between them. Nothing is earned once a read has
// failed. While a lease awaits a read with under half of its TTL left, some lease is
// renewed every 250 ms.
//
// Say that the leader loses its quorum at time t, and the election timeout is E. Before t
// it cannot earn more time than passes. After t it steps down within 2E of running, and a
// pause earns nothing, so the read's time never passes t + 2E. Its successor is elected
// no sooner than t + E, and adds E to every lease. So that TTL runs from t + 2E at the
// earliest, whatever E is.
//
// The argument needs a leader that cannot run, as when its disk hangs, to acknowledge
// nothing. etcd checks that from 3.5.13 on (ensureLeadership), and a member that is older
// or of unknown version earns no time. The argument fails, by no more than is earned, if
//
//   - a cut-off leader pauses for under 1 s at a time, which passes for running;
//   - a leader is cut off in the instant in which it hands over, which takes no E;
//   - a follower that still names the old term forwards renewals to the new leader.
//
// # The schedule
//
// A lease is renewed every max(TTL/3 - 0.5 s, TTL/6, 0.5 s), counted from the last
// send, whatever has been answered. Among 1,000 leases or more, a TTL of 10 s or more is
// renewed every TTL/3. A lease whose round trip is slow is renewed sooner, and a renewal
// that is still unanswered is repeated once, for grpc-proxy's sake. No such extra renewal is
// sent while a stream has 64 unanswered, or two for each lease. To earn time it may have three.
//
// The client's probes make a quorum read every 2 s. A lease that is renewed no more often
// than that relies on those. Otherwise one read goes out beside the renewals, for all
// leases. While an acknowledgement waits for one, it is repeated each time that a quarter
// of the lease's remaining time has passed. When a read shows a new term, what was
// acknowledged in an older one is renewed at once.
//
// A server works through a stream's renewals one at a time. If it has 64 of them still
// to answer, and a quorum read has overtaken a lease's renewal, then it is the server
// that is slow and not the link, and that lease's next renewal waits for the answer.
//
// A follower waits up to 7 s for a frozen leader, even after the election, while a new
// stream succeeds at once. So when a stream is silent for TTL/3 + 0.6 s, further streams
// try one renewal each, and the first to be answered takes over. A new term cuts that
// wait short, and an answer in a term that is known to be over counts as silence.
package lease
