package doctor

import (
	"context"
	"crypto/tls"
	"net"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"testing"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"

	"github.com/etcdx/etcdx"
	"github.com/etcdx/etcdx/integration/internal/cluster"
	"github.com/etcdx/etcdx/integration/internal/kit"
	"github.com/etcdx/etcdx/integration/internal/proxy"
	"github.com/etcdx/etcdx/internal/testbed/certs"
)

// unknownHost has an empty label, so Go's resolver rejects it without a query.
const unknownHost = "etcd..invalid:2379"

func write(t *testing.T, cert *certs.Cert) certs.Files {
	t.Helper()
	files, err := cert.Write(t.TempDir(), "test")
	if err != nil {
		t.Fatal(err)
	}
	return files
}

func identity(files certs.Files) []string {
	return []string{"--cert", files.Cert, "--key", files.Key}
}

func TestEachEndpointGetsItsOwnCauseInTheOrderGiven(t *testing.T) {
	t.Parallel()
	c := cluster.Start(t, cluster.Config{})
	report := examine(t, briefly, endpoints(
		proxy.ClosedPort(t), proxy.SilentPort(t), unknownHost, c.Members[0].MetricsAddr(), "http://127.0.0.1", c.Endpoints()[0],
	))
	expect(t, report,
		finding{"+!----", "connection refused; check that etcd is running"},
		finding{"+!----", "no answer to the connection attempt"},
		finding{"!-----", "cannot look up etcd..invalid: no such host"},
		finding{"++-!--", "not its metrics or peer port"},
		finding{"!-----", "the endpoint has no port"},
		healthy,
	)
}

func TestTLSToAPlainPortIsNamed(t *testing.T) {
	t.Parallel()
	c := cluster.Start(t, cluster.Config{})
	addr := kit.HostPort(c.Endpoints()[0])
	expect(t, examine(t, endpoints("https://"+addr, "http://"+addr)), finding{"++!---", "the port likely serves plain text"})

	report := examine(t, reach(c, "--cacert", c.CAFile)...)
	expect(t, report, healthy)
	expectWarnings(t, report, "TLS was asked for, but the connection is in plain text")
}

func TestPlainToATLSPortIsNamed(t *testing.T) {
	t.Parallel()
	c := cluster.Start(t, cluster.Config{TLS: true})
	addr := kit.HostPort(c.Endpoints()[0])
	expect(t, examine(t, endpoints(addr)), finding{"++!---", "the port likely expects TLS: use https://"})
	expect(t, examine(t, endpoints("http://"+addr, "https://"+addr), "--cacert", c.CAFile),
		finding{"++!---", "an http:// first endpoint turns TLS off for all endpoints"})
}

func TestAWrongNameListsTheRightOnes(t *testing.T) {
	t.Parallel()
	c := cluster.Start(t, cluster.Config{ServerCert: &certs.Spec{DNSNames: []string{"etcd-0", "etcd-1"}}})
	report := examine(t, reach(c, "--cacert", c.CAFile)...)
	expect(t, report, finding{"++!---", "not valid for 127.0.0.1, only for etcd-0, etcd-1"})
	if ep := report.Endpoints[0]; !slices.Equal(ep.CertNames, []string{"etcd-0", "etcd-1"}) || !ep.CertExpiry.After(time.Now()) {
		t.Errorf("the refused certificate is not described: %+v", ep)
	}
	expect(t, examine(t, reach(c, "--insecure-skip-tls-verify")...), healthyTLS)

	t.Run("through the program's dialer", func(t *testing.T) {
		cfg := c.ClientConfig()
		cfg.Endpoints = []string{"etcd-0", "etcd-2"}
		cfg.DialOptions = []grpc.DialOption{grpc.WithContextDialer(func(ctx context.Context, _ string) (net.Conn, error) {
			return new(net.Dialer).DialContext(ctx, "tcp", kit.HostPort(c.Endpoints()[0]))
		})}
		want := []finding{healthyTLS, {"++!---", "not valid for etcd-2, only for etcd-0, etcd-1"}}
		expect(t, etcdx.Diagnose(t.Context(), cfg), want...)

		cfg.DialOptions = append(cfg.DialOptions, grpc.WithTransportCredentials(credentials.NewTLS(cfg.TLS)))
		cfg.TLS = nil
		expect(t, etcdx.Diagnose(t.Context(), cfg), want...)
	})
}

func TestAnExpiredServerCertificateIsNamed(t *testing.T) {
	t.Parallel()
	c := cluster.Start(t, cluster.Config{ServerCert: new(certs.Loopback().Expired())})
	expect(t, examine(t, reach(c, "--cacert", c.CAFile)...), finding{"++!---", "the server certificate expired on"})

	report := examine(t, reach(c, "--insecure-skip-tls-verify")...)
	expect(t, report, healthyTLS)
	expectWarnings(t, report, "the server certificate expired on")
}

func TestMutualTLSFaultsAreNamed(t *testing.T) {
	t.Parallel()
	c := cluster.Start(t, cluster.Config{ClientCertAuth: true})
	regenerated := certs.MustCA(t)
	rejected := finding{"++!---", "the server rejected the client certificate"}
	with := func(ca string, client certs.Files) []string {
		return slices.Concat(reach(c, "--cacert", ca), identity(client))
	}

	report := examine(t, with(c.CAFile, c.ClientFiles)...)
	expect(t, report, healthyTLS)
	expectWarnings(t, report)
	expect(t, examine(t, with(write(t, regenerated.Cert).Cert, c.ClientFiles)...), finding{"++!---", "signed by an unknown authority"})
	expect(t, examine(t, reach(c, "--cacert", c.CAFile)...), rejected)
	expect(t, examine(t, with(c.CAFile, write(t, regenerated.MustIssue(t, certs.Spec{})))...), rejected)

	// The command names an expired certificate without asking the server.
	expired := c.CA.MustIssue(t, certs.Spec{}.Expired())
	if out := run(t, nil, with(c.CAFile, write(t, expired))...); out.code != 2 || !strings.Contains(out.stderr, "test.crt expired on") {
		t.Errorf("with an expired certificate: %+v", out)
	}
	cfg := c.ClientConfig()
	cfg.TLS = &tls.Config{RootCAs: c.CA.Pool(), Certificates: []tls.Certificate{expired.TLS()}}
	report = etcdx.Diagnose(t.Context(), cfg)
	expect(t, report, rejected)
	expectWarnings(t, report, "the client certificate expired on")
}

func TestCertificatesThatExpireWithin14DaysDrawAWarning(t *testing.T) {
	t.Parallel()
	const day = 24 * time.Hour
	server := certs.Loopback().ExpiringIn(13 * day)
	c := cluster.Start(t, cluster.Config{ClientCertAuth: true, ServerCert: &server})
	lasting := func(d time.Duration) etcdx.Report {
		client := write(t, c.CA.MustIssue(t, certs.Spec{}.ExpiringIn(d)))
		return examine(t, slices.Concat(reach(c, "--cacert", c.CAFile), identity(client))...)
	}
	aboutServer := c.Endpoints()[0] + ": the server certificate expires on"

	report := lasting(15 * day)
	expect(t, report, healthyTLS)
	expectWarnings(t, report, aboutServer)
	if ep := report.Endpoints[0]; !ep.CertExpiry.Equal(server.NotAfter) || !slices.Equal(ep.CertNames, []string{"localhost", "127.0.0.1"}) {
		t.Errorf("the certificate: %+v", ep)
	}
	expectWarnings(t, lasting(day), aboutServer, "the client certificate expires on")
}

func TestAWebServerThatSpeaksHTTP2IsNotTakenForEtcd(t *testing.T) {
	t.Parallel()
	web := httptest.NewUnstartedServer(http.NotFoundHandler())
	web.EnableHTTP2 = true
	web.StartTLS()
	defer web.Close()
	expect(t, examine(t, at(web.URL, "--insecure-skip-tls-verify")...), finding{"+++!--", "does not serve etcd's API"})
}
