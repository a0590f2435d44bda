package errclass

import (
	"context"
	"errors"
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
// holds all that Inspect needs, so the error gets the same answers after it has
// been flattened to text.
type Heading struct {
	Subject string
	// TLS is set if TLS failed at every endpoint.
	TLS bool
	// Sent is set if an attempt at the call may have reached etcd.
	Sent bool
	// Stopped is the context's error or ErrClientClosed, whichever ended the wait. It is
	// nil if etcdx gave up early, as it does for a refused certificate.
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

func (h Heading) classification() Classification {
	v := Classification{Class: Unavailable, Code: codes.Unavailable, effect: effect(h.Sent)}
	v.Expired = errors.Is(h.Stopped, context.DeadlineExceeded) || errors.Is(h.Stopped, context.Canceled)
	switch {
	case errors.Is(h.Stopped, ErrClientClosed):
		v.Class = Closed
	case h.TLS:
		v.Class = TLS
	}
	return v
}

// parseHeading finds a Heading in a line of an error that was flattened to text.
func parseHeading(line string) (Heading, bool) {
	for _, subject := range []string{NoConnection, NoQuorum} {
		_, rest, found := strings.Cut(line, subject)
		if !found {
			continue
		}
		h := Heading{Subject: subject, TLS: strings.Contains(rest, headingTLS), Sent: strings.Contains(rest, headingSent)}
		for _, stopped := range []error{context.DeadlineExceeded, context.Canceled, ErrClientClosed} {
			if strings.Contains(rest, stopped.Error()) {
				h.Stopped = stopped
			}
		}
		return h, true
	}
	return Heading{}, false
}

// Headed is embedded in an error that has a Heading, so that Inspect need not read
// its text. It exports nothing, and so adds nothing to that error's API.
type Headed struct{ heading Heading }

// Head returns h in the form to embed.
func Head(h Heading) Headed { return Headed{h} }

// HeadingOf returns what was given to Head. It reports false for the zero value,
// as in an error that a program built itself.
func HeadingOf(e Headed) (Heading, bool) { return e.heading, e.heading.Subject != "" }

func (e Headed) headed() Headed { return e }
