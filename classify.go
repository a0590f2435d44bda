package etcdx

import (
	"strings"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

// Classify returns the class of err, which may come from any etcd client.
//
// Every spelling of an error gets the same answer: rpctypes' ErrGRPC and Err
// values, the errors of this package, and any of those wrapped or flattened to
// text. A deadline that passed with no connection takes the class of its
// cause. Of joined errors, the first that says more than "the context ended"
// decides. Classify(nil) is [ClassOK].
func Classify(err error) Class {
	return inspect(err).class
}

// A verdict is all that can be told from an error.
type verdict struct {
	class Class
	fate  fate
	code  codes.Code
	known *knownError // the row that decided the class, if one did
	// expired is set if a context ended, whatever the class.
	expired bool
}

var verdictOK = verdict{class: ClassOK}

func (k *knownError) verdict() verdict {
	expired := k.class == ClassDeadlineExceeded || k.class == ClassCanceled
	return verdict{class: k.class, fate: k.fate, code: k.status.Code(), known: k, expired: expired}
}

// join returns the verdict on an error that has v and then w as its parts.
func (v verdict) join(w verdict) verdict {
	out := v
	if w.class.weight() > v.class.weight() {
		out = w
	}
	out.fate = v.fate || w.fate
	out.expired = v.expired || w.expired
	return out
}

type grpcError interface{ GRPCStatus() *status.Status }

// inspect walks the error's tree by hand, since errors.As allocates and would
// stop at the first of several parts.
func inspect(err error) verdict {
	switch e := err.(type) { //nolint:errorlint // This is the unwrapping.
	case nil:
		return verdictOK
	case *DialError:
		return e.verdict()
	case *statusError:
		return e.verdict
	case *uncertainError:
		return inspect(e.cause)
	case grpcError:
		if st := e.GRPCStatus(); st.Code() != codes.OK {
			return inspectMessage(st.Code(), st.Message())
		}
	case interface{ Unwrap() []error }:
		v := verdictOK
		for _, part := range e.Unwrap() {
			v = v.join(inspect(part))
		}
		if v.class.weight() > ClassUnknown.weight() {
			return v
		}
	case interface{ Unwrap() error }:
		if v := inspect(e.Unwrap()); v.class.weight() > ClassUnknown.weight() {
			return v
		}
	}
	return inspectMessage(codes.Unknown, err.Error())
}

// inspectMessage judges a message that travelled under code. Known text
// outranks the code.
func inspectMessage(code codes.Code, msg string) verdict {
	if k := knownByText[msg]; k != nil {
		return k.verdict()
	}
	v := verdictOK
	inDialError := false
	for line := range strings.Lines(msg) { // errors.Join puts each part on a line
		if inDialError && strings.HasPrefix(line, dialIndent) {
			continue
		}
		var w verdict
		if w, inDialError = inspectDialHeading(line); !inDialError {
			w = inspectLine(code, line)
		}
		v = v.join(w)
	}
	if v.class == ClassOK {
		return inspectCode(code)
	}
	v.expired = v.expired || inspectCode(code).expired // the text may quote another status
	return v
}

// inspectCode judges a status that etcd did not word. It may come from a
// gateway on the way, so it proves nothing about a write.
func inspectCode(code codes.Code) verdict {
	v := verdict{class: ClassUnknown, fate: maybeApplied, code: code}
	switch code {
	case codes.Unavailable:
		v.class = ClassUnavailable
	case codes.DeadlineExceeded:
		v.class, v.expired = ClassDeadlineExceeded, true
	case codes.Canceled:
		v.class, v.expired = ClassCanceled, true
	case codes.InvalidArgument:
		v.class = ClassInvalid
	case codes.PermissionDenied, codes.Unauthenticated:
		v.class = ClassDenied
	}
	return v
}
