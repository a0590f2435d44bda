package etcdx_test

import (
	"context"
	"errors"
	"fmt"
	"os"
	"testing"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc/codes"

	"github.com/etcdx/etcdx"
	"github.com/etcdx/etcdx/internal/etcdtest"
)

// checkAlike checks that a program cannot tell the error that a test built from
// the one that a call returned.
func checkAlike(t *testing.T, built, returned error) {
	t.Helper()
	describe := func(err error) string {
		return fmt.Sprintf("%T %v deadline=%t timeout=%t", err, answersFor(err), errors.Is(err, context.DeadlineExceeded), os.IsTimeout(err))
	}
	if describe(built) != describe(returned) {
		t.Errorf("   built: %s: %v\nreturned: %s: %v", describe(built), built, describe(returned), returned)
	}
}

func refusedPut(t *testing.T) error {
	cli := mustNew(t, dialOnly(refuseDial, "etcd-0:2379"))
	_, err := cli.Put(etcdtest.Context(t, 300*time.Millisecond), "key", "value")
	return err
}

func failedQuorumCheck(t *testing.T) error {
	return etcdx.CheckQuorum(etcdtest.Context(t, 300*time.Millisecond), mustNew(t, dialOnly(refuseDial, "etcd-0:2379")))
}

func TestATestCanBuildADialError(t *testing.T) {
	returned := refusedPut(t)
	checkAlike(t, dialErrorOf(errStubRefused), returned)
	checkAlike(t, new(etcdx.DialError), returned)

	server, trust := startTLSStub(t, time.Now().Add(time.Hour))
	cfg := dialOnly(server.Dial, "https://wrong-name:2379")
	cfg.TLS, cfg.DialTimeout = trust, etcdtest.Ample
	checkAlike(t, dialErrorOf(errWrongName), mustFailNew(t, cfg))
}

func TestATestCanBuildAQuorumError(t *testing.T) {
	checkAlike(t, new(etcdx.QuorumError), failedQuorumCheck(t))
}

func TestATestCanBuildAServersError(t *testing.T) {
	cli := mustNew(t, etcdtest.Start(t, etcdtest.FailAlways(rpctypes.ErrGRPCCompacted)).Config())
	_, err := cli.Get(t.Context(), "key")
	checkAlike(t, etcdx.Wrap(rpctypes.ErrCompacted), err)
}

func TestAnUncertainLeaseIsUnavailableUnlessItsCauseSaysMore(t *testing.T) {
	checkEverySpelling(t, etcdx.ErrLeaseUncertain, answers{"unavailable", codes.Unavailable, false, true, true})
	for _, cause := range []error{rpctypes.ErrNoLeader, rpctypes.ErrPermissionDenied, context.DeadlineExceeded, dialErrorOf(errWrongName)} {
		checkEverySpelling(t, fmt.Errorf("%w: %w", etcdx.ErrLeaseUncertain, cause), answersFor(cause))
	}
}

// An unreadable error fails the test if its text is asked for.
type unreadable struct{ t *testing.T }

func (e unreadable) Error() string {
	e.t.Error("the error's text was read")
	return ""
}

func TestMaybeAppliedAsksTheTypeBeforeTheText(t *testing.T) {
	dialErr, isDial := errors.AsType[*etcdx.DialError](refusedPut(t))
	quorumErr, isQuorum := errors.AsType[*etcdx.QuorumError](failedQuorumCheck(t))
	if !isDial || !isQuorum {
		t.Fatalf("got %v and %v", dialErr, quorumErr)
	}
	dialErr.Endpoints[0].Err, quorumErr.Members[0].Err = unreadable{t}, unreadable{t}
	if etcdx.MaybeApplied(dialErr) || etcdx.MaybeApplied(quorumErr) {
		t.Error("a call that was never sent may have been applied")
	}
}
