package etcdx

import (
	"context"
	"errors"
	"slices"
	"strings"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/connectivity"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/status"

	"github.com/etcdx/etcdx/internal/cause"
	"github.com/etcdx/etcdx/internal/errclass"
	"github.com/etcdx/etcdx/internal/pool"
)

// noAnswerAfter is how long an attempt to connect must have lasted for its
// silence to be a cause. Before that, the deadline was simply short.
const noAnswerAfter = 100 * time.Millisecond

// WaitReady returns nil once c is connected to one of its endpoints. If ctx
// ends first, or c is closed, or every endpoint fails on a certificate, it
// returns a [*DialError].
//
// A client that is not from [New] knows only the text of its latest failure,
// and not which endpoint that was about.
func WaitReady(ctx context.Context, c *clientv3.Client) error {
	return clientOf(c).waitReady(ctx)
}

func (c *client) waitReady(ctx context.Context) error {
	conn := c.conn.Load()
	if conn == nil {
		return nil // a client that is embedded in a server has nothing to dial
	}
	began := time.Now()
	// A refusal from before may be about a certificate that has been mended.
	hopeful := func(ep pool.Endpoint) bool {
		return !cause.KindOf(ep.Err).Certificate() || ep.FailedAt.Before(began)
	}
	for {
		conn.Connect()
		state := conn.GetState()
		eps, changed := c.pool.Endpoints()
		switch {
		case state == connectivity.Shutdown:
			return c.sharedDialError(errclass.ErrClientClosed, errclass.ErrClientClosed)
		case state == connectivity.Ready, anyConnected(eps):
			return nil
		case ctx.Err() != nil && changed == nil:
			return c.sharedDialError(latestFailure(conn), ctx.Err())
		case ctx.Err() != nil:
			return c.dialError(c.endpoints(), eps, ctx.Err())
		case len(eps) > 0 && !slices.ContainsFunc(eps, hopeful):
			return c.dialError(c.endpoints(), eps, nil)
		case changed == nil:
			conn.WaitForStateChange(ctx, state)
		default:
			select {
			case <-changed:
			case <-ctx.Done():
			}
		}
	}
}

func anyConnected(eps []pool.Endpoint) bool {
	return slices.ContainsFunc(eps, func(ep pool.Endpoint) bool { return ep.Connected })
}

// dialCauses explains why the main connection is down. It returns nil if it is
// up, or if nothing is known yet.
func (c *client) dialCauses(ctxErr error) *DialError {
	eps, changed := c.pool.Endpoints()
	if changed != nil {
		return c.dialErrorIfKnown(c.endpoints(), eps, ctxErr)
	}
	conn := c.conn.Load()
	if conn == nil || conn.GetState() != connectivity.TransientFailure {
		return nil
	}
	return c.sharedDialError(latestFailure(conn), ctxErr)
}

func (c *client) dialErrorIfKnown(names []string, eps []pool.Endpoint, ctxErr error) *DialError {
	known := slices.ContainsFunc(eps, func(ep pool.Endpoint) bool {
		return ep.Err != nil || time.Since(ep.Since) >= noAnswerAfter
	})
	if !known || anyConnected(eps) {
		return nil
	}
	return c.dialError(names, eps, ctxErr)
}

// dialError describes eps, which the caller knows by names.
func (c *client) dialError(names []string, eps []pool.Endpoint, ctxErr error) *DialError {
	e := &DialError{stopped: ctxErr, tls: len(eps) > 0}
	for i, ep := range eps {
		name := ep.Addr
		if len(names) == len(eps) { // else SetEndpoints came between
			name = names[i]
		}
		e.Endpoints = append(e.Endpoints, c.endpointError(name, ep.Attempt))
		e.tls = e.tls && ep.FailedTLS()
	}
	return e
}

func (c *client) endpointError(endpoint string, a cause.Attempt) EndpointError {
	err := a.Err
	if err == nil {
		err = cause.ErrNoAnswer
	}
	if text := cause.Redact(err.Error(), endpoint); text != err.Error() {
		err = errors.New(text)
	}
	droppedTLS := len(c.cfg.Endpoints) > 0 && cause.HasScheme(c.cfg.Endpoints[0], "http") &&
		(c.cfg.TLS != nil || cause.HasScheme(endpoint, "https"))
	return EndpointError{Endpoint: cause.Redact(endpoint, endpoint), Err: err, Hint: a.Hint(endpoint, droppedTLS)}
}

// sharedDialError gives all endpoints one cause, for want of their own.
func (c *client) sharedDialError(err, stopped error) *DialError {
	e := &DialError{stopped: stopped}
	endpoints := c.endpoints()
	for _, endpoint := range endpoints {
		ep := c.endpointError(endpoint, cause.Attempt{Err: err, HasWorked: true})
		if len(endpoints) > 1 && err != nil && !errors.Is(err, errclass.ErrClientClosed) {
			ep.Hint = "this is the latest failure of any endpoint, and may not be this one's"
		}
		e.Endpoints = append(e.Endpoints, ep)
	}
	return e
}

// latestFailure asks gRPC why conn is down, by making a call that does not wait
// for it. It returns nil if gRPC does not know.
func latestFailure(conn *grpc.ClientConn) error {
	if conn.GetState() != connectivity.TransientFailure {
		return nil
	}
	ctx, cancel := context.WithTimeout(context.Background(), noAnswerAfter)
	defer cancel()
	_, err := healthpb.NewHealthClient(conn).Check(ctx, &healthpb.HealthCheckRequest{}, grpc.WaitForReady(false))
	if status.Code(err) != codes.Unavailable {
		return nil
	}
	text := status.Convert(err).Message()
	if _, quoted, found := strings.Cut(text, `desc = "`); found {
		text = strings.TrimSuffix(quoted, `"`)
	}
	return errors.New(text)
}

func newUndialed(cfg clientv3.Config) (*clientv3.Client, error) {
	return New(cfg, WithLazyDial(), WithHealthInterval(0))
}

func awaitConnection(ctx context.Context, cli *clientv3.Client) (causes []cause.Endpoint, connected bool) {
	c := clientOf(cli)
	ctx, cancel := context.WithTimeout(ctx, c.openTimeout())
	defer cancel()
	dialErr, failed := errors.AsType[*DialError](c.waitReady(ctx))
	if !failed {
		return nil, true
	}
	for _, ep := range dialErr.Endpoints {
		causes = append(causes, cause.Endpoint(ep))
	}
	return causes, false
}
