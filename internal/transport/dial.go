package transport

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"strings"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/connectivity"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/status"

	"github.com/etcdx/etcdx/internal/balancer"
	"github.com/etcdx/etcdx/internal/cause"
	"github.com/etcdx/etcdx/internal/errclass"
)

const (
	// noAnswerAfter is how long an attempt to connect must have lasted for its
	// silence to be a cause. Before that, the deadline was simply short.
	noAnswerAfter = 100 * time.Millisecond

	sharedCauseHint = "this is the latest failure of any endpoint, and may not be this one's"
)

// WaitReady returns nil once one endpoint is connected.
func (c *Client) WaitReady(ctx context.Context) error {
	if h, causes, connected := c.AwaitConnection(ctx); !connected {
		return c.errors.Dial(h, causes)
	}
	return nil
}

// awaitFirstConnection is WaitReady for New, where a Config.Context that was
// canceled is no failure to dial.
func (c *Client) awaitFirstConnection(ctx context.Context) error {
	err := c.WaitReady(ctx)
	if err != nil && errors.Is(ctx.Err(), context.Canceled) {
		return ctx.Err()
	}
	return err
}

// AwaitConnection is WaitReady, with the parts of the error in its place.
func (c *Client) AwaitConnection(ctx context.Context) (h errclass.Heading, causes []cause.Endpoint, connected bool) {
	conn := c.conn.Load()
	if conn == nil {
		return h, nil, true // a client that is embedded in a server has nothing to dial
	}
	began := time.Now()
	// A refusal from before may be about a certificate that has since been replaced.
	mayConnect := func(ep balancer.Endpoint) bool {
		return !cause.KindOf(ep.Err).Certificate() || ep.FailedAt.Before(began)
	}
	for {
		conn.Connect()
		state := conn.GetState()
		eps, changed := c.pool.Endpoints()
		switch h.Stopped = ctx.Err(); {
		case state == connectivity.Shutdown:
			return errclass.Heading{Stopped: errclass.ErrClientClosed}, c.sharedCause(errclass.ErrClientClosed), false
		case state == connectivity.Ready, anyUsable(eps):
			return h, nil, true
		case h.Stopped != nil && changed == nil:
			return h, c.sharedCause(latestFailure(conn)), false
		case h.Stopped != nil, len(eps) > 0 && !slices.ContainsFunc(eps, mayConnect):
			return h, c.causes(c.endpoints(), eps), false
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

func anyUsable(eps []balancer.Endpoint) bool {
	return slices.ContainsFunc(eps, balancer.Endpoint.Usable)
}

// DialCauses explains why the main connection is down. It returns nil if it is
// up, or if nothing is known yet. stopped is what ended the wait, or nil.
func (c *Client) DialCauses(stopped error) error {
	return c.dialCauses(errclass.Heading{Stopped: stopped})
}

func (c *Client) dialCauses(h errclass.Heading) error {
	eps, changed := c.pool.Endpoints()
	if changed != nil {
		return c.dialErrorIfKnown(c.endpoints(), eps, h)
	}
	conn := c.conn.Load()
	if conn == nil || conn.GetState() != connectivity.TransientFailure {
		return nil
	}
	return c.errors.Dial(h, c.sharedCause(latestFailure(conn)))
}

func (c *Client) dialErrorIfKnown(names []string, eps []balancer.Endpoint, h errclass.Heading) error {
	known := slices.ContainsFunc(eps, func(ep balancer.Endpoint) bool {
		return ep.Err != nil || time.Since(ep.Since) >= noAnswerAfter
	})
	if !known || anyUsable(eps) {
		return nil
	}
	return c.errors.Dial(h, c.causes(names, eps))
}

// causes describes eps, which the caller knows by names.
func (c *Client) causes(names []string, eps []balancer.Endpoint) []cause.Endpoint {
	var causes []cause.Endpoint
	for i, ep := range eps {
		name := ep.Addr
		if len(names) == len(eps) { // else SetEndpoints came between
			name = names[i]
		}
		causes = append(causes, c.endpointError(name, ep))
	}
	return causes
}

func (c *Client) endpointError(name string, ep balancer.Endpoint) cause.Endpoint {
	if ep.Connected && !ep.Usable() {
		return cause.Endpoint{Endpoint: redact(name), Err: ep.Status.Err, Hint: "check that it has not been started on an empty data folder"}
	}
	err := cmp.Or(ep.Err, cause.ErrNoAnswer)
	if text := cause.Redact(err.Error(), name); text != err.Error() {
		err = errors.New(text)
	}
	droppedTLS := len(c.cfg.Endpoints) > 0 && cause.HasScheme(c.cfg.Endpoints[0], "http") &&
		(c.cfg.TLS != nil || cause.HasScheme(name, "https"))
	return cause.Endpoint{Endpoint: redact(name), Err: err, Hint: ep.Hint(name, droppedTLS), FailedTLS: ep.FailedTLS()}
}

// sharedCause gives all endpoints one cause, when their own are not known.
func (c *Client) sharedCause(err error) []cause.Endpoint {
	var causes []cause.Endpoint
	names := c.endpoints()
	for _, name := range names {
		why := c.endpointError(name, balancer.Endpoint{Attempt: cause.Attempt{Err: err, HasWorked: true}})
		if len(names) > 1 && err != nil && !errors.Is(err, errclass.ErrClientClosed) {
			why.Hint = sharedCauseHint
		}
		causes = append(causes, why)
	}
	return causes
}

// latestFailure asks gRPC why conn is down, by making a call that does not wait
// for it. It returns nil if gRPC does not know.
func latestFailure(conn *grpc.ClientConn) error {
	if conn.GetState() != connectivity.TransientFailure {
		return nil
	}
	ctx, cancel := context.WithTimeout(context.Background(), noAnswerAfter)
	defer cancel()
	_, err := healthpb.NewHealthClient(conn).Check(balancer.NewInternalCall(ctx), &healthpb.HealthCheckRequest{}, grpc.WaitForReady(false))
	if status.Code(err) != codes.Unavailable {
		return nil
	}
	text := status.Convert(err).Message()
	if _, quoted, found := strings.Cut(text, `desc = "`); found {
		text = strings.TrimSuffix(quoted, `"`)
	}
	return errors.New(text)
}
