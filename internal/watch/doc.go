// Package watch is a clientv3.Watcher that resumes its watches without losing or
// repeating an event. It speaks to the server itself, because clientv3's watcher moves
// its resume point on any progress reply, resumes an eventless watch one revision early,
// and drops its last events and error if the reader is 250 ms late. No wrapper can see that.
//
// A watcher has a group for each kind of context metadata. The group runs on a
// stream.Supervisor, and has a feed for each open stream. Its set of watches and the
// session of each stream hold the protocol, and know neither network nor clock. A mailbox
// serves each reader.
//
// # Resuming
//
// A watch resumes after its last event. On a quiet key that revision is soon compacted,
// so each stream asks for progress every 4.5 s, and every 1.5 s during a move or while a
// reader waits for it. A reply moves the resume point only if the member's Status shows
// 3.4.25, 3.5.8 or later, and the reply cannot answer a request from before the watch was
// created. Older servers let any reply overtake events.
//
// A stream that resumes watches starts with a ping: a create on an empty range at the key
// "etcdx", whose refusal tells a member from a proxy. A member is sent up to 1,000 creates
// at once, with IDs chosen here. A proxy is sent one at a time, after a read has shown that
// the revision is not compacted. If that read fails, the watch resumes all the same.
//
// After a response above the size limit, the watches resume with fragments until they have
// caught up.
//
// # Moving
//
// The new stream opens beside the old one, and each event is delivered from whichever has
// it first. A watch that the new stream refuses, or finds compacted, stays where it is.
//
// Behind a gateway the client's probes say nothing of a stream's member. So a stream is
// also doubted if it has not reached, within 3 s, a revision that a probe has read. That
// wait doubles with each move, up to five minutes, until a stream has kept up for 30 s. A
// stream that stays behind for 30 s is closed even if a watch could not leave it.
//
// # Rollbacks
//
// A restore ends a member's streams. So each new stream reads at the newest revision that a
// watch had reached, and a linearizable read that finds it in the future proves a rollback.
// So does a raft index that has not kept up with the revision: see milestone. A stream to
// grpc-proxy outlives a restore, and repeats the check every 10 s.
package watch
