package recipe_test

import (
	"context"
	"errors"
	"strings"
	"testing"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdx/etcdx/recipe"
)

// A cancelingWatcher ends a wait once a key is watched.
type cancelingWatcher struct {
	clientv3.Watcher
	key    string
	cancel context.CancelFunc
}

func (w cancelingWatcher) Watch(ctx context.Context, key string, opts ...clientv3.OpOption) clientv3.WatchChan {
	if key == w.key {
		w.cancel()
	}
	return w.Watcher.Watch(ctx, key, opts...)
}

func TestAWaitForALockNamesTheKeyAhead(t *testing.T) {
	e := onShared(t)
	ahead := e.name + "/17"
	e.put(ahead, "an order")
	ctx, cancel := context.WithCancel(e.ctx)
	defer cancel()
	cli := e.newClient()
	cli.Watcher = cancelingWatcher{cli.Watcher, ahead, cancel}
	_, err := recipe.Lock(ctx, cli.Client, e.name, longTTL)
	if !errors.Is(err, context.Canceled) || !strings.Contains(err.Error(), `behind "`+ahead+`"`) {
		t.Fatalf("got %v", err)
	}
}

func TestAWaitThatRunsOutNamesTheLastFailure(t *testing.T) {
	t.Parallel()
	recipes := map[string]func(context.Context, *clientv3.Client, string) error{
		"Lock": func(ctx context.Context, c *clientv3.Client, name string) error {
			_, err := recipe.Lock(ctx, c, name, time.Minute)
			return err
		},
		"Register": func(ctx context.Context, c *clientv3.Client, name string) error {
			_, err := recipe.Register(ctx, c, name, "", time.Minute)
			return err
		},
	}
	// One of these makes a recipe start over, and the other repeat its request.
	failures := map[string]error{"no lease": rpctypes.ErrGRPCLeaseNotFound, "overload": rpctypes.ErrGRPCRequestTooManyRequests}
	for name, start := range recipes {
		for kind, failure := range failures {
			t.Run(name+" with "+kind, func(t *testing.T) {
				e := onShared(t)
				cli := e.newClient()
				ctx, cancel := context.WithCancel(e.ctx)
				defer cancel()
				cli.onTxn(func(call context.Context, nth int, _ *pb.TxnRequest, _ func() error) error {
					if nth == 1 {
						return failure
					}
					cancel()
					<-call.Done()
					return call.Err()
				})
				if err := start(ctx, cli.Client, e.name); !errors.Is(err, context.Canceled) || !errors.Is(err, rpctypes.Error(failure)) {
					t.Fatalf("got %v", err)
				}
			})
		}
	}
}
