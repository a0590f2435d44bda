package main

import (
	"time"

	"github.com/etcdx/etcdx/integration/internal/cluster"
)

// targets say how soon after the outage etcdx must have calls and watches working.
type targets struct{ calls, watch time.Duration }

var (
	// goneTargets are for a member that is dead, frozen or cut off.
	goneTargets = targets{calls: 3 * time.Second, watch: 3 * time.Second}
	// stuckTargets are for a member that still answers, and believes in its leader.
	stuckTargets = targets{calls: 4 * time.Second, watch: 5 * time.Second}
)

// These hold in every run of every fault, and no read may fail nor lease be lost.
const (
	mostFailedWrites = 8
	// longestLag is how long a call that succeeds may take, not counting the outage.
	longestLag = 500 * time.Millisecond
)

// usualFailedWrites holds in the median run.
const usualFailedWrites = 4

type fault struct {
	name    string
	cause   func(*cluster.Member) error
	leader  bool
	fsync   bool
	targets targets
	// noRenewals marks a fault under which etcd renews no lease, whoever asks.
	noRenewals bool
}

var faults = []fault{
	{name: "killed leader", cause: always((*cluster.Member).Kill), leader: true, targets: goneTargets},
	{name: "killed follower", cause: always((*cluster.Member).Kill), targets: goneTargets},
	{name: "frozen leader", cause: always((*cluster.Member).Freeze), leader: true, targets: goneTargets},
	{name: "frozen follower", cause: always((*cluster.Member).Freeze), targets: goneTargets},
	{name: "isolated leader", cause: always((*cluster.Member).Isolate), leader: true, targets: goneTargets},
	{name: "isolated follower", cause: always((*cluster.Member).Isolate), targets: goneTargets},
	{name: "leader's disk hangs", cause: (*cluster.Member).HangDisk, leader: true, fsync: true, targets: stuckTargets},
	{name: "follower's disk hangs", cause: (*cluster.Member).HangDisk, fsync: true, targets: stuckTargets},
	{name: "leader's backend locked", cause: (*cluster.Member).LockBackend, leader: true, targets: stuckTargets, noRenewals: true},
	{name: "follower's backend locked", cause: (*cluster.Member).LockBackend, targets: stuckTargets},
}

func always(cause func(*cluster.Member)) func(*cluster.Member) error {
	return func(m *cluster.Member) error {
		cause(m)
		return nil
	}
}
