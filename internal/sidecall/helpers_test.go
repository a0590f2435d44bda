package sidecall_test

import (
	"strings"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/goleak"
	"google.golang.org/grpc"

	"github.com/etcdx/etcdx"
	"github.com/etcdx/etcdx/internal/etcdtest"
	"github.com/etcdx/etcdx/internal/sidecall"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// A fixture is one member that has auth on and, after start, a whole client.
type fixture struct {
	*testing.T
	*etcdtest.Guard
	cli    *clientv3.Client
	caller *sidecall.Caller
}

func withMember(t *testing.T, test func(*fixture)) {
	etcdtest.OnFakeClock(t, func(t *testing.T) { test(&fixture{T: t, Guard: etcdtest.StartGuard(t)}) })
}

// start returns once the client's first probes are over.
func (f *fixture) start(opts ...grpc.DialOption) {
	cli, err := etcdx.New(f.Config(opts...))
	etcdtest.Check(f, err)
	f.Cleanup(func() { _ = cli.Close() })
	f.cli = cli
	f.caller, _ = sidecall.Of(cli)
	time.Sleep(time.Second)
}

// keepProbed opens a stream.
func (f *fixture) keepProbed() { <-f.cli.Watch(f.Context(), "key", clientv3.WithCreatedNotify()) }

func methodsOf(requests []etcdtest.Request) string {
	var methods []string
	for _, r := range requests {
		methods = append(methods, r.Method)
	}
	return strings.Join(methods, " ")
}
