package sidecall_test

import (
	"context"
	"sync"
	"testing"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/etcdx/etcdx"
	"github.com/etcdx/etcdx/internal/etcdtest"
	"github.com/etcdx/etcdx/internal/sidecall"
)

func TestACallerWhomTheProbesReadingsSuitSendsNoRead(t *testing.T) {
	withMember(t, func(f *fixture) {
		f.start()
		f.keepProbed()
		time.Sleep(3 * time.Second)
		reads := f.During("Range", func() {
			for range 30 {
				notBefore := time.Now().Add(-2500 * time.Millisecond)
				if r, err := f.caller.Reading(f.Context(), notBefore); err != nil || !r.ReadAt.After(notBefore) || r.Revision != 1 {
					f.Fatalf("got %+v and %v", r, err)
				}
				time.Sleep(time.Second)
			}
		})
		if len(reads) > 16 {
			f.Errorf("%d quorum reads in 30 s", len(reads))
		}
	})
}

func TestManyQuorumChecksShareFewReads(t *testing.T) {
	withMember(t, func(f *fixture) {
		f.start()
		f.On("Range", 5*time.Millisecond, nil)
		reads := f.During("Range", func() {
			var wg sync.WaitGroup
			for range 1000 {
				wg.Go(func() {
					if err := etcdx.CheckQuorum(f.Context(), f.cli); err != nil {
						f.Error(err)
					}
				})
				time.Sleep(10 * time.Microsecond)
			}
			wg.Wait()
		})
		if len(reads) > 4 {
			f.Errorf("1000 checks in 10 ms sent %d reads", len(reads))
		}
	})
}

func TestAQuorumCheckTakesNoReadThatBeganBeforeIt(t *testing.T) {
	withMember(t, func(f *fixture) {
		f.start()
		f.On("Range", 30*time.Millisecond, nil)
		earlier := make(chan error, 1)
		go func() { earlier <- etcdx.CheckQuorum(f.Context(), f.cli) }()
		f.On("Range", time.Hour, nil)
		if later := etcdx.CheckQuorum(etcdtest.Context(f, time.Minute), f.cli); later == nil || <-earlier != nil {
			f.Errorf("the check that began after the quorum was lost got %v", later)
		}
	})
}

func TestAQuorumCheckAsksAgainBesideAReadThatHangs(t *testing.T) {
	withMember(t, func(f *fixture) {
		f.start()
		f.On("Range", time.Hour, nil)
		result := make(chan error, 1)
		go func() { result <- etcdx.CheckQuorum(etcdtest.Context(f, 200*time.Millisecond), f.cli) }()
		f.On("Range", 0, nil)
		etcdtest.Check(f, <-result)
	})
}

func TestALockedBackendProvesNoQuorum(t *testing.T) {
	withMember(t, func(f *fixture) {
		f.start()
		f.On("Txn", time.Hour, nil)
		if etcdx.CheckQuorum(etcdtest.Context(f, time.Minute), f.cli) == nil {
			f.Error("a refusal alone has passed the check")
		}
	})
}

func TestAQuorumCheckNeedsNoTransactions(t *testing.T) {
	withMember(t, func(f *fixture) {
		f.start()
		f.On("Txn", 0, rpctypes.ErrGRPCInvalidAuthToken)
		etcdtest.Check(f, etcdx.CheckQuorum(etcdtest.Context(f, time.Minute), f.cli))
	})
}

func TestAReadingFromTwoRequestsProvesNoTerm(t *testing.T) {
	withMember(t, func(f *fixture) {
		f.start()
		if r := f.caller.Cluster(); !r.Linearizable || r.ProvesTerm {
			f.Errorf("a probe that was refused gave %+v", r)
		}
		if r, err := f.caller.QuorumRead(f.Context()); err != nil || !r.ProvesTerm || f.caller.Cluster() != r {
			f.Errorf("got %+v and %v, and the latest is %+v", r, err, f.caller.Cluster())
		}
	})
}

func TestAUserWhoMayNotReadLearnsTheTermInOneRoundTrip(t *testing.T) {
	withMember(t, func(f *fixture) {
		f.start()
		f.On("Range", 0, rpctypes.ErrGRPCPermissionDenied)
		var err error
		sent := methodsOf(f.During("", func() { _, err = f.caller.QuorumRead(f.Context()) }))
		if sent != "MemberList" || err != nil {
			f.Errorf("sent %s, and got %v", sent, err)
		}
	})
}

func TestAUserWhoMayNotReadLearnsTheTermAlthoughAGatewayFailsEveryMemberList(t *testing.T) {
	withMember(t, func(f *fixture) {
		f.start()
		f.On("Range", 0, rpctypes.ErrGRPCPermissionDenied)
		f.On("MemberList", 0, status.Error(codes.Unavailable, "no route"))
		for range 2 {
			if r, err := f.caller.QuorumRead(f.Context()); err != nil || !r.ProvesTerm {
				f.Errorf("got %+v and %v", r, err)
			}
		}
	})
}

func TestAStrayGivesNoTerm(t *testing.T) {
	withMember(t, func(f *fixture) {
		f.start()
		f.Set(func(r *etcdtest.GuardRules) { r.Cluster = 2 })
		if r, err := f.caller.QuorumRead(f.Context()); err == nil {
			f.Errorf("got %+v", r)
		}
	})
}

func TestALimiterOnUnaryCallsHoldsUpNoReadForATerm(t *testing.T) {
	withMember(t, func(f *fixture) {
		full := make(chan struct{})
		f.start(grpc.WithChainUnaryInterceptor(func(ctx context.Context, method string, req, reply any, cc *grpc.ClientConn, invoke grpc.UnaryInvoker, opts ...grpc.CallOption) error {
			select {
			case <-full:
				<-ctx.Done()
			default:
			}
			return invoke(ctx, method, req, reply, cc, opts...)
		}))
		close(full)
		_, err := f.caller.QuorumRead(etcdtest.Context(f, time.Minute))
		etcdtest.Check(f, err)
	})
}

func TestOnlyAClientOfEtcdxsHasACaller(t *testing.T) {
	withMember(t, func(f *fixture) {
		f.start()
		cfg := f.Config()
		cfg.Context = f.cli.Ctx()
		plain, err := clientv3.New(cfg)
		etcdtest.Check(f, err)
		defer func() { _ = plain.Close() }()
		for cli, want := range map[*clientv3.Client]bool{f.cli: true, plain: false, new(clientv3.Client): false} {
			if _, got := sidecall.Of(cli); got != want {
				f.Errorf("got %v, want %v", got, want)
			}
		}
	})
}
