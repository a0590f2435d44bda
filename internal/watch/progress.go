package watch

import (
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
)

// progressLog counts the progress requests on one gRPC stream. A reply does not
// say which request it answers, and the server may ignore any of them, so the
// counts are bounds.
type progressLog struct {
	asked int
	// answered is the lowest number that the latest reply's request can have.
	answered int
	// presumed is the same, if requests from before the previous tick were
	// ignored. It decides when a reader is told, never where a watch resumes.
	presumed    int
	askedByTick int
	// trusted is set once the server is known to send a reply only after the
	// events that it covers.
	trusted bool
}

// askProgress requests progress unseen, to move the resume points of quiet
// watches.
func (s *watchSet) askProgress() {
	s.progress.asked++
	s.outbox = append(s.outbox, &pb.WatchRequest{
		RequestUnion: &pb.WatchRequest_ProgressRequest{ProgressRequest: &pb.WatchProgressRequest{}},
	})
}

// requestProgress requests progress for the readers.
func (s *watchSet) requestProgress() {
	s.askProgress()
	owe := func(w *watch) {
		if w.confirmed {
			w.pendingProgress++
			w.pendingFrom = s.progress.asked
		}
	}
	for _, w := range s.live {
		owe(w)
	}
	for _, w := range s.waiting() {
		owe(w)
	}
}

// hasPendingProgress reports whether a reader is still waiting for a reply.
func (s *watchSet) hasPendingProgress() bool {
	for _, w := range s.live {
		if w.pendingProgress > 0 {
			return true
		}
	}
	return false
}

// tick writes off the requests that the server has ignored.
func (s *watchSet) tick() {
	p := &s.progress
	p.presumed, p.askedByTick = max(p.presumed, p.askedByTick), p.asked
	for _, w := range s.live {
		w.pendingProgress = min(w.pendingProgress, 1)
	}
}

// progressed takes a reply to a progress request, which is for all watches.
func (s *watchSet) progressed(header *pb.ResponseHeader) {
	p, revision := &s.progress, header.Revision
	p.answered++
	for _, w := range s.live {
		// An early reply would have come before these events, and with no
		// newer revision than this.
		if w.hasEvents || revision > w.createdAt {
			p.answered = max(p.answered, w.earlier+1)
		}
	}
	p.presumed = max(p.presumed+1, p.answered)

	askAgain := false
	for _, w := range s.live {
		// A reply to a request from before the watch was created can arrive
		// ahead of the watch's history. That is harmless if it claims nothing new.
		news := revision >= w.next
		safe := !news || p.answered > w.earlier && len(w.fragments) == 0
		if safe && news && w.next > 0 {
			w.progressRev = revision
		}
		switch {
		case w.pendingProgress == 0:
		case safe && (w.pendingProgress > 1 || p.presumed >= w.pendingFrom):
			w.pendingProgress--
			w.reader.deliver(clientv3.WatchResponse{Header: header})
		default:
			// The last reply owed must be as fresh as the request for it.
			askAgain = true
		}
	}
	if askAgain {
		s.askProgress()
	}
}
