package watch

import (
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/etcdx/etcdx/internal/compat"
)

// catchUpTicks is how long a confirmed subscription must last to count as caught
// up, where no progress reply proves it. A compaction shows in about 100 ms.
const catchUpTicks = 4

// progressLog counts the progress requests on one stream. A reply does not say
// which request it answers, and the server may ignore any of them, so the counts
// are bounds.
type progressLog struct {
	asked int
	// answered is the lowest number that the latest reply's request can have.
	answered int
	// presumed is the same, if the requests that were written off were ignored.
	// It decides when a reader is told, never where a watch resumes.
	presumed int
	// toWriteOff is what asked was at the last call of writeOff.
	toWriteOff int
	// forReaders is the number of the latest request that the readers made.
	forReaders int
	// trusted is set once the server is known to send a reply only after the
	// events that it covers.
	trusted bool
}

func (s *session) sendProgressRequest() {
	s.progress.asked++
	s.outbox = append(s.outbox, &pb.WatchRequest{
		RequestUnion: &pb.WatchRequest_ProgressRequest{ProgressRequest: &pb.WatchProgressRequest{}},
	})
}

// askProgress requests progress unseen by the readers, if that can do any good.
// grpc-proxy only logs an error for it.
func (s *session) askProgress() {
	waiting := len(s.outbox) > 0 && s.outbox[len(s.outbox)-1].GetProgressRequest() != nil
	ignored := s.kind == kindProxy && s.progress.answered == 0
	if len(s.live) > 0 && !waiting && !ignored {
		s.sendProgressRequest()
	}
}

// requestProgress requests progress for the readers.
func (t *set) requestProgress() {
	for _, s := range t.sessions {
		s.sendProgressRequest()
		s.progress.forReaders = s.progress.asked
	}
	for w := range t.watches {
		if w.confirmed {
			w.pendingProgress++
		}
	}
}

// owesProgress reports whether a reader is waiting for a reply.
func (s *session) owesProgress() bool {
	for _, sub := range s.live {
		if sub.watch.pendingProgress > 0 {
			return true
		}
	}
	return false
}

// writeOff gives up on the requests from before its previous call.
func (s *session) writeOff() {
	p := &s.progress
	p.presumed, p.toWriteOff = max(p.presumed, p.toWriteOff), p.asked
	for _, sub := range s.live {
		sub.watch.pendingProgress = min(sub.watch.pendingProgress, 1)
	}
}

// age counts a tick for the subscriptions that have not caught up.
func (s *session) age() {
	for _, sub := range s.live {
		if !sub.caughtUp {
			sub.age++
			sub.caughtUp = sub.age == catchUpTicks
		}
	}
}

// caughtUp reports whether all of s's watches have.
func (s *session) caughtUp() bool {
	for _, sub := range s.live {
		if !sub.caughtUp {
			return false
		}
	}
	return len(s.creating)+len(s.queue) == 0
}

// trustProgress acts on the replies so far, and on those to come.
func (s *session) trustProgress() {
	s.progress.trusted = true
	for _, sub := range s.live {
		sub.applyProgress()
	}
}

// applyProgress moves the resume point to the latest reply, if that is trusted. Any reply
// is better than no resume point, with which a watch would start again from now.
func (sub *subscription) applyProgress() {
	usable := sub.session.progress.trusted || sub.watch.next == 0
	if usable && sub.progressRev > 0 {
		sub.watch.advance(sub.progressRev)
		sub.caughtUp = true
	}
}

// progressed takes a reply to a progress request, which is for all watches.
func (s *session) progressed(header *pb.ResponseHeader) {
	p := &s.progress
	p.answered++
	for _, sub := range s.live {
		// A reply to an earlier request would have come before these events, and
		// with no newer revision than this.
		newer := sub.createdAt > 0 && header.Revision > sub.createdAt
		if sub.hasEvents || newer {
			p.answered = max(p.answered, sub.earlierAsks+1)
		}
	}
	p.presumed = max(p.presumed+1, p.answered)

	askAgain := false
	for _, sub := range s.live {
		tooEarly := sub.progressed(header)
		askAgain = askAgain || tooEarly
	}
	if askAgain {
		s.sendProgressRequest()
	}
}

// progressed reports whether the reader waits for a reply, and cannot be given this one.
func (sub *subscription) progressed(header *pb.ResponseHeader) (tooEarly bool) {
	w, p := sub.watch, &sub.session.progress
	// A reply to a request from before the create can arrive ahead of the
	// watch's history. That is harmless if it claims nothing new.
	covered := p.answered > sub.earlierAsks && len(sub.fragments) == 0
	safe := covered || header.Revision < w.next
	if covered {
		sub.progressRev = header.Revision
		sub.applyProgress()
	}
	if w.pendingProgress == 0 || w.isPast(header.Revision) {
		return false
	}
	// The last reply that a reader gets must be as fresh as its request.
	fresh := w.pendingProgress > 1 || p.presumed >= p.forReaders
	if !safe || !fresh {
		return true
	}
	w.pendingProgress--
	w.reader.deliver(compat.WatchResponse(header, nil))
	return false
}
