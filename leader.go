package etcdx

import (
	"context"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc/metadata"
)

const (
	// leaderPatience is how long a caller who requires a leader goes without.
	// It is what etcd allows a stream at the default election timeout.
	leaderPatience = 3 * time.Second
	// lastRound is the time to ask the other members, once one has waited.
	lastRound = 500 * time.Millisecond
)

func requiresLeader(ctx context.Context) bool {
	md, _ := metadata.FromOutgoingContext(ctx)
	values := md[rpctypes.MetadataRequireLeaderKey]
	return len(values) > 0 && values[0] == rpctypes.MetadataHasLeader
}

// leaderWait decides when a caller who requires a leader is told that there is
// none.
type leaderWait struct {
	deadline time.Time // zero unless the latest news is that there is no leader
}

// refused notes an ErrNoLeader. worked is when the stream that it ended was
// seen to work, or zero if it never did. A server ends a working stream only
// after a wait of its own, which counts toward this one.
func (w *leaderWait) refused(worked, now time.Time) {
	if !w.deadline.IsZero() {
		return
	}
	if worked.IsZero() {
		worked = now
	}
	w.deadline = latest(worked.Add(leaderPatience), now.Add(lastRound))
}

func (w *leaderWait) reset() { w.deadline = time.Time{} }

func (w *leaderWait) over(now time.Time) bool {
	return !w.deadline.IsZero() && !now.Before(w.deadline)
}

func latest(a, b time.Time) time.Time {
	if a.After(b) {
		return a
	}
	return b
}

// earliest returns the earlier time, where zero means never.
func earliest(a, b time.Time) time.Time {
	if b.IsZero() || !a.IsZero() && a.Before(b) {
		return a
	}
	return b
}
