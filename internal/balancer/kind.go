package balancer

import (
	"time"

	"github.com/etcdx/etcdx/internal/health"
)

// Kind says what a call needs from its member.
type Kind uint8

// The kinds. Each takes turns among the healthy members, unless it says otherwise.
const (
	// Plain has no special rules: it is not held for a quorum, and is never copied to another
	// member.
	Plain Kind = iota
	// Read costs the server little, as one of a single key does. It passes over members
	// that are clearly slower, and is copied from one that is behind.
	Read
	// Scan is a read that may be costly. Its time says nothing of its member.
	Scan
	// Login costs the server a bcrypt, even if the call is canceled. So it is copied only once
	// its member has been behind for a second.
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

// A sort is a set of calls whose times can be compared from one member to another. Calls of the
// sort untimed are never compared.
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
	// needsQuorum is set for a call that is held while no member has a quorum.
	needsQuorum bool
	// write is set for a call that a follower forwards to the leader. If it is late, the leader
	// may have failed. If it is refused unread, it is sent again.
	write bool
	// copied is set for a call that may be sent again once its member has been behind
	// for patience.
	copied   bool
	patience time.Duration
	// maxUsual caps what one call adds to the kind's usualTime, so that slow calls cannot put
	// off failover for long. If it is zero, the kind has no usualTime.
	maxUsual time.Duration
}

var traitsOf = [kinds]traits{
	Plain:      {},
	Read:       {sort: quorumReads, copied: true, maxUsual: 2 * time.Second},
	Scan:       {copied: true, patience: health.MoveGrace, maxUsual: 5 * time.Second},
	Login:      {needsQuorum: true, copied: true, patience: time.Second},
	Write:      {sort: writes, write: true, needsQuorum: true, maxUsual: 2 * time.Second},
	Grant:      {sort: writes, write: true, needsQuorum: true, copied: true, maxUsual: 2 * time.Second},
	MoveLeader: {toLeader: true},
	Watch:      {},
	KeepAlive:  {toLeader: true},
}

// Copied reports whether a call of this kind may be sent to a second member.
func (k Kind) Copied() bool { return traitsOf[k].copied }

// IsWrite reports whether a call of this kind is a write.
func (k Kind) IsWrite() bool { return traitsOf[k].write }

// staysOn reports whether a call of this kind can do no better than on a bad member with this
// rating. At a follower it would wait for the leader's backlog too, and for longer.
func (k Kind) staysOn(r health.Rating) bool { return traitsOf[k].toLeader && r.Leads && r.Backlogged }

func (r *Route) sort() sort {
	if r.Kind == Read && r.Serializable {
		return serializableReads
	}
	return traitsOf[r.Kind].sort
}
