package dropin

import (
	"context"
	"errors"
	"strings"
	"sync/atomic"
	"testing"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/server/v3/auth"
	"go.etcd.io/etcd/server/v3/etcdserver/api/v3election"
	servererrors "go.etcd.io/etcd/server/v3/etcdserver/errors"
	"go.etcd.io/etcd/server/v3/lease"
	"go.etcd.io/etcd/server/v3/storage/mvcc"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/etcdx/etcdx"
	"github.com/etcdx/etcdx/integration/internal/cluster"
	"github.com/etcdx/etcdx/integration/internal/kit"
	"github.com/etcdx/etcdx/integration/internal/subject"
)

const missingLease = clientv3.LeaseID(404)

func checkStatus(t *testing.T, err, sentinel error) {
	t.Helper()
	want, _ := errors.AsType[rpctypes.EtcdError](sentinel)
	if !errors.Is(err, sentinel) || err.Error() != sentinel.Error() || !identical(rpctypes.Error(err), sentinel) {
		t.Errorf("got %v, want %v", err, sentinel)
	} else if got := status.Code(err); got != want.Code() {
		t.Errorf("%q has the code %v, want %v", err, got, want.Code())
	}
}

type refusal struct{ got, want error }

// provokeRefusals makes calls to every service that the server must refuse.
func provokeRefusals(t *testing.T, opts ...etcdx.Option) []refusal {
	c := cluster.Start(t, cluster.Config{Auth: true})
	cli, confined := subject.Start(t, c.ClientConfig(), opts...), subject.Start(t, kit.ConfinedUser(t, c.Cluster), opts...)
	ctx := kit.Bounded(t)
	put, err := cli.Put(ctx, "k", "v")
	kit.Check(t, err)
	kit.Check(t, kit.ErrOf(cli.Compact(ctx, put.Header.Revision)))
	wrongPassword := c.ClientConfig()
	wrongPassword.Password = "wrong"

	return []refusal{
		{kit.ErrOf(cli.Get(ctx, "k", clientv3.WithRev(1))), rpctypes.ErrCompacted},
		{kit.ErrOf(cli.Put(ctx, "k", "v", clientv3.WithLease(missingLease))), rpctypes.ErrLeaseNotFound},
		{kit.ErrOf(cli.Put(ctx, "missing", "", clientv3.WithIgnoreValue())), rpctypes.ErrKeyNotFound},
		{kit.ErrOf(confined.Delete(ctx, "k")), rpctypes.ErrPermissionDenied},
		{kit.ErrOf(cli.Do(ctx, clientv3.OpPut("", "v"))), rpctypes.ErrEmptyKey},
		{kit.ErrOf(cli.Compact(ctx, 1000)), rpctypes.ErrFutureRev},
		{kit.ErrOf(cli.Txn(ctx).If().Then(clientv3.OpPut("k", "1"), clientv3.OpPut("k", "2")).Else().Commit()), rpctypes.ErrDuplicateKey},
		{kit.ErrOf(cli.Grant(ctx, 1<<60)), rpctypes.ErrLeaseTTLTooLarge},
		{kit.ErrOf(cli.Revoke(ctx, missingLease)), rpctypes.ErrLeaseNotFound},
		{kit.ErrOf(cli.KeepAliveOnce(ctx, missingLease)), rpctypes.ErrLeaseNotFound},
		{kit.ErrOf(cli.MemberRemove(ctx, 404)), rpctypes.ErrMemberNotFound},
		{kit.ErrOf(cli.UserGet(ctx, "nobody")), rpctypes.ErrUserNotFound},
		{kit.ErrOf(cli.RoleAdd(ctx, "root")), rpctypes.ErrRoleAlreadyExist},
		{kit.ErrOf(cli.HashKV(ctx, c.Members[0].Endpoint(), 1000)), rpctypes.ErrFutureRev},
		{kit.ErrOf(subject.New(wrongPassword, opts...)), rpctypes.ErrAuthFailed},
	}
}

func TestServerErrorsCarryTheServersCode(t *testing.T) {
	t.Parallel()
	for _, r := range provokeRefusals(t) {
		checkStatus(t, r.got, r.want)
	}
}

func TestPlainErrorsAreClientv3sOwnValues(t *testing.T) {
	t.Parallel()
	for _, r := range provokeRefusals(t, etcdx.WithPlainErrors()) {
		if !identical(r.got, r.want) {
			t.Errorf("got %T %v, want %v", r.got, r.got, r.want)
		}
	}
}

// The server sends these as they are, with the code Unknown. Taking them from
// its source makes a change of wording fail here.
func TestErrorsThatTheServerLeavesUnmappedAreKnown(t *testing.T) {
	for sent, want := range map[error]etcdx.Class{
		auth.ErrNoPasswordUser:                etcdx.ClassDenied,
		auth.ErrVerifyOnly:                    etcdx.ClassDenied,
		lease.ErrNotPrimary:                   etcdx.ClassLeaderChange,
		mvcc.ErrCompacted:                     etcdx.ClassCompacted,
		mvcc.ErrEmptyWatcherRange:             etcdx.ClassInvalid,
		mvcc.ErrWatcherDuplicateID:            etcdx.ClassInvalid,
		servererrors.ErrCanceled:              etcdx.ClassCanceled,
		servererrors.ErrTimeoutLeaderTransfer: etcdx.ClassUnavailable,
		servererrors.ErrUnknownMethod:         etcdx.ClassInvalid,
		v3election.ErrMissingLeaderKey:        etcdx.ClassInvalid,
	} {
		err := etcdx.Wrap(status.Error(codes.Unknown, sent.Error()))
		if got := etcdx.Classify(err); got != want || status.Code(err) == codes.Unknown {
			t.Errorf("%q is %v with the code %v, want %v", sent, got, status.Code(err), want)
		}
	}
}

func TestAPasswordForAUserThatHasNoneIsDenied(t *testing.T) {
	t.Parallel()
	c := secured.Get(t)
	cfg := c.ClientConfig()
	cfg.Username, cfg.Password = kit.Unique(), "password"
	kit.Check(t, kit.ErrOf(c.Admin().UserAddWithOptions(kit.Bounded(t), cfg.Username, "", &clientv3.UserAddOptions{NoPassword: true})))
	if _, err := subject.New(cfg); etcdx.Classify(err) != etcdx.ClassDenied || status.Code(err) != codes.InvalidArgument {
		t.Errorf("%v is %v with the code %v", err, etcdx.Classify(err), status.Code(err))
	}
}

func TestAPasswordTooLongForBcryptIsInvalid(t *testing.T) {
	t.Parallel()
	c := single.Get(t)
	if !c.AtLeast(3, 5, 0) {
		t.Skip("etcd 3.4 may be built with a bcrypt that cuts the password short")
	}
	_, err := subject.Start(t, c.ClientConfig()).UserAdd(kit.Bounded(t), kit.Unique(), strings.Repeat("x", 73))
	if etcdx.Classify(err) != etcdx.ClassInvalid || etcdx.MaybeApplied(err) {
		t.Errorf("%v is %v", err, etcdx.Classify(err))
	}
}

func TestASizeLimitProvesAWriteUnappliedOnlyIfItStoppedTheRequest(t *testing.T) {
	t.Parallel()
	c, key, big := single.Get(t), kit.Unique(), strings.Repeat("x", 2000)
	cfg := c.ClientConfig()
	cfg.MaxCallSendMsgSize, cfg.MaxCallRecvMsgSize = 1000, 1000
	cli, ctx := subject.Start(t, cfg), kit.Bounded(t)
	kit.Check(t, kit.ErrOf(c.Admin().Put(ctx, key, big)))

	if _, err := cli.Put(ctx, key, big+"!"); etcdx.Classify(err) != etcdx.ClassInvalid || etcdx.MaybeApplied(err) {
		t.Errorf("a request that is too large: %v", err)
	}
	kit.CheckValue(t, c.Admin(), key, big)
	if _, err := cli.Put(ctx, key, "small", clientv3.WithPrevKV()); etcdx.Classify(err) != etcdx.ClassInvalid || !etcdx.MaybeApplied(err) {
		t.Errorf("a reply that is too large: %v", err)
	}
	kit.CheckValue(t, c.Admin(), key, "small")
}

func TestARefusedWatchMatchesItsSentinel(t *testing.T) {
	t.Parallel()
	cli := subject.Start(t, kit.ConfinedUser(t, secured.Get(t)))
	resp := kit.Receive(t, cli.Watch(kit.Bounded(t), "forbidden"))
	if err := resp.Err(); !errors.Is(err, rpctypes.ErrPermissionDenied) || etcdx.StatusOf(err).Code() != codes.PermissionDenied {
		t.Errorf("got %T %v", err, err)
	}
}

func TestAWriteWhoseAttemptTimesOutIsAppliedAtMostOnce(t *testing.T) {
	t.Parallel()
	for method, write := range map[string]func(key string) clientv3.Op{
		pb.KV_Put_FullMethodName:         func(key string) clientv3.Op { return clientv3.OpPut(key, "first") },
		pb.KV_DeleteRange_FullMethodName: func(key string) clientv3.Op { return clientv3.OpDelete(key) },
		pb.KV_Txn_FullMethodName: func(key string) clientv3.Op {
			return clientv3.OpTxn(nil, []clientv3.Op{clientv3.OpPut(key, "first")}, nil)
		},
	} {
		for name, opt := range map[string]etcdx.Option{"default": nil, "plain errors": etcdx.WithPlainErrors()} {
			t.Run(name+method, func(t *testing.T) {
				c, key := single.Get(t), kit.Unique()
				// The first reply comes too late, and someone else writes meanwhile.
				var timedOut atomic.Bool
				timeOutOnce := func(ctx context.Context, m string, req, reply any, cc *grpc.ClientConn, invoke grpc.UnaryInvoker, opts ...grpc.CallOption) error {
					if err := invoke(ctx, m, req, reply, cc, opts...); err != nil || m != method || timedOut.Swap(true) {
						return err
					}
					kit.Check(t, kit.ErrOf(c.Admin().Put(t.Context(), key, "second")))
					return status.FromContextError(context.DeadlineExceeded).Err()
				}
				cfg := c.ClientConfig()
				cfg.DialOptions = []grpc.DialOption{grpc.WithChainUnaryInterceptor(timeOutOnce)}

				_, err := subject.Start(t, cfg, opt).Do(kit.Bounded(t), write(key))
				kit.CheckValue(t, c.Admin(), key, "second")
				if status.Code(err) != codes.DeadlineExceeded || !etcdx.MaybeApplied(err) {
					t.Errorf("the caller got %v", err)
				}
			})
		}
	}
}
