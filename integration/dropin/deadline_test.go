package dropin

import (
	"context"
	"crypto/x509"
	"errors"
	"syscall"
	"testing"

	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc/connectivity"

	"github.com/etcdx/etcdx"
	"github.com/etcdx/etcdx/integration/internal/certs"
	"github.com/etcdx/etcdx/integration/internal/proxy"
	"github.com/etcdx/etcdx/integration/internal/subject"
)

// behindProxy gives a test a way to the cluster that it may break.
func behindProxy(t *testing.T, cfg clientv3.Config) (clientv3.Config, *proxy.Proxy) {
	p := proxy.Start(t, hostPort(cfg.Endpoints[0]))
	cfg.Endpoints = []string{p.Addr()}
	return cfg, p
}

func checkNeverSent(t *testing.T, err error) {
	t.Helper()
	if !errors.Is(err, context.DeadlineExceeded) || etcdx.MaybeApplied(err) {
		t.Errorf("want a deadline with nothing sent, got %v", err)
	}
}

func TestWithoutWaitingInNewTheFirstDeadlineCarriesTheCause(t *testing.T) {
	t.Parallel()
	c := secured.get(t)
	for _, how := range []string{"lazy dial", "no DialTimeout"} {
		t.Run(how, func(t *testing.T) {
			t.Parallel()
			cfg := c.ClientConfig()
			cfg.TLS, cfg.Password = certs.MustCA(t).ClientTLS(c.ClientCert), ""
			opt := etcdx.WithLazyDial()
			if how == "no DialTimeout" {
				cfg.DialTimeout, opt = 0, nil
			}
			_, err := subject.Start(t, cfg, opt).Put(within(t, brief), "k", "v")
			checkLines(t, err, cfg.Endpoints, ".* unknown authority")
			checkReaches[x509.UnknownAuthorityError](t, err)
			checkNeverSent(t, err)
			if class := etcdx.Classify(err); class != etcdx.ClassTLS {
				t.Errorf("the class is %v", class)
			}
		})
	}
}

func TestALoginThatTimesOutWithNoConnectionCarriesTheCause(t *testing.T) {
	t.Parallel()
	c := secured.get(t)
	for _, limit := range []string{"DialTimeout", "Context"} {
		t.Run(limit, func(t *testing.T) {
			t.Parallel()
			cfg := c.ClientConfig()
			cfg.Endpoints, cfg.DialTimeout = []string{proxy.ClosedPort(t)}, brief
			if limit == "Context" {
				cfg.Context, cfg.DialTimeout = within(t, brief), 0
			}
			err := newFailure(t, cfg, etcdx.WithLazyDial())
			checkLines(t, err, cfg.Endpoints, "connection refused")
			checkNeverSent(t, err)
		})
	}
}

func TestADeadlineDuringALaterOutageCarriesTheCause(t *testing.T) {
	t.Parallel()
	cfg, p := behindProxy(t, secured.get(t).ClientConfig())
	cli, plain := subject.Start(t, cfg), subject.Start(t, cfg, etcdx.WithPlainErrors())
	checkWorks(t, cli)

	p.Refuse()
	p.Reset()
	cli.ActiveConnection().WaitForStateChange(within(t, ample), connectivity.Ready)
	plain.ActiveConnection().WaitForStateChange(within(t, ample), connectivity.Ready)
	ctx, errs := within(t, brief), make(chan error, 4)
	go func() { errs <- errOf(cli.Put(ctx, "k", "v")) }()
	go func() { errs <- errOf(cli.Status(ctx, p.Addr())) }()
	go func() { errs <- errOf(cli.KeepAliveOnce(ctx, missingLease)) }()
	go func() { errs <- errOf(cli.Authenticate(ctx, cfg.Username, cfg.Password)) }()
	if _, err := plain.Put(ctx, "k", "v"); !identical(err, context.DeadlineExceeded) {
		t.Errorf("with plain errors: got %T %v", err, err)
	}
	for range cap(errs) {
		err := receive(t, errs)
		checkLines(t, err, cfg.Endpoints, "connection refused")
		checkNeverSent(t, err)
		if !errors.Is(err, syscall.ECONNREFUSED) {
			t.Errorf("no ECONNREFUSED in %v", err)
		}
	}

	check(t, p.Accept())
	checkWorks(t, cli)
}

func TestADeadlineOnALiveConnectionStaysBare(t *testing.T) {
	t.Parallel()
	cfg, p := behindProxy(t, single.get(t).ClientConfig())
	cli := subject.Start(t, cfg)
	checkWorks(t, cli)
	p.Pause()
	if _, err := cli.Put(within(t, brief), unique(), "v"); !identical(err, context.DeadlineExceeded) {
		t.Errorf("got %T %v", err, err)
	}
}
