package transport

import (
	"errors"
	"testing"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"

	"github.com/etcdx/etcdx/internal/compat"
	"github.com/etcdx/etcdx/internal/etcdtest"
	"github.com/etcdx/etcdx/internal/stream"
)

var watchRequest = stream.Request{Method: compat.MethodWatch, Notify: func(error) {}}

// openAfter opens a stream, and returns its first response.
func (r *rig) openAfter(prev stream.Attempt) (stream.Attempt, *pb.WatchResponse, error) {
	r.use()
	a, resp := r.c.NewAttempt(prev, watchRequest), new(pb.WatchResponse)
	s, err := a.Open(r.t.Context())
	etcdtest.Check(r.t, err)
	return a, resp, s.RecvMsg(resp)
}

func TestAStreamOpensOnAnotherMemberThanTheOneItReplaces(t *testing.T) {
	withRig(t, "ab", func(r *rig) {
		r.load(scan, time.Second)
		first, home, _ := r.openAfter(nil)
		for range 20 {
			if _, resp, err := r.openAfter(first); err != nil || resp.Header.MemberId == home.Header.MemberId {
				r.t.Fatalf("got %v and %v", resp, err)
			}
		}
	})
}

func TestAStreamThatLosesItsLeaderHasItsMemberProbedAtOnce(t *testing.T) {
	withRig(t, "a", func(r *rig) {
		a, _, _ := r.openAfter(nil)
		time.Sleep(500 * time.Millisecond)
		calls := r.during(func() {
			a.Failed(rpctypes.ErrGRPCNoLeader)
			time.Sleep(200 * time.Millisecond)
		})
		if tally(calls, true) == "" {
			r.t.Error("there was no probe")
		}
	})
}

func TestAStreamPassesOnNoResponseFromAStray(t *testing.T) {
	withRig(t, "a", func(r *rig) {
		r.load(get, time.Second)
		r.set("a", joinCluster(2))
		if _, _, err := r.openAfter(nil); !errors.Is(err, errStrayMember) {
			r.t.Errorf("got %v", err)
		}
	})
}

func TestAStreamsLoginWaitsForALeaderWithoutPolling(t *testing.T) {
	withRig(t, "a", func(r *rig) {
		r.c.logins.Expire(1)
		r.set("a", loseLeader)
		r.set("a", refuseInTurn("Authenticate", rpctypes.ErrGRPCNoLeader, rpctypes.ErrGRPCNoLeader))
		calls := r.during(func() {
			go func() { _, _ = r.c.NewAttempt(nil, watchRequest).Open(clientv3.WithRequireLeader(r.t.Context())) }()
			aMinute()
		})
		if n := len(logins(calls)); n > 20 {
			r.t.Errorf("%d logins in a minute", n)
		}
	}, withLogin)
}

func TestASnapshotWithNoDeadlineGivesUpOnAnUnresponsiveMember(t *testing.T) {
	withRig(t, "a", func(r *rig) {
		r.load(get, time.Second)
		r.set("a", freeze)
		s, err := r.cli.ActiveConnection().NewStream(r.t.Context(), &grpc.StreamDesc{ServerStreams: true}, compat.MethodSnapshot)
		etcdtest.Check(r.t, err)
		news := make(chan error, 1)
		go func() { news <- s.RecvMsg(new(pb.SnapshotResponse)) }()
		r.expectNews(news, time.Minute, errAbandoned)
	})
}
