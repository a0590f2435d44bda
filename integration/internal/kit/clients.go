package kit

import (
	"fmt"
	"slices"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdx/etcdx"
	"github.com/etcdx/etcdx/integration/internal/cluster"
)

// A Kind builds one of the two clients.
type Kind func(clientv3.Config) (*clientv3.Client, error)

// The kinds.
var (
	Clientv3 Kind = clientv3.New
	Etcdx    Kind = func(cfg clientv3.Config) (*clientv3.Client, error) { return etcdx.New(cfg) }
)

// Start returns a client that closes when the test ends.
func (k Kind) Start(t testing.TB, cfg clientv3.Config) *clientv3.Client {
	t.Helper()
	cli, err := k(cfg)
	if err != nil {
		t.Fatalf("creating the client: %v", err)
	}
	t.Cleanup(func() { _ = cli.Close() })
	return cli
}

// WithBoth runs a test of something that works with clientv3, and so must work with
// etcdx. The run with clientv3 shows that the test asks for no more than that.
func WithBoth(t *testing.T, test func(*testing.T, Kind)) {
	t.Parallel()
	for name, kind := range map[string]Kind{"clientv3": Clientv3, "etcdx": Etcdx} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			test(t, kind)
		})
	}
}

// Through returns cfg with these members for its endpoints, past any grpc-proxy.
func Through(cfg clientv3.Config, members ...*cluster.Member) clientv3.Config {
	cfg.Endpoints = nil
	for _, m := range members {
		cfg.Endpoints = append(cfg.Endpoints, m.Endpoint())
	}
	return cfg
}

// SkipBehindProxy skips a test that cannot run through grpc-proxy. why completes a
// sentence about it.
func SkipBehindProxy(t testing.TB, why string) {
	t.Helper()
	if cluster.ThroughGRPCProxy() {
		t.Skip("grpc-proxy " + why)
	}
}

// NeedsMembers skips a test in which the client has to choose among members.
func NeedsMembers(t testing.TB) {
	t.Helper()
	SkipBehindProxy(t, "hides the members from the client")
}

// AwaitStates keeps cli in use until its members are in these states.
func AwaitStates(t testing.TB, cli *clientv3.Client, want ...etcdx.MemberState) {
	t.Helper()
	Eventually(t, func() error {
		_ = etcdx.CheckQuorum(Within(t, 300*time.Millisecond), cli)
		got := etcdx.Members(cli)
		if !slices.EqualFunc(got, want, func(m etcdx.Member, s etcdx.MemberState) bool { return m.State == s }) {
			return fmt.Errorf("the members are %v, want %v", got, want)
		}
		return nil
	})
}

// CheckValue requires key to have this value.
func CheckValue(t testing.TB, kv clientv3.KV, key, want string) {
	t.Helper()
	resp, err := kv.Get(Bounded(t), key)
	Check(t, err)
	if len(resp.Kvs) != 1 || string(resp.Kvs[0].Value) != want {
		t.Errorf("%s is %v, want %q", key, resp.Kvs, want)
	}
}

// CheckWorks uses a read, a write and both kinds of stream.
func CheckWorks(t testing.TB, cli *clientv3.Client) {
	t.Helper()
	ctx, key := Bounded(t), Unique()
	lease, err := cli.Grant(ctx, 60)
	Check(t, err)
	Check(t, ErrOf(cli.KeepAliveOnce(ctx, lease.ID)))
	put, err := cli.Put(ctx, key, "v", clientv3.WithLease(lease.ID))
	Check(t, err)
	CheckValue(t, cli, key, "v")
	ExpectEvent(t, cli.Watch(ctx, key, clientv3.WithRev(put.Header.Revision)), "v")
}

// Watch returns a watch that the server has confirmed, and that lasts as long as the test.
func Watch(t testing.TB, w clientv3.Watcher, key string, opts ...clientv3.OpOption) clientv3.WatchChan {
	t.Helper()
	ch := w.Watch(t.Context(), key, append(opts, clientv3.WithCreatedNotify())...)
	resp := Receive(t, ch)
	if !resp.Created || resp.Err() != nil {
		t.Fatalf("the watch was not confirmed: %v", resp.Err())
	}
	return ch
}

// ExpectEvent requires the next response to be one event with this value.
func ExpectEvent(t testing.TB, ch clientv3.WatchChan, value string) clientv3.WatchResponse {
	t.Helper()
	resp, open := Next(t, ch)
	if !open || resp.Err() != nil {
		t.Fatalf("the watch ended with %v", resp.Err())
	}
	if len(resp.Events) != 1 || string(resp.Events[0].Kv.Value) != value {
		t.Fatalf("got events %v, want one with the value %q", resp.Events, value)
	}
	return resp
}

// ConfinedUser returns the login of a new user who may touch only keys under the
// user's own name.
func ConfinedUser(t testing.TB, c *cluster.Cluster) clientv3.Config {
	t.Helper()
	cfg := c.ClientConfig()
	cfg.Username, cfg.Password = Unique(), "password"
	Check(t, c.AddUser(cfg.Username, cfg.Password, cfg.Username, cluster.ReadWrite))
	return cfg
}
