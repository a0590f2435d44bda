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

// maxHurries allows for the calls beside a stream, which take turns at a gateway too.
const maxHurries = 2

// A feed joins an open stream to its session. It is a stream.Session.
type feed struct {
	group   *group
	stream  *stream.Stream
	session *session

	answered    chan struct{} // closed on the first response
	hasAnswered bool
	memberID    uint64 // from the responses, and zero until one has it
	// minRevision is what a replacement must show to be better than what it replaces.
	minRevision int64
	// hurries is how many streams in a row have been opened with no wait, up to this one.
	// It is maxHurries once another has followed this one so.
	hurries int
	// reading is set while a read for the session is under way.
	reading bool
	lag     lag
}

// Requests implements stream.Session.
func (f *feed) Requests() []*pb.WatchRequest {
	f.group.releaseRequesters()
	requests := f.session.outbox
	f.session.outbox = nil
	return requests
}

// Receive implements stream.Session.
func (f *feed) Receive(resp *pb.WatchResponse) (changed bool) {
	g := f.group
	if !f.hasAnswered {
		f.hasAnswered = true
		close(f.answered)
	}
	if f.memberID == 0 {
		f.memberID = resp.GetHeader().GetMemberId()
	}
	switch r := f.session.receive(resp); {
	case r != nil:
		f.refused(r)
	case resp.Created:
		g.remindSoon()
		f.hurryIfLandedBadly()
	case resp.WatchId == clientv3.InvalidWatchID:
		g.handOver()
	case len(resp.Events) > 0 && f.stream.Primary():
		return false // the usual case, which changes nothing but the watch
	}
	return true
}

// Retired implements stream.Session.
func (f *feed) Retired() { f.session.retire() }

// Ended implements stream.Session.
func (f *feed) Ended(err error) (mended bool) {
	g := f.group
	g.feeds = slices.DeleteFunc(g.feeds, func(other *feed) bool { return other == f })
	g.set.close(f.session)

	// Fragments are not asked for from the start, because the server's time to cut
	// them grows with the square of the number of events.
	if v := errclass.Inspect(err); v.Code != codes.ResourceExhausted || v.Class != errclass.Invalid {
		return false
	}
	g.set.fragment = true
	g.oversized++
	return g.oversized < maxOversized
}

// refused takes the server's refusal of one watch. If another stream could serve the
// watch, this one is retired, and its other watches follow at no risk to them.
func (f *feed) refused(r *refusal) {
	retried := !f.session.loginIsFutile(r.err) && f.stream.Refused(r.err)
	if retried {
		f.group.set.place(r.watch)
	} else {
		f.group.set.fail(r.watch, failure(r.err), math.MaxInt64)
	}
}

// behind reports whether f is a replacement on a member that is no better.
func (f *feed) behind() bool {
	return f.session.kind != kindProxy && f.session.revision < f.minRevision
}

// works reports whether f is a candidate that should be promoted.
func (f *feed) works() bool { return f.stream.Hopeful() && len(f.session.live) > 0 && !f.behind() }

// hurryIfLandedBadly opens the next stream at once if f has reached the very member
// that is to be left. A gateway that takes turns sends that one elsewhere. After a
// wait, the probes in between could bring it round to the same member.
func (f *feed) hurryIfLandedBadly() {
	if f.hurries == maxHurries || f.memberID == 0 || !f.stream.Hopeful() || !f.behind() {
		return
	}
	g := f.group
	if slices.ContainsFunc(g.feeds, func(other *feed) bool { return other.stream.Doubted() && other.memberID == f.memberID }) {
		f.hurries, g.hurries = maxHurries, f.hurries+1
		g.HedgeNow()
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
