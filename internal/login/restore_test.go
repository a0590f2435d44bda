package login_test

import (
	"context"
	"errors"
	"testing"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/etcdx/etcdx"
	"github.com/etcdx/etcdx/internal/etcdtest"
)

// restore has the first token hang on a new connection.
func (f fixture) restore(version string, cluster uint64, refusal error) {
	f.hangFirstToken(version, cluster, refusal)
	f.Disconnect()
}

// hangFirstToken also fails logins with refusal, unless that is nil. Servers before 3.6
// give their status whatever the token.
func (f fixture) hangFirstToken(version string, cluster uint64, refusal error) {
	f.Set(func(rules *etcdtest.GuardRules) {
		rules.Version, rules.Cluster = version, cluster
		rules.Before = func(ctx context.Context, r etcdtest.Request) error {
			ignoresToken := r.Method == "Status" && version < "3.6"
			switch {
			case r.Method == "Authenticate":
				return refusal
			case r.Token == "token-1" && !ignoresToken:
				<-ctx.Done()
				return ctx.Err()
			default:
				return nil
			}
		}
	})
}

func TestATokenThatHangsAfterARestoreIsReplaced(t *testing.T) {
	for _, version := range []string{"3.5.21", "3.7.4"} {
		withClient(t, func(f fixture) {
			f.restore(version, 1, nil)
			if err := f.put(f.Context(), 10*time.Second); err != nil {
				f.Error(version, err)
			}
		})
	}
}

func TestATokenThatHangsAndCannotBeReplacedFailsCallsWithTheReason(t *testing.T) {
	withClient(t, func(f fixture) {
		f.restore("3.7.4", 1, rpctypes.ErrGRPCAuthFailed)
		if err := f.put(f.Context(), 10*time.Second); !errors.Is(err, rpctypes.ErrAuthFailed) {
			f.Errorf("got %v", err)
		}
	})
}

var errLimited = status.Error(codes.ResourceExhausted, "too many logins")

func TestATokenThatHangsIsReplacedOnceLoginsGetThrough(t *testing.T) {
	for _, version := range []string{"3.5.21", "3.7.4"} {
		withClient(t, func(f fixture) {
			f.restore(version, 1, errLimited)
			_ = f.put(f.Context(), 3*time.Second)
			f.hangFirstToken(version, 1, nil)
			_ = f.put(f.Context(), 30*time.Second)
			if err := f.put(f.Context(), time.Second); err != nil {
				f.Error(version, err)
			}
		})
	}
}

func TestAGoodTokenOutlastsALateStatusAndALimitOnLogins(t *testing.T) {
	withClient(t, func(f fixture) {
		f.Set(func(rules *etcdtest.GuardRules) {
			rules.Before = func(_ context.Context, r etcdtest.Request) error {
				switch r.Method {
				case "Authenticate":
					return errLimited
				case "Status":
					time.Sleep(2 * time.Second)
				}
				return nil
			}
		})
		f.Disconnect()
		f.mustPut()
		time.Sleep(time.Minute)
		f.mustPut()
	})
}

func TestAnotherClusterWhereTheTokenHangsIsSentNoPassword(t *testing.T) {
	withClient(t, func(f fixture) {
		if n := f.logins(func() { f.restore("3.7.4", 2, nil); time.Sleep(5 * time.Second) }); n > 0 {
			f.Errorf("%d logins", n)
		}
	})
}

func TestAMemberThatIsSlowToGiveItsStatusCostsANewClientNoSecondLogin(t *testing.T) {
	etcdtest.OnFakeClock(t, func(t *testing.T) {
		g := etcdtest.StartGuard(t)
		g.On("Status", 3*time.Second, nil)
		logins := g.During("Authenticate", func() {
			cli, err := etcdx.New(g.Config())
			etcdtest.Check(t, err)
			time.Sleep(time.Minute)
			_ = cli.Close()
		})
		if len(logins) != 1 {
			t.Errorf("%d logins", len(logins))
		}
	})
}

func TestNoCallTakesATokenToTheClusterThatTheClientHasMovedTo(t *testing.T) {
	withClient(t, func(f fixture) {
		f.Set(func(rules *etcdtest.GuardRules) { rules.Cluster = 2 })
		f.Disconnect()
		for _, put := range f.During("Put", f.mustPut) {
			if put.Token == "token-1" {
				f.Error("a Put carried the old cluster's token")
			}
		}
	})
}
