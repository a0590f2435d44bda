package leases

import (
	"errors"
	"testing"

	"github.com/etcdx/etcdx"
	"github.com/etcdx/etcdx/integration/internal/cluster"
	"github.com/etcdx/etcdx/integration/internal/kit"
	"github.com/etcdx/etcdx/integration/internal/subject"
)

func TestRenewalsLeaveABadMemberBeforeOneIsDue(t *testing.T) {
	kit.NeedsMembers(t)
	t.Parallel()
	c := cluster.Start(t, cluster.Config{Size: 3})
	bad := c.Followers()[0]
	cli, spread := kit.StartOn(t, c, bad, c.ClientConfig())
	_, lease := kit.Hold(t.Context(), t, cli, 600)
	spread()
	bad.Freeze()
	if resp, ok := kit.Next(t, lease); !ok || resp.MemberId == bad.ID {
		t.Errorf("got the renewal %v", resp)
	}
}

func TestLeasesEndWithTheirClusterAndNewOnesAreKept(t *testing.T) {
	kit.NeedsMembers(t)
	kit.WithAndWithoutAuth(t, cluster.Config{}, func(t *testing.T, c *cluster.Fixture) {
		cli := subject.Start(t, c.ClientConfig())
		held, err := cli.Grant(kit.Bounded(t), 600)
		kit.Check(t, err)
		spare, err := cli.Grant(kit.Bounded(t), 600)
		kit.Check(t, err)
		ctx, cancel, err := etcdx.LeaseContext(t.Context(), cli, held.ID)
		kit.Check(t, err)
		defer cancel()

		c.Rebuild()
		expectCause(t, ctx, etcdx.ErrClusterChanged)
		if _, _, err := etcdx.LeaseContext(t.Context(), cli, spare.ID); !errors.Is(err, etcdx.ErrClusterChanged) {
			t.Errorf("keeping a lease from before the change gave %v", err)
		}
		if _, err := cli.KeepAliveOnce(kit.Bounded(t), spare.ID); etcdx.Classify(err) != etcdx.ClassClusterChanged {
			t.Errorf("renewing it once gave %v", err)
		}
		_, fresh := kit.Hold(t.Context(), t, cli, roomyTTL)
		kit.ExpectRenewal(t, fresh)
	})
}
