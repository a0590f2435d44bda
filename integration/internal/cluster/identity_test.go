package cluster

import (
	"errors"
	"testing"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdx/etcdx/integration/internal/gateway"
)

func TestAMemberLeavesItsClusterAndComesBack(t *testing.T) {
	t.Parallel()
	c := Start(t, Config{Size: 3, Auth: true})
	id := put(t, c.Admin(), "key").ClusterId
	m := c.Followers()[0]

	c.RestartAlone(m)
	if c.ClusterID(m) == id {
		t.Error("the member that restarted alone kept its cluster ID")
	}
	wantKey(t, m, "key", false)
	c.RestartAsMember(m)
	c.Leader()
	wantKey(t, m, "key", true)

	old := m.ID
	c.Replace(m)
	if h := put(t, m.Client(), "new"); h.ClusterId != id || h.MemberId != m.ID || m.ID == old {
		t.Errorf("the replacement for %x of cluster %x answers with %v", old, id, h)
	}
	wantKey(t, m, "key", true)
}

func TestRestoresKeepTheClusterIDAndARebuildDoesNot(t *testing.T) {
	t.Parallel()
	c := Start(t, Config{Auth: true})
	m := c.Members[0]
	before := put(t, c.Admin(), "before")
	folders, snapshot := c.CopyFolders(), c.SaveSnapshot()
	restored := func(t *testing.T, bump int64) {
		t.Helper()
		wantKey(t, m, "before", true)
		wantKey(t, m, "after", false)
		if h := put(t, c.Admin(), "after"); h.ClusterId != before.ClusterId || h.Revision != before.Revision+bump+1 {
			t.Errorf("the first write has the header %v, and the last before the backup had %v", h, before)
		}
	}

	put(t, c.Admin(), "after")
	c.RestoreFolders(folders)
	restored(t, 0)
	t.Run("snapshot", func(t *testing.T) {
		c.For(t).RestoreSnapshot(snapshot, 1000)
		restored(t, 1000)
		if _, err := c.Admin().Get(within(t, patience), "before", clientv3.WithRev(before.Revision)); !errors.Is(err, rpctypes.ErrCompacted) {
			t.Errorf("reading at the backup's revision: %v; want it compacted", err)
		}
	})

	m.Terminate()
	_ = m.Process().Wait()
	c.Rebuild()
	wantKey(t, m, "before", false)
	cfg := c.ClientConfig()
	cfg.Endpoints = []string{m.Endpoint()}
	if h := put(t, connect(t, cfg), "key"); h.ClusterId == before.ClusterId || h.MemberId != m.ID {
		t.Errorf("the rebuilt cluster answers with %v, and the old one did with %v", h, before)
	}
}

func TestOneAddressLeadsToEachMemberInTurn(t *testing.T) {
	t.Parallel()
	c := Start(t, Config{Size: 3})
	through := func(endpoint string) *clientv3.Client {
		cfg := c.ClientConfig()
		cfg.Endpoints = []string{endpoint}
		return connect(t, cfg)
	}
	wantServer := func(client *clientv3.Client, want *Member) {
		t.Helper()
		if got := c.Member(put(t, client, "key").MemberId); got != want {
			t.Errorf("%v answered, want %v", got, want)
		}
	}

	b := c.StartBalancer()
	first := through(b.Endpoint())
	wantServer(first, c.Members[0])
	b.Drop(c.Members[0])
	b.Drop(c.Members[1])
	wantServer(first, c.Members[0])
	wantServer(through(b.Endpoint()), c.Members[2])
	b.Add(c.Members[1])
	wantServer(through(b.Endpoint()), c.Members[1])

	g := c.StartGateway(gateway.Rules{Forbid: []string{"/etcdserverpb.KV/DeleteRange"}})
	client := through(g.Endpoint())
	for _, m := range c.Members {
		wantServer(client, m)
	}
	g.Drop(c.Members[0].Proxy.Addr())
	wantServer(client, c.Members[1])
	if _, err := client.Delete(within(t, patience), "key"); err == nil || g.Refused() != 1 {
		t.Errorf("a forbidden call returned %v, after %d refusals", err, g.Refused())
	}
}
