package stream

import (
	"context"
	"slices"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc/metadata"
)

const (
	// leaderGrace is how long a caller who requires a leader is spared a refusal that
	// clientv3 would pass on at once. It is no estimate of an election: a stream that is
	// open is left to its server, which knows the election timeout.
	leaderGrace = 3 * time.Second
	// lastRound is the time to ask the other members, once one has timed out.
	lastRound = 500 * time.Millisecond
)

// RequiresLeader reports whether ctx is from clientv3.WithRequireLeader.
func RequiresLeader(ctx context.Context) bool {
	md, _ := metadata.FromOutgoingContext(ctx)
	values := md[rpctypes.MetadataRequireLeaderKey]
	return len(values) > 0 && values[0] == rpctypes.MetadataHasLeader
}

// Leaderless reports whether a caller who requires a leader is to be told that there
// is none. The engine gets a Step when that becomes true.
func (v *Supervisor) Leaderless(now time.Time) bool {
	return !v.leaderBy.IsZero() && !now.Before(v.leaderBy)
}

// awaitLeader starts the wait for a leader, since s was refused for want of one.
func (s *Stream) awaitLeader(now time.Time) {
	v := s.v
	// A stream that has answered may be on a member with a leader. If not, its server
	// will end it, unless that server has gone silent.
	serves := func(other *Stream) bool {
		answers := !other.answered.IsZero() && !other.silent
		return answers && other != s && other.role != draining
	}
	if !v.leaderBy.IsZero() || slices.ContainsFunc(v.streams, serves) {
		return
	}
	wait := leaderGrace
	if !s.answered.IsZero() {
		// A server ends a working stream only after a wait of its own, which counts.
		wait = max(leaderGrace-now.Sub(s.answered), lastRound)
	}
	v.leaderBy = now.Add(wait)
}
