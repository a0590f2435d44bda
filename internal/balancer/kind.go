package balancer

import (
	"sync/atomic"
	"time"
)

// Kind says what a call needs from its member.
type Kind uint8

// The kinds.
const (
	// Plain takes turns among the members, and stays where it went.
	Plain Kind = iota
	// Read costs the server little, as one of a single key does. It takes turns among
	// the near members, and is copied from one that is behind.
	Read
	// Scan is a read that may be costly. Scans are spread, to spare the leader.
	Scan
	// Login is spread too. Its bcrypt goes on when it is canceled, so it is slow to be copied.
	Login
	// Write goes to the leader if that is near, and is held while the members answer but have no quorum.
	Write
	// Grant is a Write that may be copied, since a lease that nobody uses just expires.
	Grant
	// MoveLeader goes to the leader, at any distance.
	MoveLeader
	// Watch goes to a member at random, since it will stay there for long.
	Watch
	// KeepAlive is a stream that goes to the leader if that is near.
	KeepAlive

	kinds
)

type preference uint8

const (
	anyMember preference = iota
	nearMember
	nearLeader
	anyLeader
)

type traits struct {
	prefers preference
	// needsQuorum is set for a call that waits while no member has one.
	needsQuorum bool
	// copied is set for a call that may be sent again once its member has been behind
	// for patience.
	copied   bool
	patience time.Duration
	// maxUsual bounds how far slow calls of the kind can put off failover.
	maxUsual time.Duration
}

var traitsOf = [kinds]traits{
	Plain:      {},
	Read:       {prefers: nearMember, copied: true, maxUsual: 2 * time.Second},
	Scan:       {copied: true, patience: moveGrace, maxUsual: 5 * time.Second},
	Login:      {needsQuorum: true, copied: true, patience: time.Second},
	Write:      {prefers: nearLeader, needsQuorum: true, maxUsual: 2 * time.Second},
	Grant:      {prefers: nearLeader, needsQuorum: true, copied: true, maxUsual: 2 * time.Second},
	MoveLeader: {prefers: anyLeader},
	Watch:      {},
	KeepAlive:  {prefers: nearLeader},
}

// Copied reports whether a call of this kind may be sent to a second member.
func (k Kind) Copied() bool { return traitsOf[k].copied }

// usualResolution is coarse, so that quick calls write nothing that others share.
const usualResolution = 10 * time.Millisecond

// usualTime is how long the slower calls of one kind have lately taken. A call is late
// only when it takes much longer, so slowness that has proved harmless sets off no probes.
type usualTime struct{ nanos atomic.Int64 }

func (u *usualTime) add(took time.Duration) {
	was := u.get()
	if next := max(took, was*7/8).Truncate(usualResolution); next != was {
		u.nanos.Store(int64(next))
	}
}

func (u *usualTime) get() time.Duration { return time.Duration(u.nanos.Load()) }
