package sidecall_test

import (
	"context"
	"slices"
	"testing"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/etcdx/etcdx"
	"github.com/etcdx/etcdx/internal/etcdtest"
)

func TestTheStatusIsAskedForOnceThereIsAToken(t *testing.T) {
	for _, login := range []time.Duration{10 * time.Millisecond, 100 * time.Millisecond} {
		withMember(t, func(f *fixture) {
			f.Set(func(rules *etcdtest.GuardRules) {
				rules.Before = func(_ context.Context, r etcdtest.Request) error {
					time.Sleep(map[string]time.Duration{"Authenticate": login, "Txn": 50 * time.Millisecond}[r.Method])
					return nil
				}
			})
			if got := f.During("Status", func() { f.start() }); len(got) == 0 || got[0].Token != "token-1" {
				f.Errorf("after a login of %v the requests were %v", login, got)
			}
		})
	}
}

func TestAStatusThatWasRefusedForItsTokenIsAskedForAfterTheNextLogin(t *testing.T) {
	withMember(t, func(f *fixture) {
		f.start()
		f.Revoke()
		f.Disconnect()
		etcdtest.Check(f, etcdx.CheckQuorum(f.Context(), f.cli)) // which connects again
		time.Sleep(time.Minute)
		sent := f.During("", func() {
			_, err := f.cli.Put(f.Context(), "key", "value")
			etcdtest.Check(f, err)
			time.Sleep(5 * time.Second)
		})
		if !slices.Contains(sent, etcdtest.Request{Method: "Status", Token: "token-2", Probe: true}) {
			f.Errorf("the requests were %v", sent)
		}
	})
}

func TestAProbeThatAnInterceptorAnswersItselfSaysNothingOfTheMember(t *testing.T) {
	withMember(t, func(f *fixture) {
		f.start(grpc.WithChainUnaryInterceptor(func(ctx context.Context, method string, req, reply any, cc *grpc.ClientConn, invoke grpc.UnaryInvoker, opts ...grpc.CallOption) error {
			if etcdx.IsProbe(ctx) {
				return nil
			}
			return invoke(ctx, method, req, reply, cc, opts...)
		}))
		f.keepProbed()
		time.Sleep(10 * time.Second)
		if state := etcdx.Members(f.cli)[0].State; state == etcdx.MemberHealthy {
			f.Errorf("the member is %v", state)
		}
	})
}

func TestProbesThatGetNoHeaderAreNoTightLoop(t *testing.T) {
	withMember(t, func(f *fixture) {
		f.start()
		f.keepProbed()
		f.On("Txn", time.Millisecond, status.Error(codes.PermissionDenied, "by the gateway"))
		if n := len(f.During("", func() { time.Sleep(10 * time.Second) })); n > 30 {
			f.Errorf("%d requests in 10 s", n)
		}
	})
}

func TestAStatusThatIsOnlyLateIsWaitedForAndCostsNoLogin(t *testing.T) {
	withMember(t, func(f *fixture) {
		f.start()
		f.Set(func(rules *etcdtest.GuardRules) {
			rules.Before = func(_ context.Context, r etcdtest.Request) error {
				if r.Probe {
					time.Sleep(2500 * time.Millisecond)
				}
				return nil
			}
		})
		f.Disconnect()
		if logins := f.During("Authenticate", func() { f.keepProbed(); time.Sleep(time.Minute) }); len(logins) > 0 {
			f.Errorf("%d logins", len(logins))
		}
	})
}

// On etcd 3.4 a member with no leader answers a MemberList, and so would seem to have found one.
func TestAMemberListIsNotTakenForALeaderWhileTheVersionIsUnknown(t *testing.T) {
	withMember(t, func(f *fixture) {
		elected := time.Now().Add(500 * time.Millisecond)
		f.Set(func(rules *etcdtest.GuardRules) {
			rules.Before = func(ctx context.Context, r etcdtest.Request) error {
				requiresLeader := len(metadata.ValueFromIncomingContext(ctx, rpctypes.MetadataRequireLeaderKey)) > 0
				switch {
				case !time.Now().Before(elected), r.Method == "Txn":
				case requiresLeader:
					return rpctypes.ErrGRPCNoLeader
				case r.Method == "MemberList":
					f.Error("the client waits for a leader with a MemberList")
				default:
					time.Sleep(time.Until(elected))
				}
				return nil
			}
		})
		f.start()
	})
}
