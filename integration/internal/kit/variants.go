package kit

import (
	"fmt"
	"slices"
	"testing"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdx/etcdx"
	"github.com/etcdx/etcdx/integration/internal/cluster"
	"github.com/etcdx/etcdx/integration/internal/subject"
)

// WithAndWithoutAuth runs test twice, each time on a cluster of its own.
func WithAndWithoutAuth(t *testing.T, cfg cluster.Config, test func(*testing.T, *cluster.Fixture)) {
	t.Parallel()
	for _, cfg.Auth = range []bool{false, true} {
		cfg := cfg
		t.Run(fmt.Sprintf("auth=%t", cfg.Auth), func(t *testing.T) {
			t.Parallel()
			test(t, cluster.Start(t, cfg))
		})
	}
}

// EachKindOfClient runs test with clients from etcdx.New and clientv3.New.
func EachKindOfClient(t *testing.T, cfg clientv3.Config, test func(*testing.T, *clientv3.Client)) {
	t.Run("etcdx", func(t *testing.T) { test(t, subject.Start(t, cfg)) })
	t.Run("clientv3", func(t *testing.T) {
		cli, err := clientv3.New(cfg)
		Check(t, err)
		defer func() { _ = cli.Close() }()
		test(t, cli)
	})
}

// StartOn returns a client whose first streams go to m. Call spread once they
// are open, to give it the other members too.
func StartOn(t *testing.T, c *cluster.Fixture, m *cluster.Member, cfg clientv3.Config, opts ...etcdx.Option) (cli *clientv3.Client, spread func()) {
	t.Helper()
	cfg.Endpoints = []string{m.Endpoint()}
	cli = subject.Start(t, cfg, opts...)
	return cli, func() { cli.SetEndpoints(c.Endpoints()...) }
}

// AwaitInUse waits until each of members has answered a range. Ranges go to all healthy
// members. Reads of one key go only to the near ones, and which those are is up to the machine.
func AwaitInUse(t *testing.T, cli *clientv3.Client, members []*cluster.Member, opts ...clientv3.OpOption) {
	t.Helper()
	unused := slices.Clone(members)
	Eventually(t, func() error {
		for range members {
			resp, err := cli.Get(Bounded(t), "key", append(opts, clientv3.WithPrefix())...)
			if err != nil {
				return err
			}
			unused = slices.DeleteFunc(unused, func(m *cluster.Member) bool { return m.ID == resp.Header.MemberId })
		}
		if len(unused) > 0 {
			return fmt.Errorf("no range went to %v, and the client knows of %v", unused, etcdx.Members(cli))
		}
		return nil
	})
}

// InBackground runs call, and delivers its error.
func InBackground(call func() error) <-chan error {
	done := make(chan error, 1)
	go func() { done <- call() }()
	return done
}
