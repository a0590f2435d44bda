package unittest

import (
	"context"
	"errors"
	"fmt"
	"syscall"
	"testing"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdx/etcdx"
)

var errTryLater = errors.New("try later")

// save is the code under test.
func save(ctx context.Context, kv clientv3.KV, value string) error {
	_, err := kv.Put(ctx, "config", value)
	if etcdx.IsTransient(err) && !etcdx.MaybeApplied(err) {
		return errTryLater
	}
	return err
}

type failingKV struct {
	clientv3.KV // nil, since only Put is called
	err         error
}

func (f failingKV) Put(context.Context, string, string, ...clientv3.OpOption) (*clientv3.PutResponse, error) {
	return nil, f.err
}

func TestSaveDuringAnElection(t *testing.T) {
	kv := failingKV{err: etcdx.Wrap(rpctypes.ErrNoLeader)}
	if err := save(t.Context(), kv, "v1"); !errors.Is(err, errTryLater) {
		t.Errorf("got %v", err)
	}
}

func Example_errors() {
	refused := etcdx.Wrap(rpctypes.ErrNoLeader)
	unanswered := etcdx.Wrap(rpctypes.ErrTimeout)
	notConnected := &etcdx.DialError{Endpoints: []etcdx.EndpointError{{Endpoint: "etcd-0:2379", Err: syscall.ECONNREFUSED}}}
	noQuorum := &etcdx.QuorumError{Members: []etcdx.Member{{Endpoint: "etcd-0:2379", State: etcdx.MemberNoLeader}}}
	leaseLost := fmt.Errorf("%w: %w", etcdx.ErrLeaseUncertain, refused)
	cutOff := errors.Join(notConnected, context.DeadlineExceeded)

	for _, err := range []error{refused, unanswered, notConnected, noQuorum, leaseLost, cutOff} {
		fmt.Println(etcdx.Classify(err), etcdx.MaybeApplied(err), errors.Is(err, context.DeadlineExceeded))
	}
	// Output:
	// leader_change false false
	// unavailable true false
	// unavailable false true
	// unavailable false true
	// leader_change false false
	// unavailable true true
}
