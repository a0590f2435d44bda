package errclass

import (
	"strings"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

// A Classification is all that can be told from an error.
type Classification struct {
	Class Class
	Code  codes.Code
	// Expired is set if a context ended, whatever the class.
	Expired bool

	effect effect
	known  *knownError // the row that decided the class; nil if none did
}

// MaybeApplied reports whether a write that failed with this error may have
// taken effect.
func (v Classification) MaybeApplied() bool { return v.effect == maybeApplied }

// ServerText returns etcd's own words, or "" if the error is not one of etcd's.
func (v Classification) ServerText() string {
	if !v.fromServer() {
		return ""
	}
	return v.known.text
}

// KnownText returns the words by which the error was recognized, or "".
func (v Classification) KnownText() string {
	if v.known == nil {
		return ""
	}
	return v.known.text
}

// Of returns the class of err.
func Of(err error) Class { return Inspect(err).Class }

var noError = Classification{Class: OK}

func (k *knownError) classification() Classification {
	expired := k.class == DeadlineExceeded || k.class == Canceled
	return Classification{Class: k.class, effect: k.effect, Code: k.status.Code(), known: k, Expired: expired}
}

func (v Classification) fromServer() bool { return v.known != nil && v.known.fromServer }
func (v Classification) isPreface() bool  { return v.known != nil && v.known.preface }

// join returns the classification of an error that has v and then w as its parts. The
// heavier gives the class. It is maybe applied, or expired, if either part is.
func (v Classification) join(w Classification) Classification {
	if v.isPreface() && w.Class.weight() > Unknown.weight() {
		return w
	}
	out := v
	if w.Class.weight() > v.Class.weight() {
		out = w
	}
	out.effect = v.effect || w.effect
	out.Expired = v.Expired || w.Expired
	return out
}

type (
	grpcError   interface{ GRPCStatus() *status.Status }
	headedError interface{ headed() Headed }
)

// Inspect classifies err. It walks the error's tree by hand, since errors.As
// allocates and would stop at the first of several parts.
func Inspect(err error) Classification {
	switch e := err.(type) { //nolint:errorlint // This is the unwrapping.
	case nil:
		return noError
	case *statusError:
		return e.class
	case headedError:
		if h, ok := HeadingOf(e.headed()); ok {
			return h.classification()
		}
		return inspectMessage(codes.Unavailable, err.Error())
	case grpcError:
		if st := e.GRPCStatus(); st.Code() != codes.OK {
			return inspectMessage(st.Code(), st.Message())
		}
	case interface{ Unwrap() []error }:
		v := noError
		for _, part := range e.Unwrap() {
			v = v.join(Inspect(part))
		}
		if v.Class.weight() > Unknown.weight() {
			return v
		}
	case interface{ Unwrap() error }:
		if v := Inspect(e.Unwrap()); v.Class.weight() > Unknown.weight() {
			return v
		}
	}
	return inspectMessage(codes.Unknown, err.Error())
}

// inspectMessage classifies a message that arrived with code. Known text takes
// precedence over the code.
func inspectMessage(code codes.Code, msg string) Classification {
	if k := knownByText[msg]; k != nil {
		return k.classification()
	}
	v := noError
	inList := false                        // under a Heading, whose indented lines add nothing to it
	for line := range strings.Lines(msg) { // errors.Join puts each part on a line
		if inList && strings.HasPrefix(line, Indent) {
			continue
		}
		var h Heading
		h, inList = parseHeading(line)
		if inList {
			v = v.join(h.classification())
		} else {
			v = v.join(inspectLine(code, line))
		}
	}
	if v.Class == OK {
		return inspectCode(code)
	}
	v.Expired = v.Expired || inspectCode(code).Expired // the text may quote another status
	return v
}

// inspectCode classifies a status whose message is unknown. It may come from a
// gateway, so it proves nothing about a write.
func inspectCode(code codes.Code) Classification {
	v := Classification{Class: Unknown, effect: maybeApplied, Code: code}
	switch code {
	case codes.Unavailable:
		v.Class = Unavailable
	case codes.DeadlineExceeded:
		v.Class, v.Expired = DeadlineExceeded, true
	case codes.Canceled:
		v.Class, v.Expired = Canceled, true
	case codes.InvalidArgument:
		v.Class = Invalid
	case codes.PermissionDenied, codes.Unauthenticated:
		v.Class = Denied
	}
	return v
}
