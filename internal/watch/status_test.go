package watch

import (
	"errors"
	"slices"
	"testing"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/etcdx/etcdx/internal/stream"
)

func TestOnlyServersWithTheFixAreTrustedToOrderProgress(t *testing.T) {
	for version, want := range map[string]bool{
		"3.3.27": false, "3.4.24": false, "3.4.25": true, "3.5.0-rc.1": false, "3.5.7": false, "3.5.8": true,
		"3.6.0": true, "3.7.4": true, "4.0.0": true, "": false, "latest": false,
	} {
		if got := ordersProgress(version); got != want {
			t.Errorf("ordersProgress(%q) = %t", version, got)
		}
	}
}

// kine names a version of etcd, but its replies wait only for watches with WithProgressNotify.
func TestAServerThatNamesNoMemberIsNotTrustedToOrderProgress(t *testing.T) {
	play(t, func(s *script) {
		s.usual.kine = true
		ch := s.watch("key")
		_ = s.RequestProgress(s.t.Context())
		s.wait(time.Second)
		read(ch)

		s.change(func() { s.streams[0].frozen = true })
		overtaken := s.put("key")
		s.wait(progressTicks * tickInterval) // for a request that the reader did not make
		s.change(func() {
			s.streams[0].Respond(&pb.WatchResponse{Header: s.streams[0].header(), WatchId: clientv3.InvalidWatchID})
		})
		s.reset()
		s.wait(time.Second)
		s.expect(ch, overtaken)
	})
}

func TestTheVersionIsAskedForUntilTheStreamsOwnMemberAnswers(t *testing.T) {
	for _, strangers := range []int{20, gatewayTries + 3} {
		play(t, func(s *script) {
			s.strangers = strangers
			ch := s.watch("key")
			s.compactPast()
			s.wait(10 * time.Second)
			s.reset()
			s.wait(time.Second)
			s.expect(ch, s.put("key"))
		})
	}
}

func TestAnIdleStreamIsAskedForItsStatusSeldom(t *testing.T) {
	for name, tc := range map[string]struct {
		member
		err  error
		most int
	}{
		"member":      {most: 2},
		"proxy":       {member: member{proxy: true}, most: 2},
		"kine":        {member: member{kine: true}, most: 1},
		"denied":      {err: rpctypes.ErrGRPCPermissionDenied, most: 1},
		"forbidden":   {err: status.Error(codes.Unimplemented, "no such route"), most: 1},
		"unavailable": {err: errReset, most: 20},
	} {
		t.Run(name, func(t *testing.T) {
			play(t, func(s *script) {
				s.usual, s.statusErr = tc.member, tc.err
				s.readQuorum(true)
				s.wait(time.Second)
				ch := s.watch("key")
				s.wait(time.Minute)
				s.do(func() {
					if s.statusCalls == 0 || s.statusCalls > tc.most {
						s.t.Errorf("a minute took %d calls, want at most %d", s.statusCalls, tc.most)
					}
				})
				s.reset()
				s.wait(time.Second)
				s.expect(ch, s.put("key"))
			})
		})
	}
}

func TestAProxyIsAskedAgainOnlyUntilTheTokenIsStale(t *testing.T) {
	play(t, func(s *script) {
		s.usual.proxy = true
		s.readQuorum(true)
		s.watch("key")
		callsInAMinute := func() (n int) {
			s.do(func() { s.statusCalls = 0 })
			for range 60 {
				s.wait(time.Second)
				s.put("other")
			}
			s.do(func() { n = s.statusCalls })
			return n
		}
		if n := callsInAMinute(); n < 5 || n > 8 {
			s.t.Errorf("a busy minute took %d calls", n)
		}
		s.change(func() { s.statusErr = rpctypes.ErrGRPCInvalidAuthToken })
		if n := callsInAMinute(); n != 1 {
			s.t.Errorf("%d calls carried the stale token", n)
		}
	})
}

func TestOnlyAnIndexThatHasNotKeptUpShowsARestore(t *testing.T) {
	m := milestone{cluster: 1, index: 500, revision: 100}
	for name, tc := range map[string]struct {
		cluster, index uint64
		revision       int64
		want           lineage
	}{
		"unchanged":          {1, 500, 100, continued},
		"only writes":        {1, 520, 120, continued},
		"past a slipped one": {1, 500, 99, continued},
		"one entry short":    {1, 519, 120, restored},
		"lagging":            {1, 499, 100, unproven},
		"another cluster":    {2, 33, 120, unproven},
	} {
		got := m.compare(&pb.StatusResponse{Header: &pb.ResponseHeader{ClusterId: tc.cluster, Revision: tc.revision}, RaftIndex: tc.index})
		if got != tc.want {
			t.Errorf("%s: got %d, want %d", name, got, tc.want)
		}
	}
}

// With no quorum reads, only the index shows the restore, once the store passes the milestone.
func TestARestoreIsNoticedWhetherOrNotTheStoreHasOvertakenTheWatch(t *testing.T) {
	for _, restoredAt := range []int64{99, 150} {
		play(t, func(s *script) {
			s.committed = 100
			ch := s.watch("key")
			s.wait(time.Second)
			s.change(func() { s.lead = -90 })
			s.restore(restoredAt, 0)
			s.wait(time.Minute)
			s.put("other")
			s.put("other")
			s.wait(statusInterval)
			s.expectRolledBack(ch)
		})
	}
}

func TestAProxyIsNeverAskedForACompactedRevision(t *testing.T) {
	for gap := int64(1); gap < 20; gap++ {
		play(t, func(s *script) {
			s.usual.proxy = true
			quiet, busy := s.watch("quiet"), s.watch("busy")
			s.change(func() { s.committed += gap })
			oldest := s.put("busy")
			s.expect(busy, oldest)
			s.change(func() { s.compacted = oldest })

			s.notify(0, stream.ErrMove)
			s.wait(time.Minute)
			s.expectOpen(0, 1)
			s.expect(quiet)

			s.reset()
			s.wait(time.Second)
			if all, _ := read(quiet); len(all) != 1 || !errors.Is(all[0].Err(), rpctypes.ErrCompacted) || all[0].CompactRevision != oldest {
				s.t.Errorf("got %+v, want a compaction at %d", all, oldest)
			}
			s.expect(busy, s.put("busy"))
			s.do(func() {
				compacted := func(req *pb.WatchRequest) bool {
					start := req.GetCreateRequest().GetStartRevision()
					return start > 0 && start < oldest
				}
				for i, open := range s.streams {
					if slices.ContainsFunc(open.requests, compacted) {
						s.t.Errorf("stream %d was sent %v", i, open.requests)
					}
				}
			})
		})
	}
}

func TestAGatewaysRefusalOfTheStatusProvesNoVersion(t *testing.T) {
	play(t, func(s *script) {
		s.usual.old, s.statusErr = true, status.Error(codes.PermissionDenied, "RBAC: access denied")
		s.watch("key")
		s.wait(time.Second)
		g := s.Watcher.(*watcher).groups[""]
		g.Update(func() {
			if g.feeds[0].session.progress.trusted {
				s.t.Error("an old server's progress replies are trusted")
			}
		})
	})
}

// The restored store stays below the milestone, so its index proves nothing either way.
func TestOnceReadsHaveShownARestoreTheStreamGetsToKnowItsMember(t *testing.T) {
	play(t, func(s *script) {
		s.committed = 100
		s.readQuorum(true)
		before := s.watch("key")
		s.wait(time.Second)
		s.restore(50, 0)
		after := s.watch("key")
		s.wait(time.Minute)
		s.expectRolledBack(before)

		s.do(func() { s.statusCalls = 0 })
		s.compactPast()
		s.wait(time.Minute)
		s.do(func() {
			if s.statusCalls > 0 {
				s.t.Errorf("the member was asked for its status %d more times", s.statusCalls)
			}
		})
		s.reset()
		s.wait(time.Second)
		s.expect(after, s.put("key"))
	})
}

func TestSlowReadsLeaveAProxyTheTimeToResumeItsWatches(t *testing.T) {
	play(t, func(s *script) {
		s.usual.proxy = true
		all := s.watchMany(500, "key")
		s.readTime = readableTicks*tickInterval - 5*s.roundTrip
		s.reset()
		missed := s.put("key")
		s.wait(40 * time.Second) // of which the creates take 10
		for _, ch := range all {
			s.expect(ch, missed)
		}
	})
}

func TestAStatusThatFailsForAnUnknownReasonIsAskedForAgain(t *testing.T) {
	for _, code := range []codes.Code{codes.Unknown, codes.ResourceExhausted, codes.Aborted} {
		play(t, func(s *script) {
			s.statusErr = status.Error(code, "try later")
			ch := s.watch("key")
			s.wait(time.Second)
			s.change(func() { s.statusErr = nil })
			s.compactPast()
			s.wait(10 * time.Second)
			s.reset()
			s.wait(time.Second)
			s.expect(ch, s.put("key"))
		})
	}
}

func TestAProxyThatResumesSlowlyIsSoonSparedARevisionThatHasBeenCompacted(t *testing.T) {
	play(t, func(s *script) {
		s.usual.proxy = true
		s.watchMany(500, "key")
		s.reset()
		s.wait(time.Second)
		s.compactPast()
		s.wait(time.Minute)
		s.do(func() {
			creates := slices.DeleteFunc(s.streams[1].requests, func(r *pb.WatchRequest) bool { return r.GetCreateRequest() == nil })
			if most := int(readableTicks * tickInterval / s.roundTrip); len(creates) > most+1 {
				s.t.Errorf("%d creates relied on one read", len(creates))
			}
		})
	})
}
