package watch

import (
	"strings"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc/codes"

	"github.com/etcdx/etcdx/internal/compat"
	"github.com/etcdx/etcdx/internal/errclass"
	"github.com/etcdx/etcdx/internal/retry"
)

const (
	// statusDelay spares a stream that is soon over, as a lock's often is, any question.
	statusDelay = 100 * time.Millisecond
	// A side call is repeated after minStatusInterval at first, and statusInterval at most.
	minStatusInterval = 250 * time.Millisecond
	statusInterval    = 10 * time.Second
	// gatewayTries is how often a question is repeated at once if another member has
	// answered. Among five members that leaves one stream in a thousand to wait.
	gatewayTries = 32
	// callTimeout bounds each call that is made beside a stream.
	callTimeout = 5 * time.Second
)

// inquire finds out what f's stream does not show: whether the cluster has been
// restored, and whether progress replies can be trusted. It runs without the lock.
func (f *feed) inquire(before past) {
	ctx := f.stream.Context()
	f.checkHistory(before) // a stream with a stale token is replaced, and the next checks again
	select {
	case <-f.answered:
	case <-ctx.Done():
	}
	if !retry.Sleep(ctx, statusDelay) {
		return
	}
	if _, direct := f.pastUnlessDirect(); !direct {
		f.group.owner.running.Go(f.followProbes)
	}
	givesMilestone := f.learnMember()

	// A restore ends a member's streams, but not grpc-proxy's. So there the check is
	// repeated from time to time, while the store changes.
	cluster := f.group.owner.cfg.Opener.Cluster
	for checked := cluster().Revision; retry.Sleep(ctx, statusInterval); {
		revision := cluster().Revision
		p, direct := f.pastUnlessDirect()
		if direct {
			return
		}
		if revision == checked && !p.isAbove(revision) {
			continue
		}
		checked = revision
		if mayAsk := f.checkHistory(p); !mayAsk {
			return // etcd would log each use of a token that has expired
		}
		if givesMilestone && f.milestone() == nil {
			givesMilestone = f.learnMember()
		}
	}
}

// pastUnlessDirect returns the group's past, or direct if f leads to a member or has ended.
func (f *feed) pastUnlessDirect() (p past, direct bool) {
	direct = true
	f.stream.Update(func() {
		if direct = f.session.kind == kindMember; !direct {
			p = f.group.past()
		}
	})
	return p, direct
}

// followProbes looks for a rollback behind grpc-proxy in what the probes have read. It sends
// nothing, so it goes on when inquire's calls are refused, or hang for a token from before a restore.
func (f *feed) followProbes() {
	for retry.Sleep(f.stream.Context(), statusInterval) {
		p, direct := f.pastUnlessDirect()
		if direct {
			return
		}
		if p.isAbove(f.group.owner.cfg.Opener.Cluster().Revision) {
			f.checkByProbes(p)
		}
	}
}

// learnMember asks for the member's version, and gives the group a milestone if it lacks
// one. It reports whether the server has given one, now or before.
func (f *feed) learnMember() bool {
	g := f.group
	var member uint64
	f.stream.Update(func() { member = f.memberID })

	first, err := f.askStatus(gatewayTries, func(s *pb.StatusResponse) bool { return member == 0 || memberOf(s) == member })
	// kine, which is no member, names a version whose order it does not keep.
	knownToOrder := err == nil && member != 0 && ordersProgress(first.Version)
	// Only servers newer than the fix keep their status from a user.
	if knownToOrder || errclass.RefusedForAuth(err) {
		f.stream.Update(func() {
			f.session.trustProgress()
			g.handOver()
		})
	}
	if err != nil || memberOf(first) == 0 || first.RaftAppliedIndex == 0 {
		return false
	}
	if f.milestone() != nil {
		return true
	}

	// A member reads its revision before its index, so the milestone takes a second answer.
	second, err := f.askStatus(gatewayTries, func(s *pb.StatusResponse) bool { return memberOf(s) == memberOf(first) })
	if err == nil {
		f.stream.Update(func() {
			g.milestone = &milestone{cluster: first.Header.ClusterId, index: first.RaftAppliedIndex, revision: second.Header.Revision}
		})
	}
	return err == nil
}

func memberOf(s *pb.StatusResponse) uint64 { return s.GetHeader().GetMemberId() }

// askStatus asks until an answer is wanted, or asking again is of no use. After each
// of the first eager answers it does not wait.
func (f *feed) askStatus(eager int, wanted func(*pb.StatusResponse) bool) (resp *pb.StatusResponse, err error) {
	done := f.persist(func() bool {
		for {
			resp = new(pb.StatusResponse)
			if err = f.call(compat.MethodStatus, new(pb.StatusRequest), resp); err != nil {
				return refusedForGood(err)
			}
			if ok := wanted(resp); ok || eager == 0 {
				return ok
			}
			eager--
		}
	})
	if !done {
		return nil, f.stream.Context().Err()
	}
	return resp, err
}

// persist repeats try, less and less often, until it is done or f's stream has ended.
func (f *feed) persist(try func() (done bool)) (done bool) {
	backoff := retry.Backoff{Min: minStatusInterval, Max: statusInterval}
	for !try() {
		if !retry.Sleep(f.stream.Context(), backoff.Next()) {
			return false
		}
	}
	return true
}

// refusedForGood reports whether making a side call again is of no use. An error that
// is unknown, or from a limiter, may pass.
func refusedForGood(err error) bool {
	v := errclass.Inspect(err)
	switch v.Class {
	case errclass.Denied, errclass.StaleToken, errclass.Closed:
		return true
	default:
		return v.Code == codes.Unimplemented
	}
}

// call makes a call on f's connection.
func (f *feed) call(method string, req, reply any) error {
	ctx, cancel := retry.CancelAfter(f.stream.Context(), callTimeout)
	defer cancel()
	return f.stream.Attempt().Call(ctx, method, req, reply)
}

// ordersProgress reports whether a server of this version sends a progress
// reply only after the events that it covers.
func ordersProgress(server string) bool {
	if strings.HasPrefix(server, "3.4.") {
		return compat.AtLeast(server, 3, 4, 25)
	}
	return compat.AtLeast(server, 3, 5, 8)
}
