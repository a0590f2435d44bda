package cluster

import (
	"context"
	"errors"
	"flag"
	"log"
	"slices"
	"testing"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/goleak"

	"github.com/etcdx/etcdx/internal/testbed/certs"
)

// patience is a limit that only a hung test reaches.
const patience = 30 * time.Second

func TestMain(m *testing.M) {
	if err := flag.Set("test.parallel", "6"); err != nil {
		log.Fatal(err)
	}
	goleak.VerifyTestMain(m)
}

func within(t *testing.T, d time.Duration) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), d)
	t.Cleanup(cancel)
	return ctx
}

func connect(t *testing.T, cfg clientv3.Config) *clientv3.Client {
	t.Helper()
	client, err := clientv3.New(cfg)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = client.Close() })
	return client
}

func put(t *testing.T, client *clientv3.Client, key string) *pb.ResponseHeader {
	t.Helper()
	resp, err := client.Put(within(t, patience), key, "v")
	if err != nil {
		t.Fatalf("Put(%q): %v", key, err)
	}
	return resp.Header
}

func TestSecureClusterServesItsUsers(t *testing.T) {
	t.Parallel()
	c := Start(t, Config{ClientCertAuth: true, Auth: true, JWT: true})
	put(t, connect(t, c.ClientConfig()), "root")

	cfg := c.AddUser("alice", "secret", "alice/", ReadWrite)
	for _, endpoint := range []string{c.Members[0].Endpoint(), c.StartGRPCProxy().Endpoint()} {
		cfg.Endpoints = []string{endpoint}
		alice := connect(t, cfg)
		put(t, alice, "alice/key")
		if _, err := alice.Put(within(t, patience), "bob/key", "v"); !errors.Is(err, rpctypes.ErrPermissionDenied) {
			t.Errorf("Put outside the prefix through %s: %v; want permission denied", endpoint, err)
		}
	}

	if got := c.MetricSum("grpc_server_handled_total", "grpc_method", "Put", "grpc_code", "OK"); got != 3 {
		t.Errorf("the server counted %v Puts; want 3", got)
	}
	if _, err := c.Members[0].Metric("grpc_server_handled"); err == nil {
		t.Error("a misspelt metric gave no error")
	}
	if !c.AtLeast(3, 4, 0) || c.AtLeast(4, 0, 0) {
		t.Errorf("AtLeast misjudges version %v", c.Version)
	}
}

func TestAdminWorksWhereOtherClientsCannot(t *testing.T) {
	t.Parallel()
	const advertised = "https://127.0.0.1:1"
	c := Start(t, Config{ServerCert: new(certs.Loopback().Expired()), AdvertiseClientURL: advertised})

	_, err := connect(t, c.ClientConfig()).Get(within(t, 500*time.Millisecond), "key")
	if err == nil {
		t.Error("a client accepted the expired certificate")
	}
	c.Members[0].Proxy.Pause()
	c.EnableAuth()
	list, err := c.Admin().MemberList(within(t, patience))
	if err != nil {
		t.Fatal(err)
	}
	if got := list.Members[0].ClientURLs; !slices.Equal(got, []string{advertised}) {
		t.Errorf("the member advertises %v; want %s", got, advertised)
	}
	put(t, c.Admin(), "key")
}

func TestSimpleTokensExpire(t *testing.T) {
	t.Parallel()
	c := Start(t, Config{Auth: true, TokenTTL: time.Second})
	login, err := c.Admin().Authenticate(within(t, patience), RootUser, RootPassword)
	if err != nil {
		t.Fatal(err)
	}
	put(t, c.Admin(), "key")
	cfg := c.ClientConfig()
	cfg.Username, cfg.Password, cfg.Token = "", "", login.Token

	// Polling would renew the token. etcd sweeps tokens once a second.
	time.Sleep(3 * time.Second)
	if _, err := connect(t, cfg).Get(within(t, patience), "key"); !errors.Is(err, rpctypes.ErrInvalidAuthToken) {
		t.Errorf("Get with an old token: %v; want invalid auth token", err)
	}
	put(t, c.Admin(), "key")
}

func TestLearnerJoins(t *testing.T) {
	t.Parallel()
	c := Start(t, Config{})
	learner := c.AddLearner()

	status, err := learner.Status()
	if err != nil {
		t.Fatal(err)
	}
	if !status.IsLearner || c.Member(status.Header.MemberId) != learner {
		t.Errorf("status of the learner: %v", status)
	}
}
