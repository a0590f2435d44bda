package balancer

import (
	"time"

	"github.com/etcdx/etcdx/internal/health"
)

// Kind says what a call needs from its member.
type Kind uint8

// The kinds. Each takes turns among the healthy members, unless it says otherwise.
const (
	// Plain stays where it went.
	Plain Kind = iota
	// Read costs the server little, as one of a single key does. It passes over members
	// that are clearly slower, and is copied from one that is behind.
	Read
	// Scan is a read that may be costly. Its time says nothing of its member.
	Scan
	// Login costs a bcrypt, which goes on when it is canceled. So it is slow to be copied.
	Login
	// Write passes over members that are clearly slower, and is held while the members
	// answer but have no quorum.
	Write
	// Grant is a Write that may be copied, since a lease that nobody uses just expires.
	Grant
	// MoveLeader goes to the leader.
	MoveLeader
	// Watch is a stream. It goes to a member at random, since it will stay there for long.
	Watch
	// KeepAlive is a stream that goes to the leader, where a follower would forward it.
	KeepAlive

	kinds
)

// A sort is a set of calls whose times can be compared from one member to another.
type sort uint8

const (
	untimed sort = iota
	writes
	quorumReads
	serializableReads

	sorts
)

type traits struct {
	sort     sort
	toLeader bool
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
	Read:       {sort: quorumReads, copied: true, maxUsual: 2 * time.Second},
	Scan:       {copied: true, patience: health.MoveGrace, maxUsual: 5 * time.Second},
	Login:      {needsQuorum: true, copied: true, patience: time.Second},
	Write:      {sort: writes, needsQuorum: true, maxUsual: 2 * time.Second},
	Grant:      {sort: writes, needsQuorum: true, copied: true, maxUsual: 2 * time.Second},
	MoveLeader: {toLeader: true},
	Watch:      {},
	KeepAlive:  {toLeader: true},
}

// Copied reports whether a call of this kind may be sent to a second member.
func (k Kind) Copied() bool { return traitsOf[k].copied }

func (r *Route) sort() sort {
	if r.Kind == Read && r.Serializable {
		return serializableReads
	}
	return traitsOf[r.Kind].sort
}
