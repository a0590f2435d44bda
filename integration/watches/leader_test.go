package watches

import (
	"context"
	"errors"
	"sync/atomic"
	"testing"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"
	"google.golang.org/grpc"

	"github.com/etcdx/etcdx/integration/internal/cluster"
	"github.com/etcdx/etcdx/integration/internal/kit"
	"github.com/etcdx/etcdx/integration/internal/proxy"
	"github.com/etcdx/etcdx/integration/internal/subject"
)

// The server ends such a stream after three election timeouts without a leader.
func TestAWatchThatRequiresALeaderIsEndedOnlyByTheServer(t *testing.T) {
	kit.NeedsMembers(t)
	for name, tc := range map[string]struct {
		electionTimeout time.Duration
		ends            bool
	}{
		"short election timeout": {500 * time.Millisecond, true},
		"long election timeout":  {5 * time.Second, false},
	} {
		t.Run(name, func(t *testing.T) {
			if !tc.ends {
				cluster.Long(t)
			}
			t.Parallel()
			c := cluster.Start(t, cluster.Config{Size: 3, ElectionTimeout: tc.electionTimeout})
			watch := subject.Start(t, c.ClientConfig()).Watch(clientv3.WithRequireLeader(t.Context()), "key")
			for _, m := range c.Members {
				m.Isolate()
			}
			if tc.ends {
				if err := kit.ExpectEnd(t, watch); !errors.Is(err, rpctypes.ErrNoLeader) {
					t.Errorf("got %v, want ErrNoLeader", err)
				}
				return
			}

			time.Sleep(12 * time.Second)
			for _, m := range c.Members {
				m.Rejoin()
			}
			c.Leader()
			kit.Put(t, c, "key", "value")
			kit.ExpectEvent(t, watch, "value")
		})
	}
}

func TestWatchOutlastsLoginsThatKeepMeetingALeaderChange(t *testing.T) {
	t.Parallel()
	kit.SkipBehindProxy(t, "watches with the token that its own stream opened with")
	c := cluster.Start(t, cluster.Config{Auth: true, JWT: true})
	var until atomic.Pointer[time.Time]
	var refused atomic.Int32
	cfg := c.ClientConfig()
	cfg.DialOptions = append(cfg.DialOptions, grpc.WithChainUnaryInterceptor(
		func(ctx context.Context, method string, req, reply any, cc *grpc.ClientConn, invoker grpc.UnaryInvoker, opts ...grpc.CallOption) error {
			if end := until.Load(); method == pb.Auth_Authenticate_FullMethodName && end != nil && time.Now().Before(*end) {
				refused.Add(1)
				return rpctypes.ErrGRPCLeaderChanged
			}
			return invoker(ctx, method, req, reply, cc, opts...)
		}))
	core, logs := observer.New(zap.InfoLevel)
	cfg.Logger = zap.New(core)
	watch := subject.Start(t, cfg).Watch(t.Context(), "key")

	c.AddUser("new", "password", "x", cluster.Read) // so that the next stream needs a login
	until.Store(new(time.Now().Add(4 * time.Second)))
	kit.EachFront(c, (*proxy.Proxy).Reset)
	kit.Put(t, c, "key", "value")
	kit.ExpectEvent(t, watch, "value")

	if n := refused.Load(); n < 2 || n > 50 {
		t.Errorf("%d logins were refused in 4 s, want a few a second", n)
	}
	if logs.Len() > 4 {
		t.Errorf("%d lines were logged, want one for each change of state: %v", logs.Len(), logs.All())
	}
}
