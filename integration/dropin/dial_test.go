package dropin

import (
	"context"
	"crypto/x509"
	"errors"
	"net"
	"path/filepath"
	"regexp"
	"strings"
	"syscall"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
	"google.golang.org/grpc"

	"github.com/etcdx/etcdx"
	"github.com/etcdx/etcdx/integration/internal/cluster"
	"github.com/etcdx/etcdx/integration/internal/kit"
	"github.com/etcdx/etcdx/integration/internal/proxy"
	"github.com/etcdx/etcdx/integration/internal/subject"
	"github.com/etcdx/etcdx/internal/testbed/certs"
)

func newFailure(t *testing.T, cfg clientv3.Config, opts ...etcdx.Option) error {
	t.Helper()
	cli, err := subject.New(cfg, opts...)
	if err == nil {
		_ = cli.Close()
		t.Fatal("New succeeded")
	}
	return err
}

// checkLines checks that err is a DialError with a line for each endpoint, in
// order, that goes on as the pattern for it says.
func checkLines(t *testing.T, err error, endpoints []string, patterns ...string) {
	t.Helper()
	if _, ok := errors.AsType[*etcdx.DialError](err); !ok {
		t.Fatalf("got %T %v, want a DialError", err, err)
	}
	lines := strings.Split(err.Error(), "\n")[1:]
	if len(lines) != len(patterns) {
		t.Fatalf("want %d endpoints in: %v", len(patterns), err)
	}
	for i, line := range lines {
		want := "^  " + regexp.QuoteMeta(endpoints[i]) + ": " + patterns[i]
		if !regexp.MustCompile(want).MatchString(line) || strings.Contains(line, "desc = ") || strings.Contains(line, "transport: ") {
			t.Errorf("got\n%s\nwant\n%s", line, want)
		}
	}
}

func checkReaches[E error](t *testing.T, err error) {
	t.Helper()
	if e, ok := errors.AsType[E](err); !ok {
		t.Errorf("errors.As finds no %T in: %v", e, err)
	}
}

// refusedAtOnce returns the error of New, which must not have waited out its
// timeout, with a password or without.
func refusedAtOnce(t *testing.T, cfg clientv3.Config, pattern string) (err error) {
	t.Helper()
	for _, password := range []string{"", cluster.RootPassword} {
		cfg.Username, cfg.Password = cluster.RootUser, password
		err = newFailure(t, cfg)
		checkLines(t, err, cfg.Endpoints, pattern)
		if errors.Is(err, context.DeadlineExceeded) || etcdx.Classify(err) != etcdx.ClassTLS || etcdx.IsTransient(err) {
			t.Errorf("New waited, or the class is %v: %v", etcdx.Classify(err), err)
		}
	}
	return err
}

func TestAWrongSANFailsNewAtOnceWithAllNames(t *testing.T) {
	t.Parallel()
	spec := certs.Spec{DNSNames: []string{"etcd-0.test", "etcd.test"}, IPs: []net.IP{net.IPv6loopback}}
	c := cluster.Start(t, cluster.Config{ServerCert: &spec})
	const holds = `, only for etcd-0\.test, etcd\.test, ::1; `

	cfg := c.ClientConfig()
	err := refusedAtOnce(t, cfg, `the server certificate is not valid for 127\.0\.0\.1`+holds)
	checkReaches[x509.HostnameError](t, err)

	cfg.DialOptions = []grpc.DialOption{grpc.WithContextDialer(dialerTo(cfg.Endpoints[0]))}
	cfg.Endpoints = []string{"pod-7"}
	err = refusedAtOnce(t, cfg, "the server certificate is not valid for pod-7"+holds)
	checkReaches[x509.HostnameError](t, err)
}

func TestARegeneratedCAFailsNewAtOnce(t *testing.T) {
	t.Parallel()
	c := secured.Get(t)
	cfg := c.ClientConfig()
	cfg.TLS = certs.MustCA(t).ClientTLS(c.ClientCert)
	err := refusedAtOnce(t, cfg, "the server certificate is signed by an unknown authority .* regenerated")
	checkReaches[x509.UnknownAuthorityError](t, err)
}

func TestAnExpiredServerCertificateFailsNewAtOnceWithItsDate(t *testing.T) {
	t.Parallel()
	spec := certs.Loopback().Expired()
	c := cluster.Start(t, cluster.Config{ServerCert: &spec})
	err := refusedAtOnce(t, c.ClientConfig(), "the server certificate expired on "+spec.NotAfter.UTC().Format(time.DateTime)+" UTC; ")
	checkReaches[x509.CertificateInvalidError](t, err)
}

func TestARejectedClientCertificateFailsNewAtOnce(t *testing.T) {
	t.Parallel()
	c := secured.Get(t)
	for name, cert := range map[string]*certs.Cert{
		"missing": nil,
		"foreign": certs.MustCA(t).MustIssue(t, certs.Spec{}),
		"expired": c.CA.MustIssue(t, certs.Spec{}.Expired()),
	} {
		t.Run(name, func(t *testing.T) {
			cfg := c.ClientConfig()
			cfg.TLS = c.CA.ClientTLS(cert)
			_ = refusedAtOnce(t, cfg, `the server rejected the client certificate \([a-z ]+\); check `)
		})
	}
}

func TestNewGivesTheCauseOnceTheDialTimeoutHasPassed(t *testing.T) {
	t.Parallel()
	plain, tls := single.Get(t), secured.Get(t)
	plainAddr, tlsAddr := kit.HostPort(plain.Endpoints()[0]), kit.HostPort(tls.Endpoints()[0])
	const hungUp = "the server closed the connection before it was set up; "
	for name, tc := range map[string]struct {
		endpoint string
		withTLS  bool
		class    etcdx.Class
		pattern  string
	}{
		"closed port":    {proxy.ClosedPort(t), false, etcdx.ClassUnavailable, "connection refused; check that etcd is running"},
		"silent port":    {proxy.SilentPort(t), false, etcdx.ClassUnavailable, "no answer to the connection attempt; check "},
		"unknown host":   {"etcd.invalid:2379", false, etcdx.ClassUnavailable, "cannot look up etcd.invalid: no such host; check "},
		"missing socket": {"unix://" + filepath.Join("/", kit.Unique(), "etcd.sock"), false, etcdx.ClassUnavailable, "no such socket file; "},
		"HTTP/1.1 port":  {proxy.HTTP1Port(t), false, etcdx.ClassUnavailable, "the server answered in HTTP/1.1, not gRPC; "},
		"metrics port":   {plain.Members[0].MetricsAddr(), false, etcdx.ClassUnavailable, "the server answered in HTTP/1.1, not gRPC; "},
		"TLS to plain":   {"https://" + plainAddr, true, etcdx.ClassTLS, ".*; the port likely serves plain text"},
		"plain to TLS":   {tlsAddr, false, etcdx.ClassTLS, hungUp + "the port likely expects TLS: use https://"},
		"http with TLS":  {"http://" + tlsAddr, true, etcdx.ClassTLS, hungUp + ".*an http:// first endpoint turns TLS off"},
		"joined list":    {plainAddr + "," + plainAddr, false, etcdx.ClassUnavailable, ".*; this looks like a comma-joined list"},
		"missing port":   {"etcd.invalid", false, etcdx.ClassUnavailable, ".*; the endpoint has no port"},
		"unknown scheme": {"tcp://" + plainAddr, false, etcdx.ClassUnavailable, `.*; unknown scheme "tcp"`},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			cfg := clientv3.Config{Endpoints: []string{tc.endpoint}, DialTimeout: kit.Brief, Logger: zap.NewNop()}
			if tc.withTLS {
				cfg.TLS = tls.ClientConfig().TLS
			}
			err := newFailure(t, cfg)
			checkLines(t, err, cfg.Endpoints, tc.pattern)
			if !errors.Is(err, context.DeadlineExceeded) || etcdx.Classify(err) != tc.class {
				t.Errorf("want a deadline of class %v, got %v: %v", tc.class, etcdx.Classify(err), err)
			}
		})
	}
}

func TestThreeEndpointsKeepTheirOwnCausesInOrder(t *testing.T) {
	t.Parallel()
	c := secured.Get(t)
	for name, password := range map[string]string{"no password": "", "password": cluster.RootPassword} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			cfg := c.ClientConfig()
			cfg.Endpoints = []string{"https://etcd.invalid:2379", cfg.Endpoints[0], "https://" + proxy.ClosedPort(t)}
			cfg.TLS, cfg.DialTimeout, cfg.Password = certs.MustCA(t).ClientTLS(c.ClientCert), kit.Brief, password

			err := newFailure(t, cfg, etcdx.WithPlainErrors())
			checkLines(t, err, cfg.Endpoints, "cannot look up", ".* unknown authority", "connection refused")
			checkReaches[*net.DNSError](t, err)
			checkReaches[x509.UnknownAuthorityError](t, err)
			if !errors.Is(err, syscall.ECONNREFUSED) || etcdx.Classify(err) != etcdx.ClassUnavailable {
				t.Errorf("no ECONNREFUSED, or the class is %v", etcdx.Classify(err))
			}
		})
	}
}

func TestOneGoodEndpointIsEnoughForNew(t *testing.T) {
	t.Parallel()
	cfg := secured.Get(t).ClientConfig()
	cfg.Endpoints = append([]string{"https://" + proxy.SilentPort(t), "https://" + proxy.ClosedPort(t)}, cfg.Endpoints...)
	kit.CheckWorks(t, subject.Start(t, cfg))
}

func TestRejectOldClusterRefusesOnlyServersBefore36(t *testing.T) {
	t.Parallel()
	c := secured.Get(t)
	cfg := c.ClientConfig()
	cfg.RejectOldCluster = true
	if c.AtLeast(3, 6, 0) {
		kit.CheckWorks(t, subject.Start(t, cfg))
	} else if err := newFailure(t, cfg); !identical(err, clientv3.ErrOldCluster) {
		t.Errorf("etcd %v: got %v", c.Version, err)
	}
}
