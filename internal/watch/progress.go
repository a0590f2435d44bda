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
	// allCaughtUp is set once a trusted reply has covered every subscription.
	allCaughtUp bool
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
	if len(s.live) > 0 && !waiting && !s.ignoresProgress() {
		s.sendProgressRequest()
	}
}

func (s *session) ignoresProgress() bool { return s.kind == kindProxy && s.progress.answered == 0 }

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

// awaitsProgress reports whether a reader or a move is waiting for a reply on s.
func (s *session) awaitsProgress() bool {
	for _, sub := range s.live {
		if w := sub.watch; w.pendingProgress > 0 || len(w.subs) > 1 && !sub.caughtUp {
			return !s.ignoresProgress()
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

// trustProgress acts on the replies so far, and on those to come.
func (s *session) trustProgress() {
	s.progress.trusted = true
	for _, sub := range s.live {
		sub.applyProgress()
	}
}

func (sub *subscription) applyProgress() {
	if sub.progressRev > 0 && sub.watch.next > 0 {
		sub.watch.advance(sub.progressRev)
		sub.caughtUp = true
	}
}

// progressed takes a reply to a progress request, which is for all watches.
func (s *session) progressed(header *pb.ResponseHeader) {
	p, revision := &s.progress, header.Revision
	p.answered++
	for _, sub := range s.live {
		// A reply to an earlier request would have come before these events, and
		// with no newer revision than this.
		if sub.hasEvents || revision > sub.createdAt {
			p.answered = max(p.answered, sub.earlierAsks+1)
		}
	}
	p.presumed = max(p.presumed+1, p.answered)

	askAgain, coversAll := false, len(s.creating) == 0
	for _, sub := range s.live {
		w := sub.watch
		// A reply to a request from before the create can arrive ahead of the
		// watch's history. That is harmless if it claims nothing new.
		covered := p.answered > sub.earlierAsks && len(sub.fragments) == 0
		safe := covered || revision < w.next
		coversAll = coversAll && covered
		if covered {
			sub.progressRev = revision
			if p.trusted {
				sub.applyProgress()
			}
		}
		switch {
		case w.pendingProgress == 0 || w.isPast(revision):
		case safe && (w.pendingProgress > 1 || p.presumed >= p.forReaders):
			w.pendingProgress--
			w.reader.deliver(compat.WatchResponse(header, nil))
		default:
			// The last reply that a reader gets must be as fresh as its request.
			askAgain = true
		}
	}
	p.allCaughtUp = p.allCaughtUp || coversAll && p.trusted
	if askAgain {
		s.sendProgressRequest()
	}
}
