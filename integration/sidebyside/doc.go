// Package sidebyside tests that etcdx is never worse than clientv3.
//
// Both clients run the same workload at the same time, each over links of its own
// that suffer the same seeded random impairments. The test fails when etcdx loses
// a call, an event or a lease that clientv3 keeps. What either may lose by chance
// is left out of the comparison:
//
//   - The clients are on different members, so every link suffers each impairment,
//     and a call is timed against clientv3's slowest, not against its twin.
//   - A write that meets a reset or an election may fail with its outcome unknown.
//   - A member so overloaded that it keeps both clients waiting times out the calls
//     of either.
//   - The leases are at different points of their renewal cycles, and etcdx closes
//     a channel earlier on purpose. So they count only in a round whose outages
//     were short enough for a lease at any point, as timed by clientv3's reads.
//
// The short run needs ETCDX_TEST_LONG=1. For a long one:
//
//	go test -race ./integration/sidebyside -v -duration 4m -seed 2
//
// A seed repeats the impairments and the workload, though not their timing.
package sidebyside
