// Package sidebyside tests that etcdx is never worse than clientv3.
//
// Both kinds of client run the same workload at the same time, each over links of
// its own that suffer the same seeded random impairments, and on one cluster that may
// pause or lose its quorum. The test fails when etcdx loses a call, an event or a
// lease that clientv3 keeps, or sends many more requests. What either may lose by
// chance is left out of the comparison:
//
//   - The clients are on different members, so every link suffers each impairment,
//     and a call is timed against clientv3's slowest, not against its twin.
//   - A write that meets a reset or an election may fail with its outcome unknown.
//   - A member so overloaded that it keeps both clients waiting times out the calls
//     of either.
//
// etcdx closes a lease's channel on purpose when no member has proved a quorum for
// about two thirds of the TTL. So reads through clientv3 bear witness, and each lease
// that only etcdx loses must have met such an outage, or a link so clogged that it held
// up a call of clientv3's for as long. Through grpc-proxy it is a third of the TTL.
//
// A second clientv3 runs the workload too, as the measure of noise. Beside its busy
// clients, each side has one with short deadlines, one that calls occasionally, and one
// that only writes. The test compares figures for each. A figure is worse if it exceeds
// both of clientv3's by more than the noise between those, and by an allowance:
//
//   - failed calls: two
//   - the time of calls: 15%, and 1 ms a call
//   - logins: a quarter, and one for each client
//   - requests: a tenth, and the probes that docs/health.md gives
//   - the calls that each member receives, if all are equally far and well: 60%, and two
//
// The last two leave out the busy clients. A round with a worse figure is played again,
// and the test fails if the same figure is worse three times. So a busy machine makes the
// test less sharp. With -figures it logs them all.
//
// The short run needs ETCDX_TEST_LONG=1. For long ones:
//
//	go test -race ./integration/sidebyside -v -duration 4m -seed 2
//	go test ./integration/sidebyside -v -duration 1m -election-timeout 500ms
//	go test ./integration/sidebyside -v -duration 1m -election-timeout 5s
//	go test ./integration/sidebyside -v -duration 1m -grpc-proxy
//	go test ./integration/sidebyside -v -duration 20s -starve 10
//
// A seed repeats the impairments and the workload, though not their timing. The links
// are relayed by this process, so they starve with the clients.
package sidebyside
