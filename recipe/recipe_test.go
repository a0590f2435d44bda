package recipe

import (
	"context"
	"errors"
	"iter"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/goleak"
	"google.golang.org/grpc/resolver"

	"github.com/etcdx/etcdx"
	"github.com/etcdx/etcdx/internal/etcdtest"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func errOf[T any](_ T, err error) error { return err }

func lastErr[T any](loop iter.Seq2[T, error]) (err error) {
	for _, err = range loop {
	}
	return err
}

func TestBadInputIsRefusedBeforeAnyCall(t *testing.T) {
	ctx := t.Context()
	c := clientv3.NewCtxClient(ctx)
	c.KV, c.Watcher, c.Lease = struct{ clientv3.KV }{}, struct{ clientv3.Watcher }{}, struct{ clientv3.Lease }{} // any call panics
	once := NewOnce(c, "receipts/")
	commit := once.Commit
	same := func(old []byte) ([]byte, error) { return old, nil }
	noKey := []clientv3.Op{clientv3.OpPut("", "value")}
	for _, tc := range []struct {
		err  error
		want string
	}{
		{errOf(Register(ctx, c, "", "value", time.Second)), "the key to register is empty"},
		{errOf(Register(ctx, c, "key", "value", 10)), "the TTL is 10ns, and must be at least 1s"},
		{errOf(Campaign(ctx, c, "", "value", time.Second)), "the election's prefix is empty"},
		{errOf(Campaign(ctx, c, "prefix", "value", 999*time.Millisecond)), "the TTL is 999ms"},
		{errOf(Lock(ctx, c, "", time.Second)), "the lock's prefix is empty"},
		{errOf(Lock(ctx, c, "prefix", 0)), "the TTL is 0s"},
		{errOf(TryLock(ctx, c, "", time.Second)), "the lock's prefix is empty"},
		{errOf(Lock(ctx, nil, "prefix", time.Second)), "the client is nil"},
		{lastErr(Leaders(ctx, c, "")), "the election's prefix is empty"},
		{lastErr(ListWatchKey(ctx, c, "")), "the key to follow is empty"},
		{errOf(NewResolver(c).Build(resolver.Target{}, nil, resolver.BuildOptions{})), "names no service"},
		{errOf(once.Update(ctx, "", same)), "the key to update is empty"},
		{errOf(once.Update(ctx, "key", nil)), `the function that changes "key" is nil`},
		{errOf(NewOnce(c, "").Update(ctx, "key", same)), "the receipt prefix is empty"},
		{errOf(NewOnce(c, "").Commit(ctx, nil, nil, nil)), "the receipt prefix is empty"},
		{errOf(commit(ctx, []clientv3.Cmp{unchanged("", 0)}, nil, nil)), "a key in the transaction is empty"},
		{errOf(commit(ctx, nil, noKey, nil)), "a key in the transaction is empty"},
		{errOf(commit(ctx, nil, nil, []clientv3.Op{clientv3.OpTxn(nil, nil, noKey)})), "a key in the transaction is empty"},
	} {
		if etcdx.Classify(tc.err) != etcdx.ClassInvalid || !strings.Contains(tc.err.Error(), tc.want) {
			t.Errorf("got %v, want an invalid argument that says %q", tc.err, tc.want)
		}
	}
}

// leftCluster is a lease client whose leases belong to a cluster that it has left.
type leftCluster struct{ clientv3.Lease }

func (leftCluster) KeepAlive(context.Context, clientv3.LeaseID) (<-chan *clientv3.LeaseKeepAliveResponse, error) {
	return nil, etcdx.ErrClusterChanged
}

// Each lapse costs the next commit a round trip.
func TestOnceStopsRenewingALeaseOfAnotherCluster(t *testing.T) {
	etcdtest.OnFakeClock(t, func(t *testing.T) {
		c := clientv3.NewCtxClient(t.Context())
		c.Lease = leftCluster{}
		once := NewOnce(c, "receipts/")
		defer time.AfterFunc(time.Minute, once.cancel).Stop()
		once.renew(&lease{id: 1})
		if n := once.lapses.Load(); n != 1 {
			t.Errorf("there were %d lapses", n)
		}
	})
}

// electing is a cluster that has no quorum until a time.
type electing struct {
	clientv3.KV
	until time.Time
}

func (e electing) Get(ctx context.Context, _ string, _ ...clientv3.OpOption) (*clientv3.GetResponse, error) {
	return &clientv3.GetResponse{}, answerAfter(ctx, time.Until(e.until))
}

// script runs write on a fake clock, beginning with an election. Attempts are numbered from 1.
func script(ctx context.Context, election time.Duration, attempt func(ctx context.Context, nth int) error) (winner, attempts int, took time.Duration, err error) {
	var count atomic.Int64
	start := time.Now()
	c := &clientv3.Client{KV: electing{until: start.Add(election)}}
	winner, err = write(ctx, c, 0, func(ctx context.Context) (int, error) {
		nth := int(count.Add(1))
		return nth, attempt(ctx, nth)
	})
	return winner, int(count.Load()), time.Since(start), err
}

func answerAfter(ctx context.Context, d time.Duration) error {
	select {
	case <-time.After(d):
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

func TestAWriteSucceedsSoonAfterAnElectionOfAnyLength(t *testing.T) {
	for election := time.Second; election <= 7*time.Second; election += 130 * time.Millisecond {
		etcdtest.OnFakeClock(t, func(t *testing.T) {
			start := time.Now()
			_, attempts, took, err := script(t.Context(), election, func(ctx context.Context, _ int) error {
				if time.Since(start) < election {
					return answerAfter(ctx, time.Hour)
				}
				return nil
			})
			if err != nil || took > election+time.Second || attempts != 2 {
				t.Errorf("after an election of %v: %v at %v, in %d attempts", election, err, took, attempts)
			}
		})
	}
}

// Behind a gateway, several in a row can reach the same frozen member.
func TestAWriteSoonFollowsCopiesThatAreLostToo(t *testing.T) {
	const election = 2 * time.Second
	for lost, within := range map[int]time.Duration{2: time.Second, 4: 2 * time.Second} {
		etcdtest.OnFakeClock(t, func(t *testing.T) {
			_, _, took, err := script(t.Context(), election, func(ctx context.Context, nth int) error {
				if nth <= lost {
					return answerAfter(ctx, time.Hour)
				}
				return nil
			})
			if err != nil || took > election+within {
				t.Errorf("with %d attempts lost, got %v after %v", lost, err, took)
			}
		})
	}
}

func TestAWriteKeepsASlowFirstAttemptAndFewBesideIt(t *testing.T) {
	etcdtest.OnFakeClock(t, func(t *testing.T) {
		winner, attempts, _, err := script(t.Context(), 0, func(ctx context.Context, _ int) error { return answerAfter(ctx, time.Minute) })
		if err != nil || winner != 1 || attempts > 40 {
			t.Errorf("attempt %d of %d gave %v", winner, attempts, err)
		}
	})
}

func TestAWriteOutlastsALongRoundTripAfterALostAttempt(t *testing.T) {
	etcdtest.OnFakeClock(t, func(t *testing.T) {
		_, _, took, err := script(t.Context(), 0, func(ctx context.Context, nth int) error {
			if nth == 1 {
				return answerAfter(ctx, time.Hour)
			}
			return answerAfter(ctx, 3*time.Second)
		})
		if err != nil || took > 15*time.Second {
			t.Errorf("got %v after %v", err, took)
		}
	})
}

func TestAWriteStopsAtAPermanentError(t *testing.T) {
	for failure, want := range map[error]int{rpctypes.ErrPermissionDenied: 1, rpctypes.ErrNoSpace: 2} {
		etcdtest.OnFakeClock(t, func(t *testing.T) {
			_, attempts, _, err := script(t.Context(), 0, func(context.Context, int) error { return failure })
			if !errors.Is(err, failure) || attempts != want {
				t.Errorf("got %v after %d attempts, want %v after %d", err, attempts, failure, want)
			}
		})
	}
}

func TestAWriteBacksOffAndNamesTheLastFailure(t *testing.T) {
	etcdtest.OnFakeClock(t, func(t *testing.T) {
		ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
		defer cancel()
		_, attempts, _, err := script(ctx, 0, func(context.Context, int) error { return rpctypes.ErrTooManyRequests })
		if !errors.Is(err, context.DeadlineExceeded) || !errors.Is(err, rpctypes.ErrTooManyRequests) || attempts > 100 {
			t.Errorf("got %v after %d attempts", err, attempts)
		}
	})
}

func TestTheResolverTakesOnlyAddresses(t *testing.T) {
	for value, want := range map[string]string{
		`{"Op":0,"Addr":"10.0.0.1:80","Metadata":{"zone":"a"}}`: "10.0.0.1:80",
		"host:80\n":        "host:80",
		"[::1]:80":         "[::1]:80",
		"unix:///run/sock": "unix:///run/sock",
		"":                 "",
		"host":             "",
		"host:99999":       "",
		"http://host":      "",
		"user@host:80":     "",
		"two words:80":     "",
		`{"Addr":""}`:      "",
		`{"port":80}`:      "",
		`{"Addr":80`:       "",
	} {
		if got, err := parseAddress([]byte(value)); got != want || (err == nil) != (want != "") {
			t.Errorf("%q: got %q, %v, want %q", value, got, err, want)
		}
	}
}
