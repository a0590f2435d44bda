package etcdx

import (
	"context"
	"errors"

	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/etcdx/etcdx/internal/cause"
	"github.com/etcdx/etcdx/internal/errclass"
)

// A DialError says why there is no connection to etcd, endpoint by endpoint.
// [New] and [WaitReady] return it, and so does a call whose deadline passed
// while it waited for a connection.
//
// It unwraps to each endpoint's cause, and to the context's error if a context
// ended the wait. So errors.Is finds context.DeadlineExceeded and
// syscall.ECONNREFUSED, and errors.As finds x509.HostnameError.
type DialError struct {
	// Endpoints is in the order in which the endpoints were given.
	Endpoints []EndpointError

	heading errclass.Heading
}

// An EndpointError is why one endpoint is not connected.
type EndpointError struct {
	// Endpoint is as the caller wrote it, less any password.
	Endpoint string
	// Err is the original error, from the dialer or the TLS handshake.
	Err error
	// Hint says what to check. It may be empty.
	Hint string
}

// WaitReady returns nil once c is connected to one of its endpoints. If ctx
// ends first, or c is closed, or every endpoint fails on a certificate, it
// returns a [*DialError]. To find out whether etcd can serve, use [CheckQuorum].
//
// A client that is not from [New] knows only the text of its latest failure,
// and not which endpoint that was about.
func WaitReady(ctx context.Context, c *clientv3.Client) error {
	return clientOf(c).WaitReady(ctx)
}

func newDialError(h errclass.Heading, causes []cause.Endpoint) error {
	e := &DialError{heading: h}
	e.heading.TLS = len(causes) > 0
	for _, ep := range causes {
		e.Endpoints = append(e.Endpoints, EndpointError{Endpoint: ep.Endpoint, Err: ep.Err, Hint: ep.Hint})
		e.heading.TLS = e.heading.TLS && ep.FailedTLS
	}
	return e
}

// Error returns a heading, and then a line for each endpoint.
func (e *DialError) Error() string {
	var lines string
	allTLS := len(e.Endpoints) > 0
	for _, ep := range e.Endpoints {
		lines += "\n" + errclass.Indent + cause.Endpoint{Endpoint: ep.Endpoint, Err: ep.Err, Hint: ep.Hint}.Line()
		allTLS = allTLS && cause.KindOf(ep.Err).TLS()
	}
	h := e.heading
	h.Subject, h.TLS = errclass.NoConnection, h.TLS || allTLS
	return h.String() + lines
}

// Unwrap returns the context's error, if any, and each endpoint's cause.
func (e *DialError) Unwrap() []error {
	var errs []error
	if e.heading.Stopped != nil {
		errs = append(errs, e.heading.Stopped)
	}
	for _, ep := range e.Endpoints {
		if ep.Err != nil {
			errs = append(errs, ep.Err)
		}
	}
	return errs
}

// GRPCStatus returns Unavailable, with the error's text.
func (e *DialError) GRPCStatus() *status.Status {
	return status.New(codes.Unavailable, e.Error())
}

// Timeout reports whether a deadline ended the wait. It keeps os.IsTimeout true
// where clientv3 would have returned context.DeadlineExceeded.
func (e *DialError) Timeout() bool {
	return errors.Is(e.heading.Stopped, context.DeadlineExceeded)
}
