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
	"github.com/etcdx/etcdx/integration/internal/kit"
	"github.com/etcdx/etcdx/integration/internal/proxy"
	"github.com/etcdx/etcdx/integration/internal/subject"
	"github.com/etcdx/etcdx/internal/testbed/certs"
)

// behindProxy gives a test a way to the cluster that it may break.
func behindProxy(t *testing.T, cfg clientv3.Config) (clientv3.Config, *proxy.Proxy) {
	p := proxy.Start(t, kit.HostPort(cfg.Endpoints[0]))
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
	c := secured.Get(t)
	for _, how := range []string{"lazy dial", "no DialTimeout"} {
		t.Run(how, func(t *testing.T) {
			t.Parallel()
			cfg := c.ClientConfig()
			cfg.TLS, cfg.Password = certs.MustCA(t).ClientTLS(c.ClientCert), ""
			opt := etcdx.WithLazyDial()
			if how == "no DialTimeout" {
				cfg.DialTimeout, opt = 0, nil
			}
			_, err := subject.Start(t, cfg, opt).Put(kit.Within(t, kit.Brief), "k", "v")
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
	c := secured.Get(t)
	for _, limit := range []string{"DialTimeout", "Context"} {
		t.Run(limit, func(t *testing.T) {
			t.Parallel()
			cfg := c.ClientConfig()
			cfg.Endpoints, cfg.DialTimeout = []string{proxy.ClosedPort(t)}, kit.Brief
			if limit == "Context" {
				cfg.Context, cfg.DialTimeout = kit.Within(t, kit.Brief), 0
			}
			err := newFailure(t, cfg, etcdx.WithLazyDial())
			checkLines(t, err, cfg.Endpoints, "connection refused")
			checkNeverSent(t, err)
		})
	}
}

func TestADeadlineDuringALaterOutageCarriesTheCause(t *testing.T) {
	t.Parallel()
	cfg, p := behindProxy(t, secured.Get(t).ClientConfig())
	cli, plain := subject.Start(t, cfg), subject.Start(t, cfg, etcdx.WithPlainErrors())
	kit.CheckWorks(t, cli)

	p.Refuse()
	p.Reset()
	cli.ActiveConnection().WaitForStateChange(kit.Bounded(t), connectivity.Ready)
	plain.ActiveConnection().WaitForStateChange(kit.Bounded(t), connectivity.Ready)
	ctx, errs := kit.Within(t, kit.Brief), make(chan error, 4)
	go func() { errs <- kit.ErrOf(cli.Put(ctx, "k", "v")) }()
	go func() { errs <- kit.ErrOf(cli.Status(ctx, p.Addr())) }()
	go func() { errs <- kit.ErrOf(cli.KeepAliveOnce(ctx, missingLease)) }()
	go func() { errs <- kit.ErrOf(cli.Authenticate(ctx, cfg.Username, cfg.Password)) }()
	if _, err := plain.Put(ctx, "k", "v"); !identical(err, context.DeadlineExceeded) {
		t.Errorf("with plain errors: got %T %v", err, err)
	}
	for range cap(errs) {
		err := kit.Receive(t, errs)
		checkLines(t, err, cfg.Endpoints, "connection refused")
		checkNeverSent(t, err)
		if !errors.Is(err, syscall.ECONNREFUSED) {
			t.Errorf("no ECONNREFUSED in %v", err)
		}
	}

	kit.Check(t, p.Accept())
	kit.CheckWorks(t, cli)
}

func TestADeadlineOnALiveConnectionStaysBare(t *testing.T) {
	t.Parallel()
	cfg, p := behindProxy(t, single.Get(t).ClientConfig())
	cli := subject.Start(t, cfg)
	kit.CheckWorks(t, cli)
	p.Pause()
	if _, err := cli.Put(kit.Within(t, kit.Brief), kit.Unique(), "v"); !identical(err, context.DeadlineExceeded) {
		t.Errorf("got %T %v", err, err)
	}
}
