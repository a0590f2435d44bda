package watches

import (
	"errors"
	"testing"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"

	"github.com/etcdx/etcdx"
	"github.com/etcdx/etcdx/integration/internal/cluster"
	"github.com/etcdx/etcdx/integration/internal/kit"
	"github.com/etcdx/etcdx/integration/internal/proxy"
	"github.com/etcdx/etcdx/integration/internal/subject"
)

// No revision shows such a restore. The raft index, which starts afresh, does.
func TestARestoredStoreThatHasOvertakenAWatchEndsIt(t *testing.T) {
	t.Parallel()
	direct := func(c *cluster.Fixture) (string, *proxy.Proxy) { return c.Members[0].Endpoint(), c.Members[0].Proxy }
	nginx := func(c *cluster.Fixture) (string, *proxy.Proxy) {
		front := c.StartNginx()
		return front.Endpoint(), front.Proxy
	}
	for name, tc := range map[string]struct {
		cfg   cluster.Config
		front func(*cluster.Fixture) (string, *proxy.Proxy)
		bump  uint64
		want  error
	}{
		"plain":          {front: direct, want: etcdx.ErrClusterChanged},
		"auth":           {cfg: cluster.Config{Auth: true}, front: direct, want: etcdx.ErrClusterChanged},
		"nginx":          {cfg: cluster.Config{Size: 3}, front: nginx, want: etcdx.ErrClusterChanged},
		"mark compacted": {front: direct, bump: 1000, want: rpctypes.ErrCompacted},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			c := cluster.Start(t, tc.cfg)
			endpoint, link := tc.front(c)
			cli := subject.Start(t, through(c, endpoint))
			watch := kit.Watch(t, cli, "key")
			for range 100 {
				kit.Put(t, c, "other", "")
			}
			path := c.SaveSnapshot()
			for range 20 {
				kit.Put(t, c, "key", "lost")
				kit.ExpectEvent(t, watch, "lost")
			}
			time.Sleep(time.Second) // the client gives no sign that it has asked for the status

			link.Pause()
			c.RestoreSnapshot(path, tc.bump)
			for range 30 {
				kit.Put(t, c, "key", "new")
			}
			link.Reset()
			link.Resume()

			// On a crowded machine, some events may come before the member's status.
			resp := kit.Receive(t, watch)
			for resp.Err() == nil {
				t.Logf("got %d events of the new history", len(resp.Events))
				resp = kit.Receive(t, watch)
			}
			if !errors.Is(resp.Err(), tc.want) {
				t.Errorf("got %v, want %v", resp.Err(), tc.want)
			}
			again := kit.Watch(t, cli, "key")
			kit.Put(t, c, "key", "after")
			kit.ExpectEvent(t, again, "after")
		})
	}
}

// The client's stream stays open, and the proxy's own resumes.
func TestARestoreBehindGRPCProxyEndsAWatch(t *testing.T) {
	cluster.Long(t)
	t.Parallel()
	c := cluster.Start(t, cluster.Config{})
	front := c.StartGRPCProxy()
	for range 100 {
		kit.Put(t, c, "other", "")
	}
	path := c.SaveSnapshot()
	watch := watchPast(t, c, subject.Start(t, through(c, front.Endpoint())))
	time.Sleep(time.Second) // the client gives no sign that it has asked for the status

	front.Proxy.Pause()
	c.RestoreSnapshot(path, 0)
	for range 30 {
		kit.Put(t, c, "other", "")
	}
	front.Proxy.Resume()
	expectClusterChanged(t, watch, "restored")
}
