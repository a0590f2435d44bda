package login_test

import (
	"context"
	"errors"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/goleak"
	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"

	"github.com/etcdx/etcdx"
	"github.com/etcdx/etcdx/internal/etcdtest"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// A fixture is a whole client that has logged in once, and its one member.
type fixture struct {
	*testing.T
	*etcdtest.Guard
	cli *clientv3.Client
}

func withClient(t *testing.T, test func(fixture), opts ...grpc.DialOption) {
	etcdtest.OnFakeClock(t, func(t *testing.T) {
		g := etcdtest.StartGuard(t)
		cli, err := etcdx.New(g.Config(opts...))
		etcdtest.Check(t, err)
		defer func() { _ = cli.Close() }()
		time.Sleep(time.Second)
		synctest.Wait()
		test(fixture{t, g, cli})
	})
}

func (f fixture) logins(during func()) int { return len(f.During("Authenticate", during)) }

func (f fixture) put(ctx context.Context, timeout time.Duration) error {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	_, err := f.cli.Put(ctx, "key", "value")
	return err
}

func (f fixture) mustPut() {
	f.Helper()
	etcdtest.Check(f, f.put(f.Context(), time.Minute))
}

// watch returns once a watch is confirmed. Those of one name share a stream.
func (f fixture) watch(name string) error {
	ctx := metadata.AppendToOutgoingContext(f.Context(), "name", name)
	select {
	case resp := <-f.cli.Watch(ctx, "key", clientv3.WithCreatedNotify()):
		return resp.Err()
	case <-time.After(time.Minute):
		return errors.New("the watch was not confirmed")
	}
}

func together(n int, f func(i int)) {
	var wg sync.WaitGroup
	for i := range n {
		wg.Go(func() { f(i) })
	}
	wg.Wait()
}
