package etcdx_test

import (
	"context"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"errors"
	"fmt"
	"net"
	"os"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/status"

	"github.com/etcdx/etcdx"
	"github.com/etcdx/etcdx/internal/compat"
	"github.com/etcdx/etcdx/internal/etcdtest"
)

const (
	timedOutHeading = "etcdx: no connection to etcd: context deadline exceeded\n  "
	tlsHeading      = "etcdx: no connection to etcd, TLS failed\n  "
	refusedText     = "connection refused; check that etcd is running and listens for clients there"
)

// startTLSStub returns a server for two names and an address, and a client
// configuration that trusts it.
func startTLSStub(t *testing.T, notAfter time.Time) (*etcdtest.Server, *tls.Config) {
	t.Helper()
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		t.Fatal(err)
	}
	template := &x509.Certificate{
		Subject: pkix.Name{CommonName: "stub"}, NotBefore: time.Unix(0, 0), NotAfter: notAfter,
		DNSNames: []string{"etcd-0", "*.etcd.test"}, IPAddresses: []net.IP{net.IPv6loopback},
	}
	der, err := x509.CreateCertificate(rand.Reader, template, template, key.Public(), key)
	if err != nil {
		t.Fatal(err)
	}
	cert, err := x509.ParseCertificate(der)
	if err != nil {
		t.Fatal(err)
	}
	roots := x509.NewCertPool()
	roots.AddCert(cert)
	creds := credentials.NewServerTLSFromCert(&tls.Certificate{Certificate: [][]byte{der}, PrivateKey: key})
	return etcdtest.Start(t, etcdtest.Succeed, grpc.Creds(creds)), &tls.Config{RootCAs: roots}
}

func checkText(t *testing.T, err error, want string) {
	t.Helper()
	if err == nil || err.Error() != want {
		t.Errorf("got\n%v\nwant\n%s", err, want)
	}
}

func TestNewNamesEachEndpointsOwnCauseInOrder(t *testing.T) {
	t.Parallel()
	server, trust := startTLSStub(t, time.Now().Add(time.Hour))
	cfg := dialOnly(func(ctx context.Context, addr string) (net.Conn, error) {
		switch addr {
		case "silent:2379":
			<-ctx.Done()
			return nil, ctx.Err()
		case "etcd-0:2379":
			return nil, errNoSuchHost
		case "misnamed:2379":
			return server.Dial(ctx, addr)
		default:
			return nil, errStubRefused
		}
	}, "https://silent:2379", " etcd-0:2379\t", "", "misnamed:2379", "https://closed:2379")
	cfg.TLS, cfg.DialTimeout = trust, 2*time.Second

	err := mustFailNew(t, cfg)
	checkText(t, err, `etcdx: no connection to etcd: context deadline exceeded
  https://silent:2379: no answer to the connection attempt; check the address, firewalls on the way, and that the member is not hung or still starting
  etcd-0:2379: cannot look up etcd-0: no such host; check the host name and DNS
  misnamed:2379: the server certificate is not valid for misnamed, only for etcd-0, *.etcd.test, ::1; dial a name that it holds, or reissue it with this one
  https://closed:2379: `+refusedText)

	if !errors.Is(err, context.DeadlineExceeded) || !os.IsTimeout(err) || !errors.Is(err, syscall.ECONNREFUSED) {
		t.Error("the deadline or ECONNREFUSED is out of reach")
	}
	if dns, _ := errors.AsType[*net.DNSError](err); dns != errNoSuchHost {
		t.Errorf("errors.As finds the DNS error %v", dns)
	}
	if wrongName, _ := errors.AsType[x509.HostnameError](err); wrongName.Host != "misnamed" {
		t.Errorf("errors.As finds a HostnameError for %q", wrongName.Host)
	}
	if dialErr, ok := errors.AsType[*etcdx.DialError](err); !ok || !identical(dialErr.Endpoints[3].Err, errStubRefused) {
		t.Errorf("the dialer's own error is missing from %#v", err)
	}
	checkEverySpelling(t, err, answers{class: "unavailable", code: codes.Unavailable, transient: true})
	if etcdx.SafeToRetry(compat.MethodRange, nil, err) {
		t.Error("a read may be repeated although its deadline has passed")
	}
}

func TestNewDoesNotWaitOutACertificateThatIsRefused(t *testing.T) {
	valid, trustValid := startTLSStub(t, time.Now().Add(time.Hour))
	expired, trustExpired := startTLSStub(t, time.Date(2020, 2, 3, 4, 5, 6, 0, time.UTC))
	for _, tc := range []struct {
		server         *etcdtest.Server
		trust          *tls.Config
		endpoint, want string
	}{
		{valid, trustValid, "127.0.0.1:2379", "the server certificate is not valid for 127.0.0.1, only for etcd-0, *.etcd.test, ::1; dial a name that it holds, or reissue it with this one"},
		{valid, trustExpired, "etcd-0:2379", "the server certificate is signed by an unknown authority (CN=stub); check that the client trusts the CA that signed it, which may have been regenerated"},
		{expired, trustExpired, "etcd-0:2379", "the server certificate expired on 2020-02-03 04:05:06 UTC; renew it, or check this machine's clock"},
	} {
		for _, opt := range []etcdx.Option{nil, etcdx.WithPlainErrors()} {
			for _, password := range []string{"", "secret"} {
				cfg := dialOnly(tc.server.Dial, tc.endpoint)
				cfg.TLS, cfg.DialTimeout, cfg.Username, cfg.Password = tc.trust, etcdtest.Ample, "app", password
				err := mustFailNew(t, cfg, opt)
				checkText(t, err, tlsHeading+tc.endpoint+": "+tc.want)
				if _, ok := errors.AsType[*etcdx.DialError](err); !ok || errors.Is(err, context.DeadlineExceeded) {
					t.Errorf("got a %T, or waited for the deadline: %v", err, err)
				}
				checkEverySpelling(t, err, answers{class: "tls", code: codes.Unavailable})
			}
		}
	}
}

func TestNewWaitsForOneEndpointAlthoughAnotherHasABadCertificate(t *testing.T) {
	server, trust := startTLSStub(t, time.Now().Add(time.Hour))
	var badAttempts atomic.Int32
	cfg := dialOnly(func(ctx context.Context, addr string) (net.Conn, error) {
		if addr == "misnamed:2379" {
			badAttempts.Add(1)
		} else if badAttempts.Load() < 2 {
			return nil, errStubRefused
		}
		return server.Dial(ctx, addr)
	}, "misnamed:2379", "etcd-0:2379")
	cfg.TLS, cfg.DialTimeout = trust, etcdtest.Ample
	if _, err := mustNew(t, cfg).Get(etcdtest.Context(t, etcdtest.Ample), "k"); err != nil {
		t.Error(err)
	}
}

func TestAFailedDialPointsOutASlipInTheEndpoint(t *testing.T) {
	t.Parallel()
	malformed := func(_ context.Context, addr string) (net.Conn, error) {
		if addr == "[::1]:2379" || addr == "etcd-pod" {
			return nil, errStubRefused
		}
		return nil, &net.AddrError{Err: "malformed"}
	}
	cfg := dialOnly(malformed, "a:2379,b:2379", "etcd-0", "http://etcd-0", "tcp://etcd-0:2379", "[::1]:2379", "etcd-pod")
	cfg.DialTimeout = time.Second
	checkText(t, mustFailNew(t, cfg), `etcdx: no connection to etcd: context deadline exceeded
  a:2379,b:2379: malformed; this looks like a comma-joined list: give each endpoint as an entry of its own
  etcd-0: malformed; the endpoint has no port: etcd's client port is usually 2379
  http://etcd-0: malformed; the endpoint has no port: etcd's client port is usually 2379
  tcp://etcd-0:2379: malformed; unknown scheme "tcp": use http, https, unix or unixs
  [::1]:2379: `+refusedText+`
  etcd-pod: `+refusedText) // to its dialer, a name with no port makes sense
}

func TestNoEndpointIsRejectedBeforeItIsDialled(t *testing.T) {
	server := etcdtest.Start(t, etcdtest.Succeed)
	for _, endpoint := range []string{"etcd-0", "a:1,b:2", "tcp://etcd-0:2379", "pod/etcd-0", "::1"} {
		cfg := dialOnly(server.Dial, endpoint)
		cfg.DialTimeout = etcdtest.Ample
		if _, err := mustNew(t, cfg).Get(etcdtest.Context(t, etcdtest.Ample), "k"); err != nil {
			t.Errorf("%s: %v", endpoint, err)
		}
	}
}

func TestADialersStatusDoesNotEndTheWaitForAConnection(t *testing.T) {
	t.Parallel()
	cli := mustNew(t, dialOnly(func(context.Context, string) (net.Conn, error) {
		return nil, status.Error(codes.PermissionDenied, "tunnel\nclosed")
	}, "etcd-0:2379"))
	_, err := cli.Put(etcdtest.Context(t, time.Second), "k", "v")
	checkText(t, err, timedOutHeading+`etcd-0:2379: rpc error: code = PermissionDenied desc = tunnel\nclosed`)
	checkEverySpelling(t, err, answers{class: "unavailable", code: codes.Unavailable, transient: true})
}

func TestACanceledCallStaysCanceledWithNoConnection(t *testing.T) {
	ctx, cancel := context.WithCancel(t.Context())
	var attempts atomic.Int32
	cli := mustNew(t, dialOnly(func(context.Context, string) (net.Conn, error) {
		if attempts.Add(1) == 2 {
			cancel()
		}
		return nil, errStubRefused
	}, "etcd-0:2379"))
	if _, err := cli.Get(ctx, "k"); !identical(err, context.Canceled) {
		t.Errorf("got %T %v", err, err)
	}
}

func TestACallThatWasSentBeforeTheConnectionBrokeMayHaveBeenApplied(t *testing.T) {
	t.Parallel()
	arrived := make(chan struct{}, 2)
	server := etcdtest.Start(t, func(_ string, _ int, stream grpc.ServerStream) error {
		arrived <- struct{}{}
		<-stream.Context().Done()
		return nil
	})
	cli := mustNew(t, server.Config())
	go func() {
		<-arrived
		<-arrived
		server.Stop()
	}()
	ctx := etcdtest.Context(t, 2*time.Second)
	errs := make(chan error)
	go func() { _, err := cli.Put(ctx, "k", "v"); errs <- err }()
	go func() { _, err := cli.Revoke(ctx, 1); errs <- err }() // which clientv3 resends
	for range 2 {
		checkEverySpelling(t, <-errs, answers{class: "unavailable", code: codes.Unavailable, transient: true, maybeApplied: true})
	}
}

func TestReconnectsAreSpreadOutAndUnderTwoSecondsApart(t *testing.T) {
	etcdtest.OnFakeClock(t, func(t *testing.T) {
		dials := make(chan time.Time, 100)
		cli := mustNew(t, dialOnly(func(ctx context.Context, addr string) (net.Conn, error) {
			dials <- time.Now()
			return refuseDial(ctx, addr)
		}, "127.0.0.1:2379"))
		cli.ActiveConnection().Connect()

		for range 10 { // until the pauses have stopped growing
			<-dials
		}
		pauses, last := make(map[time.Duration]bool), <-dials
		for range 10 {
			now := <-dials
			if now.Sub(last) >= 2*time.Second {
				t.Errorf("the client waited %v to dial again", now.Sub(last))
			}
			pauses[now.Sub(last)], last = true, now
		}
		if len(pauses) < 5 {
			t.Errorf("10 pauses took %v", pauses)
		}
	})
}

func TestWaitReadyReturnsOnceAnEndpointComesUp(t *testing.T) {
	t.Parallel()
	server := etcdtest.Start(t, etcdtest.Succeed)
	var up atomic.Bool
	cli := mustNew(t, dialOnly(func(ctx context.Context, addr string) (net.Conn, error) {
		if !up.Load() {
			return nil, errStubRefused
		}
		return server.Dial(ctx, addr)
	}, "etcd-0:2379"))
	checkText(t, etcdx.WaitReady(etcdtest.Context(t, time.Second), cli), timedOutHeading+"etcd-0:2379: "+refusedText)
	up.Store(true)
	if err := etcdx.WaitReady(etcdtest.Context(t, etcdtest.Ample), cli); err != nil {
		t.Error(err)
	}
}

func TestWaitReadyEndsWhenTheClientIsClosed(t *testing.T) {
	for name, connect := range map[string]func(clientv3.Config) (*clientv3.Client, error){
		"etcdx":    func(cfg clientv3.Config) (*clientv3.Client, error) { return etcdx.New(cfg) },
		"clientv3": clientv3.New,
	} {
		dialled := make(chan struct{}, 100)
		cli, err := connect(dialOnly(func(context.Context, string) (net.Conn, error) {
			dialled <- struct{}{}
			return nil, errStubRefused
		}, "etcd-0:2379"))
		if err != nil {
			t.Fatal(err)
		}
		go func() {
			<-dialled
			_ = cli.Close()
		}()
		ctx := etcdtest.Context(t, etcdtest.Ample)
		err = etcdx.WaitReady(ctx, cli)
		if _, ok := errors.AsType[*etcdx.DialError](err); !ok || ctx.Err() != nil {
			t.Fatalf("%s: got %T %v, with the context at %v", name, err, err, ctx.Err())
		}
		checkEverySpelling(t, err, answers{class: "closed", code: codes.Unavailable})
	}
}

func TestNoPasswordAppearsInAnErrorOrTheLog(t *testing.T) {
	const secret = "hunter2"
	echo := func(_ context.Context, addr string) (net.Conn, error) { return nil, fmt.Errorf("no route to %s", addr) }
	for name, endpoint := range map[string]string{
		"in the config":   "etcd-0:2379",
		"in a URL":        "http://app:" + secret + "@etcd-0:2379",
		"with no scheme":  "app:" + secret + "@etcd-0:2379",
		"with no port":    "app:" + secret + "@etcd-0",
		"in a list":       "http://app:" + secret + "@etcd-0:2379,http://app:" + secret + "@etcd-1:2379",
		"unknown scheme":  "tcp://app:" + secret + "@etcd-0:2379",
		"with an at sign": "http://app:" + secret + "@" + secret + "@etcd-0:2379",
		"with a comma":    "http://app:" + secret + "," + secret + "@etcd-0:2379",
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			cfg := dialOnly(echo, endpoint)
			logs := recordLogs(&cfg)
			cfg.DialTimeout, cfg.Username, cfg.Password = 500*time.Millisecond, "app", secret
			err := mustFailNew(t, cfg)
			dialErr, ok := errors.AsType[*etcdx.DialError](err)
			if !ok {
				t.Fatalf("got %T %v", err, err)
			}
			shown := fmt.Sprintf("%v\n%+v\n%v\n%s", err, dialErr.Endpoints, etcdx.StatusOf(err), strings.Join(logs.own(), "\n"))
			if endpoint == "etcd-0:2379" { // clientv3 itself logs an endpoint as it is
				shown += fmt.Sprint(logs.All())
			}
			if strings.Contains(shown, secret) {
				t.Errorf("the password is in:\n%s", shown)
			}
		})
	}
}
