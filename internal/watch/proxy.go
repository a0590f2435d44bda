package watch

import (
	"slices"
	"sort"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"

	"github.com/etcdx/etcdx/internal/compat"
	"github.com/etcdx/etcdx/internal/errclass"
)

// Workaround: in grpc-proxy, a watch at a compacted revision leaves a dead broadcast for its
// range. Later watches of any client join that, are confirmed, and hear nothing. So unless
// the server is known to be a member, a watch resumes only after a read at its revision.

// readableTicks is how long one read serves.
const readableTicks = 3

// needsRead reports whether w must wait for such a read.
func (s *session) needsRead(w *watch) bool {
	if s.kind == kindMember || !w.confirmed || w.next == 0 {
		return false
	}
	return s.readable == 0 || w.next < s.readable
}

// toRead returns the watch with the lowest revision in the queue, if that is waiting for
// a read. One read then serves all.
func (s *session) toRead() (lowest *watch) {
	if s.held || len(s.creating) > 0 {
		return nil
	}
	for _, sub := range s.queue {
		w := sub.watch
		if w == nil || !s.needsRead(w) {
			continue
		}
		if lowest == nil || w.next < lowest.next {
			lowest = w
		}
	}
	return lowest
}

// read takes the result of a read at revision: oldest is the first from there on that is
// not compacted.
func (s *session) read(revision, oldest int64) {
	s.readable, s.readableAge = oldest, 0
	for _, sub := range slices.Clone(s.queue) {
		if w := sub.watch; w != nil && s.needsRead(w) && oldest > revision {
			s.compacted(sub, oldest, &pb.ResponseHeader{})
		}
	}
	s.sendCreates()
}

// ageRead counts a tick, and calls for a new read once the last is old. Its age counts from
// its answer, or reads that are slow would leave no time for creates in between.
func (s *session) ageRead() {
	s.readableAge++
	if s.readableAge == readableTicks {
		s.readable = 0
	}
}

// readIfNeeded starts the read that f's session is waiting for.
func (f *feed) readIfNeeded() {
	if f.readPending {
		return
	}
	w := f.session.toRead()
	if w == nil {
		return
	}
	f.readPending = true
	key, revision := w.request.Key, w.next
	f.group.owner.running.Go(func() {
		oldest := f.oldestFrom(key, revision)
		f.stream.Update(func() {
			f.readPending = false
			f.session.read(revision, oldest)
		})
	})
}

// oldestFrom returns the first revision from this one on that is not compacted. A reader
// is owed that in CompactRevision, and a refused read does not name it.
func (f *feed) oldestFrom(key []byte, revision int64) int64 {
	gone, left := revision-1, revision
	for step := int64(1); f.isCompacted(key, left); step *= 2 {
		gone, left = left, left+step
	}
	isLeft := func(i int) bool { return !f.isCompacted(key, gone+1+int64(i)) }
	return gone + 1 + int64(sort.Search(int(left-gone-1), isLeft))
}

func (f *feed) isCompacted(key []byte, revision int64) bool {
	_, err := f.readAt(key, revision)
	return errclass.Is(err, rpctypes.ErrCompacted)
}

// readAt reads key at a revision. The read is linearizable, also because grpc-proxy
// answers others from its cache.
func (f *feed) readAt(key []byte, revision int64) (*pb.ResponseHeader, error) {
	var resp pb.RangeResponse
	req := &pb.RangeRequest{Key: readableKey(key), Revision: revision, CountOnly: true}
	err := f.call(compat.MethodRange, req, &resp)
	return resp.Header, err
}

// readableKey returns a watch's key as the server reads it.
func readableKey(key []byte) []byte {
	if len(key) == 0 {
		return []byte{0}
	}
	return key
}

// loginIsFutile reports whether a watch that was refused with err would be left with no
// answer after a login. grpc-proxy serves all its watches from one stream to etcd, which
// keeps the token that it opened with while any of them runs, and it drops etcd's refusals.
func (s *session) loginIsFutile(err error) bool {
	forToken := errclass.Of(err) == errclass.StaleToken || errclass.Is(err, rpctypes.ErrUserEmpty)
	return forToken && s.kind == kindProxy && len(s.live) > 0
}
