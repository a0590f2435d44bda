package watch

import (
	"math"
	"slices"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc/codes"

	"github.com/etcdx/etcdx/internal/errclass"
	"github.com/etcdx/etcdx/internal/stream"
)

// maxOversized is how many streams in a row may get a response above the size
// limit. Even when asked for fragments, a server sends whole a response that was
// ready before the watch's confirmation had gone out.
const maxOversized = 4

// A feed joins an open stream to its session. It is a stream.Handler.
type feed struct {
	group   *group
	stream  *stream.Stream
	session *session

	hasAnswered bool          // answered is closed
	answered    chan struct{} // closed on the first answer to a create
	memberID    uint64        // from that answer, or zero
	// minRevision is what a replacement must show to be better than what it replaces. It is
	// zero for a stream that replaces none in doubt.
	minRevision int64
	// readPending is set while a read for the session is under way.
	readPending bool
	lag         lag
}

// Requests implements stream.Handler.
func (f *feed) Requests() []*pb.WatchRequest {
	f.group.releaseRequesters()
	requests := f.session.outbox
	f.session.outbox = nil
	return requests
}

// Receive implements stream.Handler.
func (f *feed) Receive(resp *pb.WatchResponse) (changed bool) {
	r := f.session.receive(resp)
	switch {
	case r != nil:
		f.refused(r)
	case resp.Created && !f.hasAnswered:
		f.hasAnswered, f.memberID = true, resp.GetHeader().GetMemberId()
		close(f.answered)
		f.hurryIfBehind()
	case resp.WatchId == clientv3.InvalidWatchID:
		f.group.handOver()
	case len(resp.Events) > 0 && f.stream.Primary():
		return false // the usual case, which changes nothing but the watch
	}
	return true
}

// Retired implements stream.Handler.
func (f *feed) Retired() { f.session.retire() }

// Ended implements stream.Handler.
func (f *feed) Ended(err error) (mended bool) {
	g := f.group
	g.feeds = slices.DeleteFunc(g.feeds, func(other *feed) bool { return other == f })
	g.set.close(f.session)

	// Fragments are not asked for from the start, because the server's time to cut
	// them grows with the square of the number of events.
	if v := errclass.Inspect(err); v.Code != codes.ResourceExhausted || v.Class != errclass.Invalid {
		return false
	}
	g.set.oversized++
	return g.set.oversized < maxOversized
}

// refused takes the server's refusal of one watch. If another stream could serve the
// watch, this one is retired, and its other watches follow at no risk to them.
func (f *feed) refused(r *refusal) {
	retried := !f.session.loginIsFutile(r.err) && f.stream.Refused(r.err)
	if retried {
		if !r.watch.served() {
			f.group.refused = r.watch
		}
		f.group.set.place(r.watch)
	} else {
		f.group.set.fail(r.watch, failure(r.err), math.MaxInt64)
	}
}

// behind reports whether f is a replacement that has not shown the cluster's revision either.
func (f *feed) behind() bool {
	return f.session.kind != kindProxy && f.session.revision < f.minRevision
}

// works reports whether f is a candidate that should be promoted.
func (f *feed) works() bool { return f.stream.Hopeful() && len(f.session.live) > 0 && !f.behind() }

// hurryIfBehind opens the next stream at once if f is a replacement that is late too, and
// there is room for another candidate. A gateway that takes turns sends that one elsewhere.
// After a wait, the probes in between could bring it round to the same member.
func (f *feed) hurryIfBehind() {
	if f.stream.Hopeful() && f.behind() && len(f.group.feeds) <= maxCandidates {
		f.group.HedgeNow()
	}
}

func (f *feed) dropIfUseless() {
	switch {
	case f.stream.Retired() && len(f.session.live) == 0:
		f.stream.Drop()
	case f.stream.Candidate() && f.session.idle(): // it has refused every watch
		f.stream.Drop()
		f.group.GiveUp()
	}
}
