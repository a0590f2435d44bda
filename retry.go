package etcdx

import "github.com/etcdx/etcdx/internal/errclass"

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
// the caller's. Ask it of the error that a call returned: its text alone does not
// show an earlier attempt, nor does a value under [WithPlainErrors].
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
// a health probe, whose failure is its result. A refused MemberPromote counts as
// not applied here, since a second one does no harm.
func SafeToRetry(method string, req any, err error) bool {
	v := errclass.Inspect(err)
	if !v.Class.Transient() || v.Class == errclass.StaleToken || v.Expired || errclass.IsProbe(method, req) {
		return false
	}
	return !v.MaybeApplied() || errclass.ReadOnly(method, req)
}
