package logins

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"testing"

	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/etcdx/etcdx/integration/internal/cluster"
	"github.com/etcdx/etcdx/integration/internal/kit"
	"github.com/etcdx/etcdx/integration/internal/subject"
	"github.com/etcdx/etcdx/internal/compat"
)

// aroundLogins has f make each login of a client from cfg.
func aroundLogins(cfg *clientv3.Config, f func(logIn func() error) error) {
	cfg.DialOptions = append(cfg.DialOptions, grpc.WithChainUnaryInterceptor(
		func(ctx context.Context, method string, req, reply any, cc *grpc.ClientConn, invoke grpc.UnaryInvoker, opts ...grpc.CallOption) error {
			send := func() error { return invoke(ctx, method, req, reply, cc, opts...) }
			if method == compat.MethodAuthenticate {
				return f(send)
			}
			return send()
		}))
}

func TestCallsWhoseTokenHasExpiredShareOneLoginDuringAnElection(t *testing.T) {
	const clients, putsEach = 5, 30
	kit.NeedsMembers(t)
	t.Parallel()
	expiry := kit.StaleTokens["simple, expired"]
	expiry.Config.Size = 3
	c := cluster.Start(t, expiry.Config)
	leader := c.Leader()
	var logins, failed atomic.Int32
	cfg := kit.Through(c.ClientConfig(), c.Followers()...)
	aroundLogins(&cfg, func(logIn func() error) error {
		err := logIn()
		if err == nil {
			logins.Add(1)
		}
		return err
	})
	var all []*clientv3.Client
	for range clients {
		all = append(all, subject.Start(t, cfg))
	}
	expiry.Spoil(t, c)
	leader.Kill()

	logins.Store(0)
	var wg sync.WaitGroup
	for i := range clients * putsEach {
		wg.Go(func() {
			if _, err := all[i%clients].Put(kit.Bounded(t), "key", "value"); err != nil {
				failed.Add(1)
			}
		})
	}
	wg.Wait()
	t.Logf("%d logins, and %d Puts failed", logins.Load(), failed.Load())
	// A member that has yet to apply a login refuses its token, which calls for another.
	if logins.Load() > 3*clients || failed.Load() > 0 {
		t.Errorf("%d clients logged in %d times, and %d Puts failed", clients, logins.Load(), failed.Load())
	}
}

func TestAWatchOutlastsALoginThatEtcdHasNotRefused(t *testing.T) {
	t.Parallel()
	c := cluster.Start(t, cluster.Config{Auth: true, JWT: true})
	cfg := c.ClientConfig()
	failures := make(chan error, 2)
	aroundLogins(&cfg, func(logIn func() error) error {
		select {
		case err := <-failures:
			return err
		default:
			return logIn()
		}
	})
	watch := kit.Watch(t, subject.Start(t, cfg), "key")
	failures <- status.Error(codes.ResourceExhausted, "too many requests")
	failures <- errors.New("the vault is sealed")
	kit.ConfinedUser(t, c.Cluster) // a change to auth makes the token stale
	c.Members[0].Kill()
	c.Restart(c.Members[0])
	kit.Put(t, c, "key", "value")
	kit.ExpectEvent(t, watch, "value")
	if len(failures) > 0 {
		t.Error("the watch needed no login")
	}
}
