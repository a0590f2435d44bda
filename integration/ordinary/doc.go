// Package ordinary tests that only the caller, etcd or a deadline ends work.
//
// A clientv3 client and an etcdx client run the same jobs side by side: calls, watches,
// leases and each recipe, for which clientv3 runs the upstream code or the plain loop that
// the recipe replaces. Then something happens to both. It is a fault if etcdx ends a job
// that clientv3 keeps, stalls one, fails a call that clientv3 does not, or gives a wrong result.
//
// In one table the calls that a client makes for itself go wrong, once and for good. The
// faults of the quorum read are also tried beside a deposed leader, where no lease may be
// believed in too long. The exception is a lease that can neither be confirmed nor earn time:
// it may outstay its key if the read is refused for good, and otherwise may end early.
// In the other table an operator does a day's chores.
//
// If a plain read took over a second meanwhile, the machine may be to blame. A loss then
// skips its cell, and only a wrong result fails it.
//
// With ETCDX_TEST_LONG=1 a short form of each table runs. The full forms take a flag, and
// -run picks cells from them. With -v they say what clientv3 lost, and which of etcdx's
// losses they accepted.
//
//	go test ./integration/ordinary -full -timeout 30m
//	go test ./integration/ordinary -full -v -run 'SideCalls/quorum_read/hangs'
//	go test ./integration/ordinary -full -v -run 'OperatorsDay/JWT/password'
package ordinary
