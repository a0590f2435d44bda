package stream

import (
	"context"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc/metadata"
)

const (
	// leaderTimeout is how long a caller who requires a leader goes without. It
	// is what etcd allows a stream at the default election timeout.
	leaderTimeout = 3 * time.Second
	// lastRound is the time to ask the other members, once one has timed out.
	lastRound = 500 * time.Millisecond
)

// RequiresLeader reports whether ctx is from clientv3.WithRequireLeader.
func RequiresLeader(ctx context.Context) bool {
	md, _ := metadata.FromOutgoingContext(ctx)
	values := md[rpctypes.MetadataRequireLeaderKey]
	return len(values) > 0 && values[0] == rpctypes.MetadataHasLeader
}

// LeaderWait decides when a caller who requires a leader is told that there is
// none. The zero value is not waiting.
type LeaderWait struct{ deadline time.Time }

// Refused notes an ErrNoLeader. worked is when the stream that it ended was seen
// to work, or zero if it never did. A server ends a working stream only after a
// wait of its own, which counts toward this one.
func (w *LeaderWait) Refused(worked, now time.Time) {
	if !w.deadline.IsZero() {
		return
	}
	if worked.IsZero() {
		worked = now
	}
	w.deadline = now.Add(max(worked.Add(leaderTimeout).Sub(now), lastRound))
}

// Reset notes that there is a leader.
func (w *LeaderWait) Reset() { w.deadline = time.Time{} }

// Deadline returns when the wait ends, or zero if there is none.
func (w *LeaderWait) Deadline() time.Time { return w.deadline }

// Over reports whether the caller is to be told.
func (w *LeaderWait) Over(now time.Time) bool {
	return !w.deadline.IsZero() && !now.Before(w.deadline)
}
