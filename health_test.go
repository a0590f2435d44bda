package etcdx_test

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/etcdx/etcdx"
	"github.com/etcdx/etcdx/internal/compat"
	"github.com/etcdx/etcdx/internal/etcdtest"
)

const (
	quorumHeading = "etcdx: no member of etcd is known to have a quorum"
	putMethod     = "/etcdserverpb.KV/Put"
	statusMethod  = "/etcdserverpb.Maintenance/Status"
)

// refusingKV has a stub server refuse all of the KV service, probes included.
func refusingKV(err error) grpc.ServerOption {
	return grpc.StreamInterceptor(func(srv any, stream grpc.ServerStream, info *grpc.StreamServerInfo, next grpc.StreamHandler) error {
		if strings.HasPrefix(info.FullMethod, "/etcdserverpb.KV/") {
			return err
		}
		return next(srv, stream)
	})
}

// deadlineOnCue returns a context whose deadline passes when expire is called.
func deadlineOnCue(t *testing.T) (ctx context.Context, expire func()) {
	cued := &cuedContext{context.Background(), make(chan struct{}), context.DeadlineExceeded}
	expire = sync.OnceFunc(func() { close(cued.done) })
	timer := time.AfterFunc(etcdtest.Ample, expire)
	t.Cleanup(func() { timer.Stop() })
	return cued, expire
}

// quorumErrorWith checks the quorum until the error holds text.
func quorumErrorWith(t *testing.T, cli *clientv3.Client, text string) *etcdx.QuorumError {
	t.Helper()
	for deadline := time.Now().Add(etcdtest.Ample); ; {
		err := etcdx.CheckQuorum(etcdtest.Context(t, 100*time.Millisecond), cli)
		if e, ok := errors.AsType[*etcdx.QuorumError](err); ok && strings.Contains(e.Error(), text) {
			return e
		}
		if time.Now().After(deadline) {
			t.Fatalf("got %v, want a QuorumError with %q", err, text)
		}
	}
}

// awaitState keeps cli in use until its first member is in this state.
func awaitState(t *testing.T, cli *clientv3.Client, state etcdx.MemberState) (m etcdx.Member) {
	t.Helper()
	etcdtest.Until(t, "the member is "+state.String(), func() bool {
		_ = etcdx.CheckQuorum(etcdtest.Context(t, 100*time.Millisecond), cli)
		m = etcdx.Members(cli)[0]
		return m.State == state
	})
	return m
}

func mustNewClientv3(t *testing.T, cfg clientv3.Config) *clientv3.Client {
	t.Helper()
	cli, err := clientv3.New(cfg)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = cli.Close() })
	return cli
}

func TestTheLabelsOfStatesAndEventsNeverChange(t *testing.T) {
	for value, want := range map[fmt.Stringer]string{
		etcdx.MemberUnknown: "unknown", etcdx.MemberHealthy: "healthy", etcdx.MemberUnreachable: "unreachable",
		etcdx.MemberUnresponsive: "unresponsive", etcdx.MemberNoLeader: "no_leader", etcdx.MemberLearner: "learner",
		etcdx.MemberOtherCluster: "other_cluster", etcdx.MemberState(-1): "unknown", etcdx.MemberOtherCluster + 1: "unknown",

		etcdx.EventMemberChanged: "member_changed", etcdx.EventCallRetried: "call_retried", etcdx.EventStreamMoved: "stream_moved",
		etcdx.EventStreamResumed: "stream_resumed", etcdx.EventLeaseLost: "lease_lost", etcdx.EventClusterChanged: "cluster_changed",
		etcdx.EventsDropped: "events_dropped", etcdx.EventKind(-1): "unknown", etcdx.EventsDropped + 1: "unknown",
	} {
		if got := value.String(); got != want {
			t.Errorf("%T %d is %q, want %q", value, value, got, want)
		}
	}
}

func TestMembersAndAQuorumErrorDescribeEachEndpointInOrder(t *testing.T) {
	t.Parallel()
	began := time.Now()
	servers := map[string]*etcdtest.Server{
		"leaderless:2379": etcdtest.Start(t, etcdtest.Succeed, refusingKV(rpctypes.ErrGRPCNoLeader)),
		"learner:2379":    etcdtest.Start(t, etcdtest.Succeed, refusingKV(compat.ErrGRPCNotSupportedForLearner)),
	}
	cli := mustNew(t, dialOnly(func(ctx context.Context, addr string) (net.Conn, error) {
		if s := servers[addr]; s != nil {
			return s.Dial(ctx, addr)
		}
		return nil, errStubRefused
	}, "http://me:hunter2@down:2379", "leaderless:2379", "learner:2379"))

	_ = quorumErrorWith(t, cli, "\n  learner:2379: is a learner, which cannot show a quorum")
	err := quorumErrorWith(t, cli, quorumHeading+": context deadline exceeded"+
		"\n  http://me:xxxxx@down:2379: "+refusedText+"\n  leaderless:2379: has had no leader for ")
	checkQuorumError(t, err, false)

	states := []etcdx.MemberState{etcdx.MemberUnreachable, etcdx.MemberNoLeader, etcdx.MemberLearner}
	for _, members := range [][]etcdx.Member{err.Members, etcdx.Members(cli)} {
		for i, state := range states {
			if m := members[i]; m.State != state || m.Since.Before(began) {
				t.Errorf("member %d is %+v, want %v", i, m, state)
			}
		}
		if !errors.Is(members[0].Err, syscall.ECONNREFUSED) || !errors.Is(members[1].Err, rpctypes.ErrNoLeader) {
			t.Errorf("the causes do not match their originals: %v", members)
		}
	}
}

func TestOneMemberIsEnoughForCheckQuorumWhileOthersHang(t *testing.T) {
	t.Parallel()
	hang := grpc.StreamInterceptor(func(_ any, stream grpc.ServerStream, _ *grpc.StreamServerInfo, _ grpc.StreamHandler) error {
		<-stream.Context().Done()
		return nil
	})
	cfg := etcdtest.Start(t, etcdtest.Succeed, hang).Config()
	cfg.Endpoints = append(cfg.Endpoints, etcdtest.Start(t, etcdtest.Succeed, hang).Addr, etcdtest.Start(t, etcdtest.Succeed).Addr)
	for name, cli := range map[string]*clientv3.Client{
		"etcdx": mustNew(t, cfg), "no health": mustNew(t, cfg, etcdx.WithHealthInterval(0)), "clientv3": mustNewClientv3(t, cfg),
	} {
		for range 3 {
			if err := etcdx.CheckQuorum(etcdtest.Context(t, etcdtest.Ample), cli); err != nil {
				t.Errorf("%s: %v", name, err)
			}
		}
	}
}

func TestCheckQuorumDoesNotTakeAGatewaysRefusalOrAnEarlierProbeForProof(t *testing.T) {
	t.Parallel()
	// The probes pass, and so the member counts as healthy.
	cli := mustNew(t, etcdtest.Start(t, etcdtest.FailAlways(status.Error(codes.PermissionDenied, "not on the list"))).Config())
	awaitState(t, cli, etcdx.MemberHealthy)
	_ = quorumErrorWith(t, cli, "not on the list")
}

func TestCheckQuorumEndsWithItsContextOrItsClient(t *testing.T) {
	t.Parallel()
	cli := mustNew(t, dialOnly(refuseDial, "down:2379"))
	canceled, cancel := context.WithCancel(t.Context())
	cancel()
	if err := etcdx.CheckQuorum(canceled, cli); !errors.Is(err, context.Canceled) || os.IsTimeout(err) {
		t.Errorf("got %v, want a cancellation", err)
	}

	time.AfterFunc(50*time.Millisecond, func() { _ = cli.Close() })
	for _, when := range []string{"during", "after"} {
		err := etcdx.CheckQuorum(etcdtest.Context(t, etcdtest.Ample), cli)
		e, ok := errors.AsType[*etcdx.QuorumError](err)
		if !ok || e.Members[0].Err == nil {
			t.Fatalf("%s Close: got %v", when, err)
		}
		checkEverySpelling(t, err, answers{class: "closed", code: codes.Unavailable})
	}
}

func TestAPlainClientGetsWhatCanBeKnown(t *testing.T) {
	t.Parallel()
	cfg := dialOnly(refuseDial, "a:2379", "b:2379")
	cli := mustNewClientv3(t, cfg)
	const why = "connection refused; this is the latest failure of any endpoint"
	_ = quorumErrorWith(t, cli, "\n  a:2379: "+why+", and may not be this one's\n  b:2379: "+why)
	if got, want := etcdx.Members(cli), []etcdx.Member{{Endpoint: "a:2379"}, {Endpoint: "b:2379"}}; !slices.Equal(got, want) {
		t.Errorf("got %v, want %v", got, want)
	}
}

func TestOnlyWithDeadlineCausesIsADeadlineWithNoQuorumExplained(t *testing.T) {
	t.Parallel()
	server := etcdtest.Start(t, etcdtest.Succeed, refusingKV(rpctypes.ErrGRPCNoLeader))
	heldWrite := func(opts ...etcdx.Option) error {
		cli := mustNew(t, server.Config(), opts...)
		awaitState(t, cli, etcdx.MemberNoLeader)
		_, err := cli.Put(etcdtest.Context(t, 500*time.Millisecond), "key", "value")
		return err
	}
	checkQuorumError(t, heldWrite(etcdx.WithDeadlineCauses()), false)
	for _, err := range []error{heldWrite(), heldWrite(etcdx.WithDeadlineCauses(), etcdx.WithPlainErrors())} {
		if !identical(err, context.DeadlineExceeded) {
			t.Errorf("got %v, want the bare error", err)
		}
	}
}

func checkQuorumError(t *testing.T, err error, maybeApplied bool) {
	t.Helper()
	if _, ok := errors.AsType[*etcdx.QuorumError](err); !ok || !errors.Is(err, context.DeadlineExceeded) ||
		!os.IsTimeout(err) || status.Code(err) != codes.Unavailable {
		t.Fatalf("got %T with the code %v: %v", err, status.Code(err), err)
	}
	checkEverySpelling(t, err, answers{class: "unavailable", code: codes.Unavailable, transient: true, maybeApplied: maybeApplied})
}

// loseLeaderOnPut has a stub server lose its leader when it gets a Put, which it
// leaves to answer.
func loseLeaderOnPut(answer func(context.Context) error) grpc.ServerOption {
	var lost atomic.Bool
	return grpc.StreamInterceptor(func(srv any, stream grpc.ServerStream, info *grpc.StreamServerInfo, next grpc.StreamHandler) error {
		switch {
		case info.FullMethod == putMethod:
			lost.Store(true)
			return answer(stream.Context())
		case lost.Load():
			return rpctypes.ErrGRPCNoLeader
		default:
			return next(srv, stream)
		}
	})
}

func TestAWriteThatWasUnansweredWhenTheQuorumWentMayHaveBeenApplied(t *testing.T) {
	t.Parallel()
	server := etcdtest.Start(t, etcdtest.Succeed, loseLeaderOnPut(func(ctx context.Context) error { <-ctx.Done(); return nil }))
	ctx, expire := deadlineOnCue(t)
	cli := mustNew(t, server.Config(), etcdx.WithDeadlineCauses(), etcdx.WithObserver(func(e etcdx.Event) {
		if e.State == etcdx.MemberNoLeader {
			expire()
		}
	}))
	_, err := cli.Put(ctx, "key", "value")
	checkQuorumError(t, err, true)
}

func TestAWriteThatWasRefusedUnreadAndAwaitsItsRetryWasNotApplied(t *testing.T) {
	t.Parallel()
	cfg := etcdtest.Start(t, etcdtest.Succeed, loseLeaderOnPut(func(context.Context) error { return errProposalDropped })).Config()
	ctx, expire := deadlineOnCue(t)
	var cli *clientv3.Client
	recordLogs(&cfg)
	// The line is written by the Put itself, between its attempts.
	cfg.Logger = cfg.Logger.WithOptions(zap.Hooks(func(e zapcore.Entry) error {
		if e.Message == "etcdx: sending a call again" {
			awaitState(t, cli, etcdx.MemberNoLeader)
			expire()
		}
		return nil
	}))
	cli = mustNew(t, cfg, etcdx.WithDeadlineCauses())
	_, err := cli.Put(ctx, "key", "value")
	checkQuorumError(t, err, false)
}

func TestADeadlineThatPassedWithAQuorumStaysBare(t *testing.T) {
	t.Parallel()
	ctx, expire := deadlineOnCue(t)
	// On a busy machine a probe can be overdue, and then no quorum is known. So none
	// is due, and the call is not on its way for long enough to set one off.
	cfg := etcdtest.Start(t, etcdtest.Succeed).Config()
	answering(&cfg, putMethod, func() error { expire(); return errBareDeadline })
	cli := mustNew(t, cfg, etcdx.WithDeadlineCauses(), etcdx.WithHealthInterval(time.Hour))
	awaitState(t, cli, etcdx.MemberHealthy)
	if _, err := cli.Put(ctx, "key", "value"); !identical(err, context.DeadlineExceeded) {
		t.Errorf("got %v, want the bare error", err)
	}
}

// answering has an interceptor of the caller's answer one method in the server's place.
func answering(cfg *clientv3.Config, only string, answer func() error) {
	cfg.DialOptions = append(cfg.DialOptions, grpc.WithChainUnaryInterceptor(
		func(ctx context.Context, method string, req, reply any, cc *grpc.ClientConn, invoker grpc.UnaryInvoker, opts ...grpc.CallOption) error {
			if method == only {
				return answer()
			}
			return invoker(ctx, method, req, reply, cc, opts...)
		}))
}

var errBareDeadline = status.FromContextError(context.DeadlineExceeded).Err()

func TestTheServersOwnProposalTimeoutIsUnavailableAndIsNotResent(t *testing.T) {
	t.Parallel()
	for name, ctx := range map[string]context.Context{"a deadline": etcdtest.Context(t, etcdtest.Ample), "no deadline": t.Context()} {
		server := etcdtest.Start(t, etcdtest.FailFirst(1, errBareDeadline))
		_, err := mustNew(t, server.Config()).Put(ctx, "key", "value")
		if !errors.Is(err, rpctypes.ErrTimeout) || server.Count(putMethod) != 1 {
			t.Fatalf("%s: got %v after %d attempts", name, err, server.Count(putMethod))
		}
		checkEverySpelling(t, err, answers{class: "unavailable", code: codes.Unavailable, transient: true, maybeApplied: true})
	}
}

func TestAnInterceptorsDeadlineIsNotTakenForTheServers(t *testing.T) {
	t.Parallel()
	for _, want := range []error{errBareDeadline, context.DeadlineExceeded} {
		cfg, attempts := etcdtest.Start(t, etcdtest.Succeed).Config(), 0
		answering(&cfg, putMethod, func() error { attempts++; return want })
		if _, err := mustNew(t, cfg).Put(etcdtest.Context(t, etcdtest.Ample), "key", "value"); !identical(err, want) || attempts != 1 {
			t.Errorf("got %v after %d attempts, want %v after one", err, attempts, want)
		}
	}
}

func TestRejectOldClusterFailsIfAnInterceptorKeepsTheVersionFromIt(t *testing.T) {
	t.Parallel()
	cfg := etcdtest.Start(t, func(_ string, _ int, stream grpc.ServerStream) error {
		return stream.SendMsg(&pb.StatusResponse{Header: &pb.ResponseHeader{}, Version: "3.0.0"})
	}).Config()
	cfg.RejectOldCluster = true
	for _, want := range []error{context.DeadlineExceeded, context.Canceled} {
		for _, cfg.DialTimeout = range []time.Duration{0, etcdtest.Ample} {
			cfg.DialOptions = nil
			answering(&cfg, statusMethod, func() error { return want })
			if err := mustFailNew(t, cfg); !errors.Is(err, want) {
				t.Errorf("got %v, want %v", err, want)
			}
		}
	}
}
