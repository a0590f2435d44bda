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
// was paused. A Grant is both an acknowledgement and a quorum read. If the read is
// refused outright, as by a gateway, acknowledgements count alone. The ledger holds
// this rule, and has no clock. It keeps only the read that was sent last. A lease whose
// deadline is near or unknown waits for its first response as long as clientv3's does.
//
// # The schedule
//
// A lease is renewed every max(TTL/3 - 0.5 s, TTL/6, 0.5 s), counted from the last
// send, whatever has been answered. Among 1,000 leases or more, a TTL of 10 s or more is
// renewed every TTL/3. One quorum read goes out beside the renewals, for all leases. While
// an acknowledgement waits for one, it is repeated each time that a quarter of the lease's
// remaining time has passed. When a read shows a new term, what was acknowledged in an
// older one is renewed at once.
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
