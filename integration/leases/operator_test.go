package leases

import (
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdx/etcdx/integration/internal/cluster"
	"github.com/etcdx/etcdx/integration/internal/kit"
	"github.com/etcdx/etcdx/integration/internal/subject"
)

// holdKeys holds n leases that each have a key, so that etcd checks who renews them.
func holdKeys(t *testing.T, cli *clientv3.Client, n int, ttl int64) []held {
	t.Helper()
	leases := holdSpread(t, cli, n, ttl)
	for _, h := range leases {
		kit.Check(t, kit.ErrOf(cli.Put(kit.Bounded(t), "mine/"+kit.Unique(), "", clientv3.WithLease(h.id))))
	}
	return leases
}

func TestLeasesAreKeptWhileARolesPermissionIsReplaced(t *testing.T) {
	long(t)
	const ttl = 9
	c := startServer(t, cluster.Config{Auth: true})
	leases := holdKeys(t, subject.Start(t, logged(t, configFor(c.Fixture, true))), 40, ttl)
	kit.Check(t, kit.ErrOf(c.Admin().RoleRevokePermission(kit.Bounded(t), "user", "mine", clientv3.GetPrefixRangeEnd("mine"))))
	time.Sleep(seconds(ttl) / 3) // in which each lease is due
	kit.Check(t, kit.ErrOf(c.Admin().RoleGrantPermission(kit.Bounded(t), "user", "m", "n", cluster.ReadWrite)))
	c.expectKept(t, seconds(ttl), leases...)
}

// Where a login takes longer than the script's pause, no client gets a renewal through.
// clientv3 shows whether this machine is that slow.
func TestLeasesAreKeptWhileAScriptAddsRoles(t *testing.T) {
	long(t)
	c := startServer(t, cluster.Config{Auth: true, JWT: true})
	cfg := configFor(c.Fixture, true)
	var ours, theirs []held
	for range 2 {
		ours = append(ours, holdKeys(t, subject.Start(t, logged(t, cfg)), 10, 5)...)
		theirs = append(theirs, holdKeys(t, kit.Clientv3.Start(t, cfg), 10, 5)...)
	}
	for began := time.Now(); time.Since(began) < 12*time.Second; time.Sleep(30 * time.Millisecond) {
		kit.Check(t, kit.ErrOf(c.Admin().RoleAdd(kit.Bounded(t), kit.Unique())))
	}
	if n, plain := countClosed(ours), countClosed(theirs); n > plain {
		c.fatalUnlessStalled(t, 400*time.Millisecond, "%d channels were closed, and %d of clientv3's", n, plain)
	}
}
