package etcdx

import (
	"context"
	"errors"
	"slices"
	"strings"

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

	stopped error // what ended the wait; nil if waiting was of no use
	tls     bool  // TLS failed everywhere, if only by the look of it
	sent    bool  // an earlier attempt at the call may have reached etcd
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

// Error returns a heading, and then a line for each endpoint.
func (e *DialError) Error() string {
	var b strings.Builder
	b.WriteString(errclass.Heading{Subject: errclass.NoConnection, TLS: e.failedTLS(), Sent: e.sent, Stopped: e.stopped}.String())
	for _, ep := range e.Endpoints {
		b.WriteString("\n" + errclass.Indent + ep.line())
	}
	return b.String()
}

func (e EndpointError) line() string {
	line := e.Endpoint + ": " + cause.Describe(e.Err)
	if e.Hint != "" {
		line += "; " + e.Hint
	}
	return cause.Escape(line)
}

// Unwrap returns the context's error, if any, and each endpoint's cause.
func (e *DialError) Unwrap() []error {
	var errs []error
	if e.stopped != nil {
		errs = append(errs, e.stopped)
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
	return errors.Is(e.stopped, context.DeadlineExceeded)
}

func (e *DialError) failedTLS() bool {
	return e.tls || len(e.Endpoints) > 0 &&
		!slices.ContainsFunc(e.Endpoints, func(ep EndpointError) bool { return !cause.KindOf(ep.Err).TLS() })
}
