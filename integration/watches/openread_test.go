package watches

import (
	"context"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/etcdx/etcdx"
	"github.com/etcdx/etcdx/integration/internal/cluster"
	"github.com/etcdx/etcdx/integration/internal/kit"
	"github.com/etcdx/etcdx/integration/internal/subject"
)

// A failingKV fails each Get with what fail returns.
type failingKV struct {
	clientv3.KV
	fail func(context.Context) error
}

func (kv failingKV) Get(ctx context.Context, _ string, _ ...clientv3.OpOption) (*clientv3.GetResponse, error) {
	return nil, kv.fail(ctx)
}

func TestOpenWatchOutlivesItsOwnRead(t *testing.T) {
	t.Parallel()
	c := cluster.Start(t, cluster.Config{})
	revision := kit.Put(t, c, "key", "v")
	for name, fail := range map[string]func(context.Context) error{
		"rejected": func(context.Context) error { return status.Error(codes.ResourceExhausted, "slow down") },
		"hangs": func(ctx context.Context) error {
			<-ctx.Done()
			return ctx.Err()
		},
	} {
		t.Run(name, func(t *testing.T) {
			cfg := c.ClientConfig()
			cfg.DialTimeout = 5 * time.Second
			cli := subject.Start(t, cfg)
			cli.KV = failingKV{cli.KV, fail}
			ch, err := etcdx.OpenWatch(t.Context(), cli, "key", clientv3.WithRev(revision))
			kit.Check(t, err)
			kit.ExpectEvent(t, ch, "v")
		})
	}
}
