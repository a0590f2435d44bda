package errclass

import (
	"context"
	"strings"

	"google.golang.org/grpc/codes"
)

// The subjects of a Heading.
const (
	NoConnection = "etcdx: no connection to etcd"
	NoQuorum     = "etcdx: no member of etcd is known to have a quorum"
)

// Indent starts each line under a Heading.
const Indent = "  "

const (
	headingTLS  = ", TLS failed"
	headingSent = ", after an attempt may have been sent"
)

// A Heading is the first line of an error that has a line for each endpoint. It
// holds all that Inspect needs, so the error is classified by its text alone,
// and gets the same answers after it has been flattened.
type Heading struct {
	Subject string
	// TLS is set if TLS failed at every endpoint.
	TLS bool
	// Sent is set if an attempt at the call may have reached etcd.
	Sent bool
	// Stopped is what ended the wait. It is nil if etcdx gave up early, as it
	// does for a refused certificate.
	Stopped error
}

func (h Heading) String() string {
	line := h.Subject
	if h.TLS {
		line += headingTLS
	}
	if h.Sent {
		line += headingSent
	}
	if h.Stopped != nil {
		line += ": " + h.Stopped.Error()
	}
	return line
}

func inspectHeading(line string) (Classification, bool) {
	_, rest, found := strings.Cut(line, NoConnection)
	if !found {
		if _, rest, found = strings.Cut(line, NoQuorum); !found {
			return Classification{}, false
		}
	}
	v := Classification{
		Class:   Unavailable,
		Code:    codes.Unavailable,
		Expired: containsAny(rest, context.DeadlineExceeded.Error(), context.Canceled.Error()),
		outcome: outcome(strings.Contains(rest, headingSent)),
	}
	switch {
	case strings.Contains(rest, ErrClientClosed.Error()):
		v.Class = Closed
	case strings.Contains(rest, headingTLS):
		v.Class = TLS
	}
	return v, true
}
