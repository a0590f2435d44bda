package etcdxtest_test

import (
	"context"
	"errors"
	"os"
	"slices"
	"strings"
	"testing"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"go.etcd.io/etcd/api/v3/version"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdx/etcdx"
	"github.com/etcdx/etcdx/etcdxtest"
	"github.com/etcdx/etcdx/integration/internal/kit"
)

func TestANewClusterTakesWritesAndNamesItsLeader(t *testing.T) {
	t.Parallel()
	c := etcdxtest.NewCluster(t, 3)
	cli := c.Client()
	kit.CheckWorks(t, cli)

	var endpoints []string
	for _, m := range c.Members() {
		endpoints = append(endpoints, m.Endpoint())
	}
	if len(endpoints) != 3 || !slices.Equal(endpoints, c.Config().Endpoints) {
		t.Errorf("the members are at %v, and Config has %v", endpoints, c.Config().Endpoints)
	}
	kit.Eventually(t, func() error { // a busy machine can cause an election in between
		leader := c.Leader()
		status, err := cli.Status(kit.Bounded(t), leader.Endpoint())
		kit.Check(t, err)
		if !slices.Contains(c.Members(), leader) {
			t.Fatal("the leader is not one of Members")
		}
		if status.Leader != status.Header.MemberId {
			return errors.New("the member does not lead")
		}
		return nil
	})
}

func TestTheServerIsTheReleaseOfTheClient(t *testing.T) {
	if os.Getenv("ETCD_BIN") != "" {
		t.Skip("ETCD_BIN chooses the server")
	}
	t.Parallel()
	c := etcdxtest.NewCluster(t, 1)
	status, err := c.Client().Status(kit.Bounded(t), c.Leader().Endpoint())
	kit.Check(t, err)
	if status.Version != version.Version {
		t.Errorf("the server is %s, and clientv3 %s", status.Version, version.Version)
	}
}

func TestWithTLSDemandsAClientCertificate(t *testing.T) {
	t.Parallel()
	c := etcdxtest.NewCluster(t, 1, etcdxtest.WithTLS())
	kit.CheckWorks(t, c.Client())
	kit.CheckWorks(t, kit.Clientv3.Start(t, c.NewLink().Config()))

	cfg := c.Config()
	cfg.TLS.Certificates = nil
	if _, err := etcdx.New(cfg); !errors.As(err, new(*etcdx.DialError)) {
		t.Errorf("a client with no certificate got %v", err)
	}
	kit.CheckWorks(t, c.Client()) // so each Config is a copy
}

func TestWithAuthLogsInAsRoot(t *testing.T) {
	t.Parallel()
	c := etcdxtest.NewCluster(t, 1, etcdxtest.WithAuth())
	kit.Check(t, kit.ErrOf(c.Client().UserAdd(kit.Bounded(t), "alice", "password")))

	cfg := c.Config()
	cfg.Username, cfg.Password = "", ""
	if _, err := kit.Clientv3.Start(t, cfg).Get(kit.Bounded(t), "key"); !errors.Is(err, rpctypes.ErrUserEmpty) {
		t.Errorf("a client with no login got %v", err)
	}
}

func TestFlagsReachEachMemberAndOptionsReachTheClient(t *testing.T) {
	t.Parallel()
	c := etcdxtest.NewCluster(t, 2, etcdxtest.WithFlags("--max-request-bytes", "5000"), etcdxtest.WithFlags("--max-txn-ops=1"))
	for _, m := range c.Members() {
		if _, err := clientOf(t, c, m).Put(kit.Bounded(t), "key", strings.Repeat("x", 6000)); !errors.Is(err, rpctypes.ErrRequestTooLarge) {
			t.Errorf("a large Put to %v gave %v", m, err)
		}
	}
	get := clientv3.OpGet("key")
	_, err := c.Client(etcdx.WithPlainErrors()).Txn(kit.Bounded(t)).Then(get, get).Commit()
	if err != rpctypes.ErrTooManyOps { //nolint:errorlint // Only a plain error is identical.
		t.Errorf("a long Txn gave %#v", err)
	}
}

func TestTheEnvironmentConfiguresNoMember(t *testing.T) {
	t.Setenv("ETCD_NAME", "which etcd refuses beside --name")
	kit.CheckWorks(t, etcdxtest.NewCluster(t, 1).Client())
}

// expectSilence requires a read that needs no quorum to time out.
func expectSilence(t *testing.T, cli *clientv3.Client) {
	t.Helper()
	if _, err := cli.Get(kit.Within(t, silence), "key", clientv3.WithSerializable()); !errors.Is(err, context.DeadlineExceeded) {
		t.Errorf("got %v, want silence", err)
	}
}
