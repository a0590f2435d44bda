package etcdx_test

import (
	"context"
	"crypto/x509"
	"errors"
	"fmt"
	"go/ast"
	"go/parser"
	"go/token"
	"io"
	"net"
	"path/filepath"
	"reflect"
	"runtime"
	"strconv"
	"strings"
	"testing"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/etcdx/etcdx"
	"github.com/etcdx/etcdx/internal/compat"
)

// answers is all that the package says about an error.
type answers struct {
	class                                 string
	code                                  codes.Code
	leaderChange, transient, maybeApplied bool
}

func answersFor(err error) answers {
	return answers{etcdx.Classify(err).String(), etcdx.StatusOf(err).Code(),
		etcdx.IsLeaderChange(err), etcdx.IsTransient(err), etcdx.MaybeApplied(err)}
}

func (a answers) String() string {
	return fmt.Sprintf("{%s %v leaderChange=%t transient=%t maybeApplied=%t}", a.class, a.code, a.leaderChange, a.transient, a.maybeApplied)
}

// spellingsOf returns the forms in which err can reach a program.
func spellingsOf(err error) map[string]error {
	all := make(map[string]error)
	for form, err := range map[string]error{
		"as given": err,
		"Err form": rpctypes.Error(err),
		"ours":     etcdx.Wrap(rpctypes.Error(err)),
	} {
		wrapped := fmt.Errorf("saving: %w", fmt.Errorf("key %q: %w (twice)", "a", err))
		all[form] = err
		all[form+", wrapped"] = wrapped
		all[form+", flattened"] = errors.New(err.Error())
		all[form+", wrapped and flattened"] = errors.New(wrapped.Error())
		all[form+", flattened and given a status"] = etcdx.Wrap(errors.New(wrapped.Error()))
		all[form+", joined"] = errors.Join(err, err)
		all[form+", joined and flattened"] = errors.New(errors.Join(err, err).Error())
		all[form+", passed on by a gRPC service"] = status.Convert(err).Err()
	}
	return all
}

func checkEverySpelling(t *testing.T, err error, want answers) {
	t.Helper()
	for name, spelled := range spellingsOf(err) {
		if got := answersFor(spelled); got != want {
			t.Errorf("%s: %q\n got %v\nwant %v", name, spelled, got, want)
		}
	}
}

func dialErrorOf(causes ...error) *etcdx.DialError {
	e := new(etcdx.DialError)
	for i, err := range causes {
		e.Endpoints = append(e.Endpoints, etcdx.EndpointError{Endpoint: fmt.Sprintf("etcd-%d:2379", i), Err: err})
	}
	return e
}

func grpcDialFailure(text string) error {
	return status.Errorf(codes.Unavailable, "connection error: desc = %q", text)
}

var (
	errWrongName  = x509.HostnameError{Host: "etcd-0", Certificate: &x509.Certificate{DNSNames: []string{"other"}}}
	errNoSuchHost = &net.DNSError{Name: "etcd-0", Err: "no such host", IsNotFound: true}
	// learnerCode is Unavailable in clientv3 3.5, and FailedPrecondition later.
	learnerCode = etcdErrorOf(rpctypes.Error(errors.New("etcdserver: rpc not supported for learner"))).Code()
)

var classTable = []struct {
	err                     error
	class                   string
	code                    codes.Code
	transient, maybeApplied bool
}{
	{rpctypes.ErrGRPCLeaderChanged, "leader_change", codes.Unavailable, true, false},
	{rpctypes.ErrGRPCNoLeader, "leader_change", codes.Unavailable, true, false},
	{rpctypes.ErrGRPCNotLeader, "leader_change", codes.FailedPrecondition, true, false},
	{status.Error(codes.Unknown, "raft proposal dropped"), "leader_change", codes.Unavailable, true, false},
	{status.Error(codes.Unknown, "not a primary lessor"), "leader_change", codes.Unavailable, true, false},
	{rpctypes.ErrGRPCTimeoutDueToLeaderFail, "leader_change", codes.Unavailable, true, true},

	{rpctypes.ErrGRPCTimeout, "unavailable", codes.Unavailable, true, true},
	{rpctypes.ErrGRPCTimeoutDueToConnectionLost, "unavailable", codes.Unavailable, true, true},
	{rpctypes.ErrGRPCStopped, "unavailable", codes.Unavailable, true, true},
	{status.Error(codes.Unavailable, "error reading from server: EOF"), "unavailable", codes.Unavailable, true, true},
	{status.Error(codes.Unavailable, "upstream connect error: connection refused"), "unavailable", codes.Unavailable, true, true},
	{grpcDialFailure("transport: Error while dialing: dial tcp 127.0.0.1:1: connect: connection refused"), "unavailable", codes.Unavailable, true, false},
	{status.Error(codes.Unavailable, "stream terminated by RST_STREAM with error code: REFUSED_STREAM"), "unavailable", codes.Unavailable, true, false},
	{dialErrorOf(errStubRefused), "unavailable", codes.Unavailable, true, false},
	{dialErrorOf(errNoSuchHost), "unavailable", codes.Unavailable, true, false},
	{dialErrorOf(errWrongName, errStubRefused), "unavailable", codes.Unavailable, true, false},
	{dialErrorOf(rpctypes.ErrCompacted), "unavailable", codes.Unavailable, true, false},
	{compat.ErrGRPCNotSupportedForLearner, "unavailable", learnerCode, true, false},
	{status.Error(codes.Unavailable, "etcdserver: rpc not supported for learner"), "unavailable", learnerCode, true, false},

	{dialErrorOf(errWrongName), "tls", codes.Unavailable, false, false},
	{dialErrorOf(x509.UnknownAuthorityError{}, x509.CertificateInvalidError{Reason: x509.Expired}), "tls", codes.Unavailable, false, false},
	{dialErrorOf(errors.New("remote error: tls: bad certificate")), "tls", codes.Unavailable, false, false},
	{dialErrorOf(errors.New("tls: first record does not look like a TLS handshake")), "tls", codes.Unavailable, false, false},
	{grpcDialFailure("transport: authentication handshake failed: " + errWrongName.Error()), "tls", codes.Unavailable, false, false},

	{rpctypes.ErrGRPCRequestTooManyRequests, "overloaded", codes.ResourceExhausted, true, false},
	{rpctypes.ErrGRPCLearnerNotReady, "not_ready", codes.FailedPrecondition, true, false},
	{rpctypes.ErrGRPCMemberNotEnoughStarted, "not_ready", codes.FailedPrecondition, true, false},
	{rpctypes.ErrGRPCInvalidAuthToken, "stale_token", codes.Unauthenticated, true, false},
	{rpctypes.ErrGRPCAuthOldRevision, "stale_token", codes.InvalidArgument, true, false},
	{rpctypes.ErrGRPCAuthFailed, "denied", codes.InvalidArgument, false, false},
	{rpctypes.ErrGRPCPermissionDenied, "denied", codes.PermissionDenied, false, false},
	{rpctypes.ErrGRPCUserEmpty, "denied", codes.InvalidArgument, false, false},
	{rpctypes.ErrGRPCCompacted, "compacted", codes.OutOfRange, false, false},
	{rpctypes.ErrGRPCFutureRev, "future_revision", codes.OutOfRange, false, false},
	{rpctypes.ErrGRPCLeaseNotFound, "lease_not_found", codes.NotFound, false, false},

	{rpctypes.ErrGRPCMemberExist, "already_exists", codes.FailedPrecondition, false, false},
	{rpctypes.ErrGRPCUserAlreadyExist, "already_exists", codes.FailedPrecondition, false, false},
	{rpctypes.ErrGRPCRoleAlreadyExist, "already_exists", codes.FailedPrecondition, false, false},
	{rpctypes.ErrGRPCLeaseExist, "already_exists", codes.FailedPrecondition, false, false},
	{rpctypes.ErrGRPCMemberNotFound, "not_found", codes.NotFound, false, false},
	{rpctypes.ErrGRPCUserNotFound, "not_found", codes.FailedPrecondition, false, false},
	{rpctypes.ErrGRPCRoleNotFound, "not_found", codes.FailedPrecondition, false, false},
	{rpctypes.ErrGRPCKeyNotFound, "not_found", codes.InvalidArgument, false, false},

	{rpctypes.ErrGRPCEmptyKey, "invalid", codes.InvalidArgument, false, false},
	{rpctypes.ErrGRPCRequestTooLarge, "invalid", codes.InvalidArgument, false, false},
	{clientv3.ErrNoAvailableEndpoints, "invalid", codes.InvalidArgument, false, false},
	{status.Error(codes.ResourceExhausted, "trying to send message larger than max (9 vs. 1)"), "invalid", codes.ResourceExhausted, false, false},
	{status.Error(codes.ResourceExhausted, "grpc: received message larger than max (9 vs. 1)"), "invalid", codes.ResourceExhausted, false, true},

	{rpctypes.ErrGRPCNoSpace, "no_space", codes.ResourceExhausted, false, true},
	{rpctypes.ErrGRPCCorrupt, "corrupt", codes.DataLoss, false, true},
	{context.DeadlineExceeded, "deadline_exceeded", codes.DeadlineExceeded, false, true},
	{status.Error(codes.DeadlineExceeded, "context deadline exceeded"), "deadline_exceeded", codes.DeadlineExceeded, false, true},
	{context.Canceled, "canceled", codes.Canceled, false, true},
	{status.Error(codes.Canceled, "grpc: the client connection is closing"), "closed", codes.Canceled, false, true},
	{clientv3.ErrKeepAliveHalted{Reason: context.Canceled}, "closed", codes.Canceled, false, true},

	// A server that cannot send a reply, as gRPC 1.83 and 1.85 word it.
	{status.Error(codes.ResourceExhausted, "grpc: trying to send message larger than max (9 vs. 1)"), "invalid", codes.ResourceExhausted, false, true},
	{status.Error(codes.ResourceExhausted, "trying to send message larger than max (2189469182 vs. 2147483647)"), "invalid", codes.ResourceExhausted, false, true},
	{status.Error(codes.ResourceExhausted, "grpc: message too large (4294967296 bytes)"), "invalid", codes.ResourceExhausted, false, true},

	// Errors that etcd sends without mapping them to an rpctypes value.
	{status.Error(codes.Unknown, "auth: authentication failed, password was given for no password user"), "denied", codes.InvalidArgument, false, false},
	{status.Error(codes.Unknown, "raft: stopped"), "unavailable", codes.Unavailable, true, true},
	{status.Error(codes.Unknown, "applyTxn: failed Range: mvcc: required revision has been compacted"), "compacted", codes.OutOfRange, false, false},
	{status.Error(codes.Unknown, "etcdserver: request cancelled"), "canceled", codes.Canceled, false, true}, //nolint:misspell // etcd's text.
	{status.Error(codes.Unimplemented, "RangeStream does not support revision filters"), "invalid", codes.Unimplemented, false, false},

	{etcdx.ErrClusterChanged, "cluster_changed", codes.FailedPrecondition, false, false},

	{io.ErrShortWrite, "unknown", codes.Unknown, false, true},
	{status.Error(codes.Aborted, "a gateway's own words"), "unknown", codes.Aborted, false, true},
}

func TestEverySpellingOfAnErrorGetsTheSameAnswers(t *testing.T) {
	for _, row := range classTable {
		checkEverySpelling(t, row.err, answers{row.class, row.code, row.class == "leader_change", row.transient, row.maybeApplied})
	}
}

func TestNilIsOK(t *testing.T) {
	if got, want := answersFor(nil), (answers{class: "ok", code: codes.OK}); got != want {
		t.Errorf("got %v, want %v", got, want)
	}
}

func TestJoinedErrorsMayHaveBeenAppliedIfAnyPartMay(t *testing.T) {
	for _, a := range classTable {
		for _, b := range classTable {
			joined := errors.Join(a.err, b.err)
			for _, err := range []error{joined, fmt.Errorf("both: %w", joined), errors.New(joined.Error()), etcdx.Wrap(joined)} {
				if got, want := etcdx.MaybeApplied(err), a.maybeApplied || b.maybeApplied; got != want {
					t.Errorf("MaybeApplied(%T %q) = %t, want %t", err, err, got, want)
				}
			}
		}
	}
}

func TestJoinedErrorsTakeTheClassOfTheFirstPartThatExplainsMost(t *testing.T) {
	for _, tc := range []struct {
		parts []error
		want  etcdx.Class
	}{
		{[]error{rpctypes.ErrCompacted, rpctypes.ErrNoLeader}, etcdx.ClassCompacted},
		{[]error{context.DeadlineExceeded, rpctypes.ErrNoLeader}, etcdx.ClassLeaderChange},
		{[]error{io.ErrShortWrite, context.Canceled}, etcdx.ClassCanceled},
		{[]error{context.Canceled, dialErrorOf(errWrongName), rpctypes.ErrNoLeader}, etcdx.ClassTLS},
		{[]error{io.ErrShortWrite, io.ErrNoProgress}, etcdx.ClassUnknown},
	} {
		joined := errors.Join(tc.parts...)
		for _, err := range []error{joined, errors.New(joined.Error())} {
			if got := etcdx.Classify(err); got != tc.want {
				t.Errorf("Classify(%T %q) = %v, want %v", err, err, got, tc.want)
			}
		}
	}
}

// rpctypesErrors rebuilds each error from the source of rpctypes, so that one
// which a later release adds is found without anyone listing it.
func rpctypesErrors(t *testing.T) map[string]error {
	t.Helper()
	pc := reflect.ValueOf(rpctypes.Error).Pointer()
	source, _ := runtime.FuncForPC(pc).FileLine(pc)
	paths, err := filepath.Glob(filepath.Join(filepath.Dir(source), "*.go"))
	if err != nil || len(paths) == 0 {
		t.Fatalf("no source beside %s, which -trimpath would explain: %v", source, err)
	}
	found := make(map[string]error)
	for _, path := range paths {
		if strings.HasSuffix(path, "_test.go") {
			continue
		}
		file, err := parser.ParseFile(token.NewFileSet(), path, nil, 0)
		if err != nil {
			t.Fatal(err)
		}
		ast.Inspect(file, func(n ast.Node) bool {
			if spec, ok := n.(*ast.ValueSpec); ok && len(spec.Values) == 1 && strings.HasPrefix(spec.Names[0].Name, "Err") {
				if err := errorDefinedBy(spec.Values[0]); err != nil {
					found[spec.Names[0].Name] = err
				}
			}
			return true
		})
	}
	if len(found) < 60 || !errors.Is(found["ErrGRPCNoLeader"], rpctypes.ErrGRPCNoLeader) {
		t.Fatalf("found only %d errors; has the source changed its form?", len(found))
	}
	return found
}

// errorDefinedBy returns nil for an expression with no text of its own, which
// is another name for an error.
func errorDefinedBy(expr ast.Expr) error {
	code, text := codes.Unknown, ""
	ast.Inspect(expr, func(n ast.Node) bool {
		switch n := n.(type) {
		case *ast.BasicLit:
			text, _ = strconv.Unquote(n.Value)
		case *ast.SelectorExpr:
			for c := codes.Canceled; c <= codes.Unauthenticated; c++ {
				if c.String() == n.Sel.Name {
					code = c
				}
			}
		}
		return true
	})
	if text == "" {
		return nil
	}
	return status.Error(code, text)
}

func TestNoErrorInRPCTypesIsUnknown(t *testing.T) {
	for name, err := range rpctypesErrors(t) {
		// The bare text, since a code alone would be enough for a guess.
		want := answersFor(errors.New(rpctypes.ErrorDesc(err)))
		if want.class == "unknown" || want.code != status.Code(err) {
			t.Errorf("rpctypes.%s (%v) is %v: add it to knownErrors", name, err, want)
			continue
		}
		checkEverySpelling(t, err, want)
	}
}

func TestClassifyAllocatesNothingForAKnownError(t *testing.T) {
	for _, err := range []error{
		nil,
		rpctypes.ErrGRPCNoLeader,
		rpctypes.ErrNoLeader,
		etcdx.Wrap(rpctypes.ErrNoLeader),
		fmt.Errorf("saving: %w", rpctypes.ErrNoLeader),
		fmt.Errorf("saving: %w", etcdx.Wrap(rpctypes.ErrNoLeader)),
		errors.Join(rpctypes.ErrNoLeader, context.Canceled),
		errors.New(rpctypes.ErrGRPCNoLeader.Error()),
		context.DeadlineExceeded,
	} {
		if n := testing.AllocsPerRun(100, func() { etcdx.Classify(err) }); n != 0 {
			t.Errorf("Classify(%T %q) made %v allocations", err, err, n)
		}
	}
}

func TestClassLabelsNeverChange(t *testing.T) {
	labels := map[etcdx.Class]string{
		etcdx.ClassUnknown:          "unknown",
		etcdx.ClassOK:               "ok",
		etcdx.ClassLeaderChange:     "leader_change",
		etcdx.ClassUnavailable:      "unavailable",
		etcdx.ClassTLS:              "tls",
		etcdx.ClassOverloaded:       "overloaded",
		etcdx.ClassNotReady:         "not_ready",
		etcdx.ClassStaleToken:       "stale_token",
		etcdx.ClassDenied:           "denied",
		etcdx.ClassCompacted:        "compacted",
		etcdx.ClassFutureRevision:   "future_revision",
		etcdx.ClassLeaseNotFound:    "lease_not_found",
		etcdx.ClassAlreadyExists:    "already_exists",
		etcdx.ClassNotFound:         "not_found",
		etcdx.ClassInvalid:          "invalid",
		etcdx.ClassNoSpace:          "no_space",
		etcdx.ClassCorrupt:          "corrupt",
		etcdx.ClassDeadlineExceeded: "deadline_exceeded",
		etcdx.ClassCanceled:         "canceled",
		etcdx.ClassClosed:           "closed",
		etcdx.ClassClusterChanged:   "cluster_changed",
	}
	if etcdx.ClassUnknown != 0 {
		t.Error("the zero Class is not ClassUnknown")
	}
	for class := etcdx.Class(-1); class < 100; class++ {
		want, ok := labels[class]
		if !ok {
			want = "unknown"
		}
		if got := class.String(); got != want {
			t.Errorf("Class(%d) is %q, want %q", class, got, want)
		}
	}
}

func FuzzErrorText(f *testing.F) {
	for _, row := range classTable {
		f.Add(row.err.Error(), uint8(row.code))
	}
	f.Add("", uint8(0))
	f.Add("rpc error: code = \n\n  \xff", uint8(99))
	f.Fuzz(func(t *testing.T, text string, code uint8) {
		plain := errors.New(text)
		for _, err := range []error{plain, status.Error(codes.Code(max(code, 1)), text), fmt.Errorf("%s: %w", text, io.ErrShortWrite)} {
			got := answersFor(err)
			if got.class == "ok" || got.code == codes.OK {
				t.Errorf("%T %q passes for success: %v", err, err, got)
			}
			wrapped := etcdx.Wrap(err)
			if wrapped.Error() != err.Error() || !errors.Is(wrapped, err) || answersFor(wrapped) != got {
				t.Errorf("Wrap turned %q, %v into %q, %v", err, got, wrapped, answersFor(wrapped))
			}
		}
		if !etcdx.MaybeApplied(errors.Join(plain, rpctypes.ErrTimeout)) {
			t.Errorf("%q hides a write that may have been applied", text)
		}

		// A server or a certificate chooses this text, and must not sway the answers.
		dialErr := &etcdx.DialError{Endpoints: []etcdx.EndpointError{{Endpoint: text, Err: plain, Hint: text}}}
		if n := strings.Count(dialErr.Error(), "\n"); n != 1 {
			t.Errorf("one endpoint takes %d lines: %q", n, dialErr)
		}
		if typed, flat := answersFor(dialErr), answersFor(fmt.Errorf("starting: %s", dialErr.Error())); typed != flat {
			t.Errorf("%q is %v, but %v once flattened", dialErr, typed, flat)
		}
	})
}
