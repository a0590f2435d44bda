package etcdx_test

import (
	"context"
	"fmt"
	"log"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/etcdx/etcdx"
	"github.com/etcdx/etcdx/internal/etcdtest"
)

const maxAttempts = 4

// retrySafely repeats the KV calls that are safe to repeat and that clientv3
// gives up on, such as a Put that was refused during an election.
func retrySafely(ctx context.Context, method string, req, reply any, cc *grpc.ClientConn, invoke grpc.UnaryInvoker, opts ...grpc.CallOption) error {
	for attempt := 1; ; attempt++ {
		err := invoke(ctx, method, req, reply, cc, opts...)
		if attempt == maxAttempts || !etcdx.SafeToRetry(method, req, err) || leftToClient(method, err) {
			return err
		}
		select {
		case <-time.After(50 * time.Millisecond << attempt):
		case <-ctx.Done():
			return err
		}
	}
}

// leftToClient keeps the attempts from multiplying. A chained interceptor runs
// inside clientv3's, which tries a read up to 100 times while it is Unavailable.
func leftToClient(method string, err error) bool {
	switch method {
	case "/etcdserverpb.KV/Put", "/etcdserverpb.KV/DeleteRange", "/etcdserverpb.KV/Txn":
		return false
	case "/etcdserverpb.KV/Range":
		return status.Code(err) == codes.Unavailable
	default:
		return true
	}
}

func ExampleSafeToRetry() {
	// This stand-in for etcd has no leader for two requests.
	server := etcdtest.New(etcdtest.FailFirst(2, rpctypes.ErrGRPCNoLeader))
	defer server.Stop()

	cfg := server.Config()
	// Chain it: grpc.WithUnaryInterceptor would displace clientv3's own.
	cfg.DialOptions = []grpc.DialOption{grpc.WithChainUnaryInterceptor(retrySafely)}
	cli, err := etcdx.New(cfg)
	if err != nil {
		log.Fatal(err)
	}
	defer func() { _ = cli.Close() }()

	_, err = cli.Put(context.Background(), "greeting", "hello")
	fmt.Println("error:", err)
	fmt.Println("attempts:", server.Count("/etcdserverpb.KV/Put"))
	// Output:
	// error: <nil>
	// attempts: 3
}
