package main

import (
	"context"
	"crypto/x509"
	"errors"
	"fmt"
	"strings"
	"syscall"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/etcdx/etcdx"
	"github.com/etcdx/etcdx/integration/internal/proxy"
)

const dialTimeout = 2 * time.Second

func (d *demo) errorCode(ctx context.Context) error {
	both, err := d.connect(d.cluster.Members...)
	if err != nil {
		return err
	}
	defer both.close()

	d.screen.note("Put a key under a lease that does not exist, and ask for status.Code(err).")
	d.screen.row(compare(func(s side) outcome {
		_, err := both[s].Put(ctx, "key", "value", clientv3.WithLease(404))
		code := status.Code(err)
		return outcome{fmt.Sprintf("%v\n%v", code, err), code == codes.NotFound && errors.Is(err, rpctypes.ErrLeaseNotFound)}
	}))
	return nil
}

func (d *demo) wrongSAN(context.Context) error {
	endpoint := strings.Replace(d.cluster.Members[0].Endpoint(), "127.0.0.1", "localhost", 1)
	d.screen.note("Dial a member as localhost, a name that its certificate does not hold.")
	d.showDial(endpoint, func(err error) bool {
		_, named := errors.AsType[x509.HostnameError](err)
		return named && !errors.Is(err, context.DeadlineExceeded)
	})
	return nil
}

func (d *demo) stalePort(context.Context) error {
	closed, err := proxy.NewClosed()
	if err != nil {
		return err
	}
	defer closed.Close()
	d.screen.note("Dial a port on which nothing listens any more.")
	d.showDial("https://"+closed.Addr(), func(err error) bool { return errors.Is(err, syscall.ECONNREFUSED) })
	return nil
}

func (d *demo) showDial(endpoint string, explains func(error) bool) {
	d.screen.row(compare(func(s side) outcome {
		cfg := d.cluster.ClientConfig()
		cfg.Endpoints, cfg.DialTimeout = []string{endpoint}, dialTimeout
		began := time.Now()
		cli, err := s.connect(cfg)
		if err == nil {
			_ = cli.Close()
			return outcome{text: "New succeeds"}
		}
		return outcome{fmt.Sprintf("New fails after %s:\n%v", since(began), err), explains(err)}
	}))
}

func (d *demo) compactedWatch(ctx context.Context) error {
	put, err := d.cluster.Admin().Put(ctx, "key", "value")
	if err != nil {
		return err
	}
	if _, err := d.cluster.Admin().Compact(ctx, put.Header.Revision); err != nil {
		return err
	}
	// One member, since another may be a moment behind with the login.
	leader, err := d.cluster.Leader()
	if err != nil {
		return err
	}
	both, err := d.connect(leader)
	if err != nil {
		return err
	}
	defer both.close()

	d.screen.note(fmt.Sprintf("Compact the store to revision %d, and then watch from revision 1.", put.Header.Revision))
	d.screen.row(compare(func(s side) outcome {
		if s == ours {
			_, err := etcdx.OpenWatch(ctx, both[s], "key", clientv3.WithRev(1))
			return outcome{fmt.Sprintf("OpenWatch returns the error:\n%v", err), errors.Is(err, rpctypes.ErrCompacted)}
		}
		watch := both[s].Watch(ctx, "key", clientv3.WithRev(1), clientv3.WithCreatedNotify())
		if first := <-watch; first.Err() != nil {
			return outcome{fmt.Sprintf("Watch is refused:\n%v", first.Err()), errors.Is(first.Err(), rpctypes.ErrCompacted)}
		}
		confirmed := time.Now()
		next := <-watch
		return outcome{text: fmt.Sprintf("Watch is confirmed, and fails %s later:\n%v", since(confirmed), next.Err())}
	}))
	return nil
}
