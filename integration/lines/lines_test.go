package lines

import (
	"context"
	"crypto/x509"
	"errors"
	"syscall"
	"testing"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/etcdx/etcdx"
	"github.com/etcdx/etcdx/integration/internal/cluster"
	"github.com/etcdx/etcdx/integration/internal/kit"
	"github.com/etcdx/etcdx/integration/internal/subject"
	"github.com/etcdx/etcdx/internal/testbed/certs"
)

func TestMain(m *testing.M) { kit.Main(m, 6) }

// start skips the test in a short run, where other packages cover the same ground.
func start(t *testing.T, cfg cluster.Config) *cluster.Fixture {
	cluster.Long(t)
	t.Parallel()
	return cluster.Start(t, cfg)
}

func TestServerErrorsCarryTheirStatus(t *testing.T) {
	c := start(t, cluster.Config{Auth: true})
	root := subject.Start(t, c.ClientConfig())
	user := subject.Start(t, c.AddUser("app", "secret", "app/", cluster.Read))
	ctx := kit.Bounded(t)
	expect := func(err, want error, code codes.Code) {
		t.Helper()
		if !errors.Is(err, want) || status.Code(err) != code {
			t.Errorf("got %v with the code %v, want %v with %v", err, status.Code(err), want, code)
		}
	}

	_, err := root.Get(ctx, "key", clientv3.WithRev(1000))
	expect(err, rpctypes.ErrFutureRev, codes.OutOfRange)
	_, err = root.Revoke(ctx, 1)
	expect(err, rpctypes.ErrLeaseNotFound, codes.NotFound)
	_, err = root.MemberRemove(ctx, 1)
	expect(err, rpctypes.ErrMemberNotFound, codes.NotFound)
	_, err = root.UserGet(ctx, "nobody")
	expect(err, rpctypes.ErrUserNotFound, codes.FailedPrecondition)
	_, err = root.HashKV(ctx, c.Members[0].Endpoint(), 1000)
	expect(err, rpctypes.ErrFutureRev, codes.OutOfRange)
	_, err = user.Put(ctx, "app/key", "value")
	expect(err, rpctypes.ErrPermissionDenied, codes.PermissionDenied)
	refused := <-user.Watch(ctx, "other")
	expect(etcdx.Wrap(refused.Err()), rpctypes.ErrPermissionDenied, codes.PermissionDenied)
}

func TestNewGivesEachEndpointsCause(t *testing.T) {
	c := start(t, cluster.Config{TLS: true})
	fail := func(cfg clientv3.Config) error {
		t.Helper()
		// Kubernetes passes this, and clientv3 honors it before 3.7.
		cfg.DialOptions = []grpc.DialOption{grpc.WithBlock()} //nolint:staticcheck // Programs still pass it.
		cli, err := subject.New(cfg)
		if err == nil {
			_ = cli.Close()
		}
		if _, ok := errors.AsType[*etcdx.DialError](err); !ok {
			t.Fatalf("got %T %v, want a DialError", err, err)
		}
		return err
	}

	cfg := c.ClientConfig()
	cfg.TLS = certs.MustCA(t).ClientTLS(nil)
	err := fail(cfg)
	if _, ok := errors.AsType[x509.UnknownAuthorityError](err); !ok || errors.Is(err, context.DeadlineExceeded) {
		t.Errorf("with another CA, New did not fail at once for that: %v", err)
	}

	c.Members[0].Kill()
	cfg = c.ClientConfig()
	cfg.Endpoints, cfg.DialTimeout = []string{c.Members[0].DirectEndpoint()}, 2*time.Second
	if err := fail(cfg); !errors.Is(err, syscall.ECONNREFUSED) {
		t.Errorf("with the member dead: %v", err)
	}
}

func TestAClientWithAPasswordOutlivesItsLeader(t *testing.T) {
	c := start(t, cluster.Config{Size: 3, Auth: true})
	outlive(t, c, c.Leader(), (*cluster.Member).Kill)
}

func TestAClientLeavesAFrozenMember(t *testing.T) {
	c := start(t, cluster.Config{Size: 3})
	outlive(t, c, c.Followers()[0], (*cluster.Member).Freeze)
}

// outlive opens a watch and a lease on m, and requires them and calls to work
// after the fault.
func outlive(t *testing.T, c *cluster.Fixture, m *cluster.Member, fault func(*cluster.Member)) {
	if cluster.ThroughGRPCProxy() {
		t.Skip("grpc-proxy hides the members from the client")
	}
	const ttl = 6
	cfg := c.ClientConfig()
	cfg.Endpoints = []string{m.Endpoint()}
	cli := subject.Start(t, cfg)
	watch := cli.Watch(kit.Bounded(t), "key")
	grant, err := cli.Grant(kit.Bounded(t), ttl)
	kit.Check(t, err)
	renewals, err := cli.KeepAlive(kit.Bounded(t), grant.ID)
	kit.Check(t, err)
	<-renewals
	cli.SetEndpoints(c.Endpoints()...)

	fault(m)
	began := time.Now()
	c.Leader()
	_, err = c.Admin().Put(kit.Bounded(t), "key", "after")
	kit.Check(t, err)

	if resp := <-watch; len(resp.Events) != 1 || string(resp.Events[0].Kv.Value) != "after" {
		t.Errorf("the watch got %v, %v", resp.Events, resp.Err())
	}
	for range 2 * len(c.Members) { // enough to meet each of them
		_, err = cli.Get(kit.Bounded(t), "key")
		kit.Check(t, err)
		_, err = cli.Put(kit.Bounded(t), "leased", "value", clientv3.WithLease(grant.ID))
		kit.Check(t, err)
	}
	for time.Since(began) < ttl*time.Second {
		if <-renewals == nil {
			t.Fatal("the lease was lost")
		}
	}
	resp, err := c.Admin().TimeToLive(kit.Bounded(t), grant.ID)
	if err != nil || resp.TTL < 0 {
		t.Errorf("the server has the lease as %+v, %v", resp, err)
	}
}
