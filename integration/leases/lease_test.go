package leases

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"sync"
	"syscall"
	"testing"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/client/v3/concurrency"

	"github.com/etcdx/etcdx"
	"github.com/etcdx/etcdx/integration/internal/cluster"
	"github.com/etcdx/etcdx/integration/internal/kit"
	"github.com/etcdx/etcdx/integration/internal/proxy"
	"github.com/etcdx/etcdx/integration/internal/subject"
)

// roomyTTL is soon waited out, and yet outlasts a busy machine's stalls.
const roomyTTL = 6

func TestAFiveSecondLeaseSurvivesAnyOneBadMember(t *testing.T) {
	cluster.Long(t)
	kit.NeedsMembers(t)
	t.Parallel()
	for _, f := range []kit.Fault{kit.Killed, kit.Frozen, kit.Isolated} {
		for _, role := range []string{"leader", "follower"} {
			t.Run(f.Name+" "+role, func(t *testing.T) {
				kit.WithAndWithoutAuth(t, cluster.Config{Size: 3}, func(t *testing.T, c *cluster.Fixture) {
					leaseSurvives(t, c, f, role)
				})
			})
		}
	}
}

func leaseSurvives(t *testing.T, c *cluster.Fixture, f kit.Fault, role string) {
	bad, other := c.Leader(), c.Followers()[0]
	if role == "follower" {
		bad, other = other, bad
	}
	on, spreadOn := kit.StartOn(t, c, bad, c.ClientConfig())
	behind, spreadBehind := kit.StartOn(t, c, other, c.ClientConfig())
	session, err := concurrency.NewSession(on, concurrency.WithTTL(5))
	kit.Check(t, err)
	spare, err := on.Grant(kit.Bounded(t), 60)
	kit.Check(t, err)

	// The fault finds these leases all through their renewal cycle.
	var leases []kit.Renewals
	for range 5 {
		for _, cli := range []*clientv3.Client{on, behind} {
			_, lease := kit.Hold(t.Context(), t, cli, 5)
			leases = append(leases, lease)
		}
		time.Sleep(5 * time.Second / 3 / 5)
	}
	spreadOn()
	spreadBehind()

	f.Inflict(c, bad)
	struck := time.Now()
	ctx := kit.Bounded(t)
	var wg sync.WaitGroup
	defer wg.Wait()
	for range 3 {
		wg.Go(func() {
			if _, err := on.KeepAliveOnce(ctx, spare.ID); err != nil {
				t.Errorf("KeepAliveOnce: %v", err)
			}
		})
	}
	c.Leader()
	if outage := time.Since(struck); outage > 3*time.Second {
		t.Skipf("the cluster took %v to agree on a leader, which no lease of 5 s is promised to survive", outage)
	}
	kit.ExpectKept(t, struck, leases...)
	if session.Ctx().Err() != nil {
		t.Error("the session was lost")
	}
}

func TestAHolderThatIsCutOffKnowsBeforeItsLeaseIsFreed(t *testing.T) {
	kit.WithAndWithoutAuth(t, cluster.Config{}, func(t *testing.T, c *cluster.Fixture) {
		kit.SkipBehindProxy(t, "goes on renewing for a holder that is cut off")
		// Slow replies widen the gap between sending a renewal and hearing of it.
		kit.EachFront(c, func(p *proxy.Proxy) { p.Delay(200 * time.Millisecond) })
		cli := subject.Start(t, c.ClientConfig())
		freed := c.Admin().Watch(t.Context(), "", clientv3.WithPrefix(), clientv3.WithFilterPut())
		leases := make(map[string]kit.Renewals)
		for i := range 10 {
			grant, err := c.Admin().Grant(kit.Bounded(t), 3)
			kit.Check(t, err)
			key := fmt.Sprint(i)
			_, err = c.Admin().Put(kit.Bounded(t), key, "", clientv3.WithLease(grant.ID))
			kit.Check(t, err)
			leases[key], err = cli.KeepAlive(t.Context(), grant.ID)
			kit.Check(t, err)
			time.Sleep(100 * time.Millisecond) // to spread them over the server's and clientv3's ticks
		}
		for _, lease := range leases {
			kit.Next(t, lease)
		}

		kit.EachFront(c, (*proxy.Proxy).Pause)
		for len(leases) > 0 {
			resp, _ := kit.Next(t, freed)
			for _, ev := range resp.Events {
				key := string(ev.Kv.Key)
				if !isClosed(leases[key]) {
					t.Errorf("lease %s was freed while its holder still believed in it", key)
				}
				delete(leases, key)
			}
		}
	})
}

func isClosed(ch kit.Renewals) bool {
	for {
		select {
		case _, ok := <-ch:
			if !ok {
				return true
			}
		default:
			return false
		}
	}
}

func TestALeaseThatIsGoneOrForbiddenEndsAlone(t *testing.T) {
	kit.SkipBehindProxy(t, "renews without the user's token")
	t.Parallel()
	c := cluster.Start(t, cluster.Config{Auth: true})
	if !c.AtLeast(3, 5, 36) { // the oldest that is known to check
		t.Skip("this server may let any user renew any lease")
	}
	cli := subject.Start(t, c.AddUser("user", "password", "mine", cluster.ReadWrite))
	var others []kit.Renewals
	for range 20 {
		_, lease := kit.Hold(t.Context(), t, cli, roomyTTL)
		others = append(others, lease)
	}
	guard := func() (clientv3.LeaseID, context.Context) {
		grant, err := cli.Grant(kit.Bounded(t), roomyTTL)
		kit.Check(t, err)
		ctx, cancel, err := etcdx.LeaseContext(t.Context(), cli, grant.ID)
		kit.Check(t, err)
		t.Cleanup(cancel)
		return grant.ID, ctx
	}
	forbidden, forbiddenCtx := guard()
	gone, goneCtx := guard()

	_, err := c.Admin().Put(kit.Bounded(t), "theirs", "", clientv3.WithLease(forbidden))
	kit.Check(t, err)
	_, err = c.Admin().Revoke(kit.Bounded(t), gone)
	kit.Check(t, err)
	struck := time.Now()
	if _, err := cli.KeepAliveOnce(kit.Bounded(t), forbidden); !errors.Is(err, rpctypes.ErrPermissionDenied) {
		t.Errorf("renewing the forbidden lease once gave %v", err)
	}
	if resp, err := cli.KeepAliveOnce(kit.Bounded(t), gone); !errors.Is(err, rpctypes.ErrLeaseNotFound) || resp == nil {
		t.Errorf("renewing the revoked lease once gave %v, %v", resp, err)
	}
	expectCause(t, forbiddenCtx, rpctypes.ErrPermissionDenied)
	expectCause(t, goneCtx, rpctypes.ErrLeaseNotFound)
	kit.ExpectKept(t, struck, others...)
}

func expectCause(t *testing.T, ctx context.Context, want ...error) {
	t.Helper()
	kit.Next(t, ctx.Done())
	for _, err := range want {
		if !errors.Is(context.Cause(ctx), err) {
			t.Errorf("the cause is %q, want %q", context.Cause(ctx), err)
		}
	}
}

func TestALeaseClosedForWantOfALeaderExpires(t *testing.T) {
	cluster.Long(t)
	kit.NeedsMembers(t)
	kit.WithAndWithoutAuth(t, cluster.Config{Size: 3}, func(t *testing.T, c *cluster.Fixture) {
		cli := subject.Start(t, c.ClientConfig())
		// It must outlast the outage, or clientv3 too would let go of it.
		first, lease := kit.Hold(clientv3.WithRequireLeader(t.Context()), t, cli, 10)
		for _, m := range c.Members {
			m.Isolate()
		}
		kit.ExpectClosed(t, lease)
		for _, m := range c.Members {
			m.Rejoin()
		}
		c.Leader()
		kit.Eventually(t, func() error {
			resp, err := c.Admin().TimeToLive(kit.Bounded(t), first.ID)
			if err == nil && resp.TTL >= 0 {
				err = fmt.Errorf("the lease has %d s to live", resp.TTL)
			}
			return err
		})
	})
}

func TestAChangeOfTokenCostsNoLease(t *testing.T) {
	cluster.Long(t)
	kit.SkipBehindProxy(t, "renews without the user's token")
	t.Parallel()
	run := func(name string, cfg cluster.Config, spoil func(*testing.T, *cluster.Fixture)) {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			c := cluster.Start(t, cfg)
			client := c.ClientConfig()
			client.Username, client.Password = cluster.RootUser, cluster.RootPassword
			cli := subject.Start(t, client)
			first, lease := kit.Hold(t.Context(), t, cli, roomyTTL)
			spoil(t, c)
			spoiled := time.Now()
			_, err := cli.KeepAliveOnce(kit.Bounded(t), first.ID)
			kit.Check(t, err)
			kit.ExpectKept(t, spoiled, lease)
		})
	}
	for name, stale := range kit.StaleTokens {
		run(name, stale.Config, stale.Spoil)
	}
	run("auth switched on", cluster.Config{}, func(_ *testing.T, c *cluster.Fixture) { c.EnableAuth() })
}

// This test counts goroutines, so it runs alone.
func TestManyLeasesShareOneStreamAndLogin(t *testing.T) {
	kit.SkipBehindProxy(t, "has goroutines for each lease")
	c := cluster.Start(t, cluster.Config{Auth: true})
	cfg := c.ClientConfig()
	calls := kit.CountCalls(&cfg)
	cli := subject.Start(t, cfg)
	ids := make([]clientv3.LeaseID, 1000)
	for i := range ids {
		grant, err := cli.Grant(t.Context(), 600)
		kit.Check(t, err)
		ids[i] = grant.ID
	}

	before := runtime.NumGoroutine()
	var leases []kit.Renewals
	for _, id := range ids {
		lease, err := cli.KeepAlive(t.Context(), id)
		kit.Check(t, err)
		leases = append(leases, lease)
	}
	for _, lease := range leases {
		if _, ok := kit.Next(t, lease); !ok {
			t.Fatal("a lease was lost")
		}
	}
	if n := runtime.NumGoroutine() - before; n > 20 {
		t.Errorf("%d leases took %d goroutines", len(ids), n)
	}
	if streams, logins := calls.Of(pb.Lease_LeaseKeepAlive_FullMethodName), calls.Of(pb.Auth_Authenticate_FullMethodName); streams != 1 || logins != 1 {
		t.Errorf("they took %d streams and %d logins, want 1 of each", streams, logins)
	}
}

func TestLeaseContextSaysWhyItEnded(t *testing.T) {
	t.Parallel()
	errParent := errors.New("the parent's own")
	type scene struct {
		c         *cluster.Fixture
		cli       *clientv3.Client
		id        clientv3.LeaseID
		endParent context.CancelCauseFunc
		cancel    context.CancelFunc
	}
	for name, tc := range map[string]struct {
		end  func(scene)
		want error
	}{
		"canceled":          {func(s scene) { s.cancel() }, context.Canceled},
		"parent ended":      {func(s scene) { s.endParent(errParent) }, errParent},
		"client closed":     {func(s scene) { _ = s.cli.Close() }, clientv3.ErrKeepAliveHalted{Reason: context.Canceled}},
		"revoked here":      {func(s scene) { _, _ = s.cli.Revoke(context.Background(), s.id) }, rpctypes.ErrLeaseNotFound},
		"revoked elsewhere": {func(s scene) { _, _ = s.c.Admin().Revoke(context.Background(), s.id) }, rpctypes.ErrLeaseNotFound},
		"cut off":           {func(s scene) { kit.EachFront(s.c, (*proxy.Proxy).Pause) }, etcdx.ErrLeaseUncertain},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			c := cluster.Start(t, cluster.Config{})
			kit.EachKindOfClient(t, c.ClientConfig(), func(t *testing.T, cli *clientv3.Client) {
				defer kit.EachFront(c, (*proxy.Proxy).Resume)
				grant, err := cli.Grant(kit.Bounded(t), roomyTTL)
				kit.Check(t, err)
				parent, endParent := context.WithCancelCause(t.Context())
				defer endParent(nil)
				ctx, cancel, err := etcdx.LeaseContext(parent, cli, grant.ID)
				kit.Check(t, err)
				defer cancel()
				kit.Check(t, ctx.Err())
				tc.end(scene{c, cli, grant.ID, endParent, cancel})
				expectCause(t, ctx, tc.want)
			})
		})
	}
}

func TestLeaseContextKeepsTheLeaseAndGivesTheDialCauses(t *testing.T) {
	t.Parallel()
	c := cluster.Start(t, cluster.Config{})
	cfg := c.ClientConfig()
	cfg.DialTimeout = 5 * time.Second
	cli := subject.Start(t, cfg)
	if _, _, err := etcdx.LeaseContext(t.Context(), cli, 42); !errors.Is(err, rpctypes.ErrLeaseNotFound) {
		t.Errorf("for a lease that never was, got %v", err)
	}
	grant, err := cli.Grant(kit.Bounded(t), roomyTTL)
	kit.Check(t, err)
	ctx, cancel, err := etcdx.LeaseContext(t.Context(), cli, grant.ID)
	kit.Check(t, err)
	defer cancel()
	select {
	case <-ctx.Done():
		t.Fatal(context.Cause(ctx))
	case <-time.After((roomyTTL + 1) * time.Second):
	}

	kit.EachFront(c, func(p *proxy.Proxy) { p.Refuse(); p.Reset() })
	expectCause(t, ctx, etcdx.ErrLeaseUncertain, syscall.ECONNREFUSED)
	if _, _, err := etcdx.LeaseContext(t.Context(), cli, grant.ID); !errors.Is(err, etcdx.ErrLeaseUncertain) || !errors.Is(err, syscall.ECONNREFUSED) {
		t.Errorf("opening with no connection gave %v", err)
	}

	kit.Check(t, cli.Close())
	if _, err := cli.KeepAlive(t.Context(), grant.ID); !errors.As(err, new(clientv3.ErrKeepAliveHalted)) {
		t.Errorf("after Close, KeepAlive returned %v", err)
	}
}
