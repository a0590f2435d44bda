package login_test

import (
	"context"
	"encoding/base64"
	"errors"
	"fmt"
	"sync/atomic"
	"testing"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/etcdx/etcdx/internal/etcdtest"
)

var streamInterceptors = map[string]grpc.DialOption{
	"under clientv3's interceptor": grpc.EmptyDialOption{},
	"with that displaced": grpc.WithStreamInterceptor(func(ctx context.Context, desc *grpc.StreamDesc, cc *grpc.ClientConn, method string, open grpc.Streamer, opts ...grpc.CallOption) (grpc.ClientStream, error) {
		return open(ctx, desc, cc, method, opts...)
	}),
}

func TestStreamsShareATokenAndTheLoginThatReplacesIt(t *testing.T) {
	for name, opt := range streamInterceptors {
		withClient(t, func(f fixture) {
			watches := func(prefix string) func() {
				return func() {
					together(10, func(i int) {
						if err := f.watch(fmt.Sprint(prefix, i)); err != nil {
							f.Error(name, err)
						}
					})
				}
			}
			f.On("Authenticate", 200*time.Millisecond, nil)
			before := f.logins(watches("before"))
			f.Revoke()
			if after := f.logins(watches("after")); before != 0 || after != 1 {
				f.Errorf("%s: %d logins with a good token, and %d with a stale one", name, before, after)
			}
		}, opt)
	}
}

func TestALoginThatHangsHoldsUpNoOtherStream(t *testing.T) {
	withClient(t, func(f fixture) {
		f.Revoke()
		f.On("Authenticate", time.Hour, nil)
		go func() { _ = f.watch("hangs") }()
		time.Sleep(time.Second)
		f.On("Authenticate", 0, nil)
		etcdtest.Check(f, f.watch("other"))
	})
}

// Logins are slowest when a whole fleet makes them, as after a restart.
func TestALeaseBehindASlowLoginCausesFewMore(t *testing.T) {
	withClient(t, func(f fixture) {
		f.Revoke()
		f.On("Authenticate", time.Hour, nil)
		n := f.logins(func() {
			for id := range clientv3.LeaseID(25) { // each waits 5 s for its first renewal
				_, err := f.cli.KeepAlive(f.Context(), id+1)
				etcdtest.Check(f, err)
				time.Sleep(time.Second)
			}
		})
		if n > 3 {
			f.Errorf("%d logins, want one that has the turn, one that has the spare turn, and the stream's", n)
		}
	})
}

// Such a member earns a lease no time, so the lease depends on the quorum read.
func TestAQuorumReadsLoginThatHangsCostsNoLease(t *testing.T) {
	withClient(t, func(f fixture) {
		f.Set(func(rules *etcdtest.GuardRules) { rules.Version, rules.Renews = "3.5.12", true })
		f.Disconnect() // so that the version is asked for again
		renewals, err := f.cli.KeepAlive(f.Context(), 1)
		etcdtest.Check(f, err)
		time.Sleep(20 * time.Second)

		var logins atomic.Int32
		f.Set(func(rules *etcdtest.GuardRules) {
			rules.Before = func(ctx context.Context, r etcdtest.Request) error {
				if r.Method == "Authenticate" && logins.Add(1) == 1 {
					<-ctx.Done()
				}
				return ctx.Err()
			}
		})
		f.Revoke()
		for began := time.Now(); time.Since(began) < time.Minute; {
			if _, open := <-renewals; !open {
				f.Fatalf("the channel closed after %v", time.Since(began))
			}
		}
		if logins.Load() != 2 {
			f.Errorf("%d logins", logins.Load())
		}
	})
}

func TestOnlyEtcdsRefusalOfItsLoginEndsAWatch(t *testing.T) {
	for failure, want := range map[error]error{
		status.Error(codes.ResourceExhausted, "too many requests"): nil,
		errors.New("the vault is sealed"):                          nil,
		rpctypes.ErrGRPCAuthFailed:                                 rpctypes.ErrAuthFailed,
	} {
		withClient(t, func(f fixture) {
			f.Revoke()
			f.On("Authenticate", 0, failure)
			result := make(chan error, 1)
			go func() { result <- f.watch("only") }()
			time.Sleep(time.Second)
			f.On("Authenticate", 0, nil)
			if err := <-result; !errors.Is(err, want) {
				f.Errorf("after %v got %v, want %v", failure, err, want)
			}
		})
	}
}

func TestNoStreamOpensWithAJWTThatHasExpired(t *testing.T) {
	for name, opt := range streamInterceptors {
		withClient(t, func(f fixture) {
			f.Set(func(r *etcdtest.GuardRules) {
				r.Token = func(int) string {
					claims := fmt.Appendf(nil, `{"exp":%d}`, time.Now().Add(time.Minute).Unix())
					return "header." + base64.RawURLEncoding.EncodeToString(claims) + ".signature"
				}
			})
			f.Revoke()
			f.mustPut()
			time.Sleep(time.Minute)
			f.Revoke()
			if got := f.During("Watch", func() { etcdtest.Check(f, f.watch("only")) }); len(got) != 1 {
				f.Errorf("%s: the streams were %v", name, got)
			}
		}, opt)
	}
}

func TestProbesCarryNoTokenThatClientv3HasBeenGiven(t *testing.T) {
	withClient(t, func(f fixture) {
		etcdtest.Check(f, f.watch("keeps the member probed"))
		f.Revoke()
		f.mustPut()
		probes := f.During("Range", func() { time.Sleep(10 * time.Second) })
		if len(probes) == 0 || probes[0].Token != "" {
			f.Errorf("the probes were %v", probes)
		}
	})
}

// ownAuth is a program's own way to a token.
type ownAuth struct {
	clientv3.Auth
	token string
	calls *atomic.Int32
}

func (a ownAuth) Authenticate(context.Context, string, string) (*clientv3.AuthenticateResponse, error) {
	a.calls.Add(1)
	return &clientv3.AuthenticateResponse{Token: a.token}, nil
}

func TestAStreamCarriesTheTokenOfAnAuthFieldThatTheProgramHasSet(t *testing.T) {
	withClient(t, func(f fixture) {
		f.cli.Auth = ownAuth{token: "theirs", calls: new(atomic.Int32)}
		if got := f.During("Watch", func() { _ = f.watch("only") }); got[0].Token != "theirs" {
			f.Errorf("the streams were %v", got)
		}
	})
}

func TestProbesDoNotKeepCallingAnAuthFieldThatTheProgramHasSet(t *testing.T) {
	withClient(t, func(f fixture) {
		etcdtest.Check(f, f.watch("keeps the member probed"))
		f.Revoke()
		f.mustPut()
		auth := ownAuth{calls: new(atomic.Int32)}
		f.Set(func(*etcdtest.GuardRules) { f.cli.Auth = auth })
		f.mustPut() // which orders that before the probes
		time.Sleep(time.Minute)
		if n := auth.calls.Load(); n > 1 {
			f.Errorf("it was called %d times", n)
		}
	})
}
