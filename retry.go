package etcdx

import (
	"context"
	"errors"
	"io"
	"math/rand/v2"
	"time"

	"google.golang.org/grpc/codes"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"

	"github.com/etcdx/etcdx/internal/errclass"
)

// IsLeaderChange reports whether err is of [ClassLeaderChange].
func IsLeaderChange(err error) bool {
	return Classify(err) == ClassLeaderChange
}

// IsTransient reports whether the condition behind err may pass by itself. It
// says nothing about the fate of a write: see [MaybeApplied].
func IsTransient(err error) bool {
	return errclass.Of(err).Transient()
}

// MaybeApplied reports whether a write that failed with err may have taken
// effect, or still may. It says no only with proof: etcd refused the request,
// or that very call was never sent. It is true for unknown errors, true for
// joined errors if it is for any of them, and false for nil.
//
// The answer is about one request, not about Mutex.Lock, an STM or a loop of
// the caller's. A no proves nothing for Grant and Revoke, which clientv3
// resends, or for MemberPromote, which a follower resends.
func MaybeApplied(err error) bool {
	return errclass.Inspect(err).MaybeApplied()
}

// SafeToRetry reports whether a gRPC interceptor may send req again after it
// failed with err. The method is the full gRPC name, as interceptors get it.
//
// It is true if err is transient, and the request either only reads or was not
// applied. A transaction only reads if all of its branches do, at any depth,
// and an unknown method counts as a write. It is false for a stale token,
// which clientv3 renews outside the interceptor, for an ended context, and for
// a health probe, whose failure is its result.
func SafeToRetry(method string, req any, err error) bool {
	v := errclass.Inspect(err)
	if !v.Class.Transient() || v.Class == errclass.StaleToken || v.Expired || method == healthpb.Health_Check_FullMethodName {
		return false
	}
	return !v.MaybeApplied() || errclass.ReadOnly(method, req)
}

// worthReopening reports whether a watch or keep-alive stream that failed with
// err, while its owner still wants it, may work if it is opened again as it
// was. The same answer holds on opening and mid-stream.
func worthReopening(err error) bool {
	v := errclass.Inspect(err)
	switch v.Class {
	case errclass.StaleToken, errclass.Closed:
		return false
	case errclass.Canceled, errclass.DeadlineExceeded:
		return true // by a server that is stopping, or by an interceptor
	default:
		// clientv3 reopens on both of these codes, whatever the text.
		return v.Class.Transient() || v.Code == codes.Unavailable || v.Code == codes.Internal || errors.Is(err, io.EOF)
	}
}

const (
	// firstPause is short because the next attempt goes to another member.
	firstPause = 20 * time.Millisecond
	// electionPause is the limit while the cluster looks for a leader. It adds
	// to the time that it takes to notice one, which a 5 s lease has little of.
	electionPause = 300 * time.Millisecond
	// leasePause is the limit for other failures where a lease may depend on the
	// next attempt. It is clientv3's fixed pause.
	leasePause = 500 * time.Millisecond
	// longestPause is the limit for a watch, whose attempts cost a login each.
	longestPause = 1500 * time.Millisecond
)

// backoff spaces out attempts. The zero value is ready to use.
type backoff struct{ ceiling time.Duration }

// after returns the pause to make after err: a random one, in the upper half of
// a ceiling that doubles up to limit.
func (b *backoff) after(err error, limit time.Duration) time.Duration {
	if IsLeaderChange(err) {
		limit = electionPause
	}
	b.ceiling = min(max(2*b.ceiling, firstPause), limit)
	return b.ceiling/2 + rand.N(b.ceiling/2)
}

// sleep waits for d, and reports whether ctx is still alive.
func sleep(ctx context.Context, d time.Duration) bool {
	select {
	case <-time.After(d):
	case <-ctx.Done():
	}
	return ctx.Err() == nil
}

// poke wakes the goroutine that waits on wake, unless it is due to wake already.
func poke(wake chan<- struct{}) {
	select {
	case wake <- struct{}{}:
	default:
	}
}
