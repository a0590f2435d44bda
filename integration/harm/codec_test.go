package harm

import (
	"bytes"
	"context"
	"fmt"
	"os"
	"os/exec"
	"strings"
	"sync/atomic"
	"testing"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
	"google.golang.org/grpc"
	"google.golang.org/grpc/encoding"

	"github.com/etcdx/etcdx"
	"github.com/etcdx/etcdx/integration/internal/kit"
)

// childEndpoints marks the child process of the test below, and tells it where etcd is.
const childEndpoints = "ETCDX_TEST_CODEC_ENDPOINTS"

// Registering a codec changes the whole process, so the test runs again in a child.
func TestARegisteredCodecCarriesEveryMessage(t *testing.T) {
	kit.WithBoth(t, func(t *testing.T, kind kit.Kind) {
		if endpoints := os.Getenv(childEndpoints); endpoints != "" {
			useRegisteredCodec(t, kind, strings.Split(endpoints, ","))
			return
		}
		self, err := os.Executable()
		kit.Check(t, err)
		child := exec.CommandContext(kit.Within(t, 2*kit.Patience), self, "-test.v", "-test.run=^"+t.Name()+"$")
		child.Env = append(os.Environ(), childEndpoints+"="+strings.Join(trio.Get(t).Endpoints(), ","))
		out, err := child.CombinedOutput()
		if err != nil || !bytes.Contains(out, []byte("--- PASS: "+t.Name())) {
			t.Errorf("the child ended with %v:\n%.2000s", err, out)
		}
	})
}

func useRegisteredCodec(t *testing.T, kind kit.Kind, endpoints []string) {
	var marshaled, sent atomic.Int64
	encoding.RegisterCodec(codec{used: func() { marshaled.Add(1) }})
	cfg := clientv3.Config{Endpoints: endpoints, Logger: zap.NewNop()}
	intercept(&cfg, func(ctx context.Context, method string, req, reply any, cc *grpc.ClientConn, invoke grpc.UnaryInvoker, opts ...grpc.CallOption) error {
		before := marshaled.Load()
		err := invoke(ctx, method, req, reply, cc, opts...)
		if err == nil && marshaled.Load() == before {
			t.Errorf("%s went round the codec", method)
		}
		sent.Add(1)
		return err
	})
	cli := kind.Start(t, cfg)
	kit.Check(t, etcdx.CheckQuorum(kit.Bounded(t), cli))
	// The parent's tests share the cluster, and count their unique names from one too.
	key := fmt.Sprint("child-", os.Getpid())
	watch := kit.Watch(t, cli, key)
	kit.Check(t, kit.ErrOf(cli.Put(kit.Bounded(t), key, "v")))
	kit.ExpectEvent(t, watch, "v")
	kit.CheckValue(t, cli, key, "v")
	if sent.Load() == 0 {
		t.Error("the interceptor saw no call")
	}
}
