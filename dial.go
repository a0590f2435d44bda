package etcdx

import (
	"cmp"
	"context"
	"errors"
	"slices"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/etcdx/etcdx/internal/balancer"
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
//
// One that a test builds is like that of a call which was never sent: a timeout,
// unless every endpoint failed on a certificate.
type DialError struct {
	// Endpoints is in the order in which the endpoints were given.
	Endpoints []EndpointError

	headed
}

// headed lets the predicates answer for an error without reading its text.
type headed = errclass.Headed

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

// DialError implements transport.Front.
func (c *client) DialError(h errclass.Heading, eps []balancer.Endpoint) error {
	e := new(DialError)
	h.Subject, h.TLS = errclass.NoConnection, len(eps) > 0
	for _, ep := range eps {
		e.Endpoints = append(e.Endpoints, c.endpointError(ep))
		h.TLS = h.TLS && ep.FailedTLS()
	}
	e.headed = errclass.Head(h)
	return e
}

func (c *client) endpointError(ep balancer.Endpoint) EndpointError {
	name := cause.Redact(ep.Name, ep.Name)
	if ep.Connected && !ep.Usable() {
		return EndpointError{name, ep.Report.Err, "check that it has not been started on an empty data folder"}
	}
	err := cmp.Or(ep.Err, cause.ErrNoAnswer)
	if text := cause.Redact(err.Error(), ep.Name); text != err.Error() {
		err = errors.New(text)
	}
	firstIsPlain := len(c.cfg.Endpoints) > 0 && cause.HasScheme(c.cfg.Endpoints[0], "http")
	return EndpointError{name, err, ep.Hint(ep.Name, firstIsPlain && asksForTLS(c.cfg, ep.Name))}
}

// tlsFilesOption is the dial option that etcdconfig adds to a config.
type tlsFilesOption interface {
	ForClient(clientv3.Config, func(zapcore.Level, string, ...zap.Field)) grpc.DialOption
}

// bindTLSFiles tells that option of the endpoints, TLS settings and log that the client
// ends up with. The program may have set them after the option was added.
func (c *client) bindTLSFiles(cfg clientv3.Config) clientv3.Config {
	cfg.DialOptions = slices.Clone(cfg.DialOptions)
	for i, opt := range cfg.DialOptions {
		if files, ok := opt.(tlsFilesOption); ok {
			cfg.DialOptions[i] = files.ForClient(cfg, c.log)
		}
	}
	return cfg
}

func asksForTLS(cfg clientv3.Config, endpoint string) bool {
	return cfg.TLS != nil || cause.HasScheme(endpoint, "https")
}

// describe says what is wrong and what to check.
func (e EndpointError) describe() string {
	if e.Hint == "" {
		return cause.Describe(e.Err)
	}
	return cause.Describe(e.Err) + "; " + e.Hint
}

func (e *DialError) heading() errclass.Heading {
	if h, ok := errclass.HeadingOf(e.headed); ok {
		return h
	}
	h := errclass.Heading{Subject: errclass.NoConnection, TLS: e.allFailed(cause.Reason.TLS)}
	if !e.allFailed(cause.Reason.Certificate) {
		h.Stopped = context.DeadlineExceeded
	}
	return h
}

func (e *DialError) allFailed(inThisWay func(cause.Reason) bool) bool {
	for _, ep := range e.Endpoints {
		if !inThisWay(cause.ReasonOf(ep.Err)) {
			return false
		}
	}
	return len(e.Endpoints) > 0
}

// Error returns a heading, and then a line for each endpoint.
func (e *DialError) Error() string {
	text := e.heading().String()
	for _, ep := range e.Endpoints {
		text += "\n" + errclass.Indent + cause.Escape(ep.Endpoint+": "+ep.describe())
	}
	return text
}

// Unwrap returns the context's error, if any, and each endpoint's cause.
func (e *DialError) Unwrap() []error {
	var errs []error
	if stopped := e.heading().Stopped; stopped != nil {
		errs = append(errs, stopped)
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
	return errors.Is(e.heading().Stopped, context.DeadlineExceeded)
}
