package transport

import (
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

// noAnswerAfter is how long an attempt to connect must have lasted for its
// silence to be a cause. Before that, the deadline was simply short.
const noAnswerAfter = 100 * time.Millisecond

// WaitReady returns nil once one endpoint is connected.
func (c *Client) WaitReady(ctx context.Context) error {
	conn := c.conn.Load()
	if conn == nil {
		return nil // a client that is embedded in a server has nothing to dial
	}
	began := time.Now()
	// Ignore a certificate failure from before this call, since the certificate may have been
	// replaced.
	mayConnect := func(ep balancer.Endpoint) bool {
		return !cause.ReasonOf(ep.Err).Certificate() || ep.FailedAt.Before(began)
	}
	for {
		conn.Connect()
		state := conn.GetState()
		eps, changed := c.pool.Endpoints()
		hasBalancer, allRefused := changed != nil, len(eps) > 0 && !slices.ContainsFunc(eps, mayConnect)
		h := errclass.Heading{Stopped: ctx.Err()}
		switch {
		case state == connectivity.Shutdown:
			return c.sharedDialError(errclass.Heading{Stopped: errclass.ErrClientClosed}, errclass.ErrClientClosed)
		case state == connectivity.Ready, anyUsable(eps):
			return nil
		case h.Stopped != nil && !hasBalancer:
			return c.sharedDialError(h, latestFailure(conn))
		case h.Stopped != nil, allRefused:
			return c.front.DialError(h, withNames(eps, c.endpoints()))
		case !hasBalancer:
			conn.WaitForStateChange(ctx, state)
		default:
			select {
			case <-changed:
			case <-ctx.Done():
			}
		}
	}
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
		return c.dialErrorIfKnown(h, withNames(eps, c.endpoints()))
	}
	conn := c.conn.Load()
	if conn == nil || conn.GetState() != connectivity.TransientFailure {
		return nil
	}
	return c.sharedDialError(h, latestFailure(conn))
}

func (c *Client) dialErrorIfKnown(h errclass.Heading, eps []balancer.Endpoint) error {
	known := slices.ContainsFunc(eps, func(ep balancer.Endpoint) bool {
		return ep.Err != nil || time.Since(ep.Since) >= noAnswerAfter
	})
	if !known || anyUsable(eps) {
		return nil
	}
	return c.front.DialError(h, eps)
}

// sharedDialError gives all endpoints one cause, when their own are not known.
func (c *Client) sharedDialError(h errclass.Heading, err error) error {
	names := c.endpoints()
	isAboutOne := err != nil && !errors.Is(err, errclass.ErrClientClosed)
	ep := balancer.Endpoint{Failure: cause.Failure{Err: err, HasWorked: true, Shared: isAboutOne && len(names) > 1}}
	return c.front.DialError(h, withNames(slices.Repeat([]balancer.Endpoint{ep}, len(names)), names))
}

// latestFailure returns why conn is down, or nil if gRPC does not know.
//
// Workaround: under another balancer, gRPC gives that reason only in the error of a call
// that does not wait for the connection.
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
