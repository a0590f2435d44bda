package login_test

import (
	"errors"
	"testing"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
)

func TestCallsWhoseTokenWasRefusedShareOneLoginAndItsResult(t *testing.T) {
	for _, refusal := range []error{nil, rpctypes.ErrGRPCAuthFailed} {
		withClient(t, func(f fixture) {
			f.Revoke()
			f.On("Authenticate", 3*time.Second, refusal)
			n := f.logins(func() {
				together(30, func(i int) {
					time.Sleep(time.Duration(i) * 50 * time.Millisecond)
					if err := f.put(f.Context(), time.Minute); !errors.Is(err, rpctypes.Error(refusal)) {
						f.Errorf("got %v, want %v", err, refusal)
					}
				})
			})
			if n != 1 {
				f.Errorf("%d logins that gave %v", n, refusal)
			}
		})
	}
}

// With clientv3 each call has a login of its own, so one that hangs costs one call.
func TestALoginThatHangsCostsNoneOfTheCallsThatShareIt(t *testing.T) {
	withClient(t, func(f fixture) {
		f.Revoke()
		f.On("Authenticate", time.Hour, nil)
		time.AfterFunc(time.Second, func() { f.On("Authenticate", 0, nil) })
		n := f.logins(func() {
			together(10, func(int) {
				if err := f.put(f.Context(), 5*time.Second); err != nil {
					f.Error(err)
				}
			})
		})
		if n != 2 {
			f.Errorf("%d logins", n)
		}
	})
}

func TestASlowLoginIsRepeatedNoMoreThanOnceForEachCall(t *testing.T) {
	for calls := 1; calls <= 3; calls++ {
		withClient(t, func(f fixture) {
			f.Revoke()
			f.On("Authenticate", 25*time.Second, nil)
			if n := f.logins(func() { together(calls, func(int) { f.mustPut() }) }); n > calls {
				f.Errorf("%d logins for %d calls", n, calls)
			}
		})
	}
}

func TestALoginOutlastsTheCallsThatAreTooBriefForIt(t *testing.T) {
	withClient(t, func(f fixture) {
		f.Revoke()
		f.On("Authenticate", time.Second, nil)
		var err error
		n := f.logins(func() {
			for range 15 {
				err = f.put(f.Context(), 100*time.Millisecond)
			}
		})
		if n != 1 || err != nil {
			f.Errorf("after %d logins, got %v", n, err)
		}
	})
}

func TestACallThatJoinsALoginLateWaitsAsLongAsForItsOwn(t *testing.T) {
	withClient(t, func(f fixture) {
		f.Revoke()
		f.On("Authenticate", 0, rpctypes.ErrGRPCLeaderChanged)
		first, second := make(chan error, 1), make(chan error, 1)
		go func() { first <- f.put(f.Context(), time.Minute) }()
		time.Sleep(6 * time.Second)
		go func() { second <- f.put(f.Context(), time.Minute) }()
		time.Sleep(4 * time.Second)
		f.On("Authenticate", 0, nil)
		if first, second := <-first, <-second; !errors.Is(first, rpctypes.ErrLeaderChanged) || second != nil {
			f.Errorf("the first got %v, and the second %v", first, second)
		}
	})
}

func TestACallThatRequiresALeaderDoesNotWaitWithOthersForOne(t *testing.T) {
	withClient(t, func(f fixture) {
		f.Revoke()
		f.On("Authenticate", 0, rpctypes.ErrGRPCNoLeader)
		go func() { _ = f.put(f.Context(), time.Minute) }()
		time.Sleep(time.Second)
		if err := f.put(clientv3.WithRequireLeader(f.Context()), 2*time.Second); !errors.Is(err, rpctypes.ErrNoLeader) {
			f.Errorf("got %v", err)
		}
	})
}

func TestTheProgramsOwnLoginAlwaysAsksEtcd(t *testing.T) {
	withClient(t, func(f fixture) {
		resp, err := f.cli.Authenticate(f.Context(), "user", "secret")
		if err != nil || resp.Token != "token-2" {
			f.Errorf("got %v and %v", resp, err)
		}
	})
}

func TestALoginCarriesNoToken(t *testing.T) {
	withClient(t, func(f fixture) {
		f.Revoke()
		if got := f.During("Authenticate", f.mustPut); len(got) != 1 || got[0].Token != "" {
			f.Errorf("the logins were %v", got)
		}
	})
}
