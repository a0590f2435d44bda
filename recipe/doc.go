// Package recipe has the loops that programs on etcd otherwise write by hand.
//
//   - [ListWatch] and [ListWatchKey] keep a copy of a prefix, or of one key.
//   - [Register] keeps a key in etcd while the program runs.
//   - [NewResolver] gives gRPC the addresses under a prefix.
//   - [Campaign] elects a leader, and [Leaders] tells who it is.
//   - [Lock] and [TryLock] take a lock.
//   - [Once] commits a transaction or a read-modify-write exactly once.
//
// Give them a client from etcdx.New. They go through its KV, Watcher and Lease
// fields, so put a namespace on all three. With auth on, the user needs
// permission only on the keys that a recipe is given.
//
// # How they work
//
// Every key that a recipe writes for itself is on a lease of its own, and every
// write is guarded by a key's revision. So a write can be sent again, and one that
// arrives late does nothing. A write that is unanswered after 0.4 s is sent again
// beside the first, but only once etcdx.CheckQuorum has shown that the cluster
// answers, and later the larger it is. Reads and grants are left to the client,
// which races them itself.
//
// Campaign and Lock share one queue: each candidate writes a key, and watches the
// one created just before it. A leader that leaves wakes only the next in line.
//
// ListWatch reads pages at one revision, of 500 keys at first and then of up to
// 8 MB, and watches from there. Leaders and the resolver are built on it. A watch that
// fails is opened again, and only lost history calls for another listing.
//
// A silent watch proves nothing, so all readers on a client look at its latest quorum
// read, which its probes renew every 2 s. They send one only if that is older, and no
// answer in 4 s is an outage. The watch resumes after it, but the cluster may have been
// restored meanwhile and have passed the same revisions again. So each reader compares
// the number of its keys and the newest of them with etcd's. If the raft term has
// changed, as it does when members restart, it also scans the keys' revisions, page by
// page. A copy of up to 1 MB is also scanned if the store has only moved past it. The
// reader lists again only if they differ. A watch that gets no stream for 4 s is an
// outage too.
//
// grpc-proxy's watches can go dead or skip events, and show no progress. There, and
// with a watcher that is not etcdx's, a reader makes the same comparison every 4 s
// while the store changes. A client with over 40 readers makes ten a second at most,
// and scans are 10 s apart for each MB of the copy.
//
// Such checks are etcdx.IsProbe. One that fails or is refused ends no recipe.
//
// A Once's receipt is a key that exists before a transaction is sent. An attempt
// writes only if the receipt is unchanged, and overwrites it with which branch ran.
// So one attempt applies at most, and the others read the outcome.
//
// # What they cost
//
// A ListWatch reader costs one watch. After an outage it has etcd count its range and
// read one key. A scan loads no values on etcd 3.7, and about 1 MB at a time on older
// servers. A registration costs one lease and one watch. A term costs one lease and two
// watches at most. With nobody ahead it takes two round trips, and one more to resign.
//
// A commit takes one round trip, and so does each conflict in an Update. There are as
// many receipts as there have been commits at the same time: a new one takes one more
// round trip, and the first takes three. Anything but a Get in the otherwise branch
// makes a nested transaction, which costs more.
package recipe
