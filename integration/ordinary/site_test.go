package ordinary

import (
	"context"
	"crypto/tls"
	"os"
	"path/filepath"
	"sync/atomic"
	"testing"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"

	"github.com/etcdx/etcdx/integration/internal/cluster"
	"github.com/etcdx/etcdx/integration/internal/kit"
	"github.com/etcdx/etcdx/internal/testbed/certs"
)

// The program's user, its role of the same name, and the keys that it may use.
const (
	user       = "app"
	userPrefix = "app/"
)

// A setup is how the program proves who it is. All use TLS.
type setup struct {
	name          string
	jwt, password bool
	// certificate is the name in the client's certificate, or empty if it shows none.
	certificate string
}

const simple, jwt, certificate = "simple tokens", "JWT", "certificate users"

var setups = []setup{
	{name: simple, password: true},
	{name: jwt, jwt: true, password: true, certificate: "no user's name"},
	{name: certificate, certificate: user},
}

// A site is a cluster with an operator, and a program that runs on both clients.
type site struct {
	*cluster.Cluster
	setup setup
	pair  *pair

	serverCA *certs.CA
	// serverLink leads to the folder with the members' current certificate.
	serverLink string
	// The program takes these up as soon as they change.
	password   atomic.Pointer[string]
	clientCert atomic.Pointer[tls.Certificate]
}

func startSite(t *testing.T, how setup) *site {
	s := &site{setup: how, serverCA: certs.MustCA(t), serverLink: filepath.Join(t.TempDir(), "current")}
	s.issueServerCert(t)
	s.Cluster = cluster.Start(t, cluster.Config{
		Size: 3, ElectionTimeout: cluster.Steady,
		Auth: true, JWT: how.jwt, TLS: true, ClientCertAuth: how.certificate != "",
		Flags: []string{
			"--cert-file=" + filepath.Join(s.serverLink, "server.crt"),
			"--key-file=" + filepath.Join(s.serverLink, "server.key"),
		},
	}).Cluster
	s.issueClientCert(t)
	s.password.Store(new("first password"))
	kit.Check(t, s.AddUser(user, *s.password.Load(), userPrefix, cluster.ReadWrite))
	s.pair = startPair(t, s.Cluster, userPrefix, s.programConfig(), s.programConfig())
	return s
}

// issueServerCert swaps both files at once. etcd reads them again for each new connection.
func (s *site) issueServerCert(t *testing.T) {
	t.Helper()
	dir, err := os.MkdirTemp(filepath.Dir(s.serverLink), "")
	kit.Check(t, err)
	kit.Check(t, kit.ErrOf(s.serverCA.MustIssue(t, certs.Loopback()).Write(dir, "server")))
	kit.Check(t, os.Symlink(dir, s.serverLink+".new"))
	kit.Check(t, os.Rename(s.serverLink+".new", s.serverLink))
}

func (s *site) issueClientCert(t *testing.T) {
	t.Helper()
	s.clientCert.Store(new(s.CA.MustIssue(t, certs.Spec{CommonName: s.setup.certificate}).TLS()))
}

func (s *site) programConfig() clientv3.Config {
	cfg := s.ClientConfig()
	cfg.Username, cfg.Password, cfg.TLS = "", "", s.serverCA.ClientTLS(nil)
	if s.setup.certificate != "" {
		cfg.TLS.GetClientCertificate = func(*tls.CertificateRequestInfo) (*tls.Certificate, error) { return s.clientCert.Load(), nil }
	}
	if s.setup.password {
		cfg.Username, cfg.Password = user, *s.password.Load()
		cfg.DialOptions = []grpc.DialOption{grpc.WithChainUnaryInterceptor(s.sendCurrentPassword)}
	}
	return cfg
}

// sendCurrentPassword stands in for setting Client.Password, which is a data race with either client.
func (s *site) sendCurrentPassword(ctx context.Context, method string, req, reply any, cc *grpc.ClientConn, invoke grpc.UnaryInvoker, opts ...grpc.CallOption) error {
	if login, ok := req.(*pb.AuthenticateRequest); ok {
		req = &pb.AuthenticateRequest{Name: login.Name, Password: *s.password.Load()}
	}
	return invoke(ctx, method, req, reply, cc, opts...)
}

// awaitLeader also waits until each member has applied what the operator has done.
func (s *site) awaitLeader(t *testing.T) *cluster.Member {
	t.Helper()
	leader, err := s.Leader()
	kit.Check(t, err)
	return leader
}

func (s *site) aFollower(t *testing.T) *cluster.Member {
	t.Helper()
	followers, err := s.Followers()
	kit.Check(t, err)
	return followers[0]
}

func (s *site) setEndpoints(endpoints ...string) {
	s.pair.clientv3.cli.SetEndpoints(endpoints...)
	s.pair.etcdx.cli.SetEndpoints(endpoints...)
}
