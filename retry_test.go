package etcdx_test

import (
	"context"
	"errors"
	"io"
	"os"
	"path"
	"slices"
	"testing"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/status"

	"github.com/etcdx/etcdx"
	"github.com/etcdx/etcdx/internal/compat"
	"github.com/etcdx/etcdx/internal/errclass"
	"github.com/etcdx/etcdx/internal/etcdtest"
)

func TestSafeToRetryRepeatsAWriteOnlyIfItWasNotApplied(t *testing.T) {
	for _, row := range classTable {
		wantRead := row.transient && row.class != "stale_token" && !os.IsTimeout(row.err)
		for name, err := range spellingsOf(row.err) {
			if got := etcdx.SafeToRetry(compat.MethodRange, &pb.RangeRequest{}, err); got != wantRead {
				t.Errorf("a read after %q (%s): got %t", err, name, got)
			}
			if got := etcdx.SafeToRetry(compat.MethodPut, &pb.PutRequest{}, err); got != (wantRead && !row.maybeApplied) {
				t.Errorf("a write after %q (%s): got %t", err, name, got)
			}
		}
	}
}

func TestSafeToRetryKnowsWhichMethodsOnlyRead(t *testing.T) {
	reads := []string{
		"Range", "RangeStream", "Watch", "LeaseTimeToLive", "LeaseLeases", "MemberList", "Status", "Hash", "HashKV",
		"Snapshot", "AuthStatus", "UserGet", "UserList", "RoleGet", "RoleList",
	}
	methods := []string{"", "/other.Service/Get"}
	server := grpc.NewServer()
	defer server.Stop()
	pb.RegisterKVServer(server, new(pb.UnimplementedKVServer))
	pb.RegisterWatchServer(server, new(pb.UnimplementedWatchServer))
	pb.RegisterLeaseServer(server, new(pb.UnimplementedLeaseServer))
	pb.RegisterClusterServer(server, new(pb.UnimplementedClusterServer))
	pb.RegisterMaintenanceServer(server, new(pb.UnimplementedMaintenanceServer))
	pb.RegisterAuthServer(server, new(pb.UnimplementedAuthServer))
	for name, service := range server.GetServiceInfo() {
		for _, m := range service.Methods {
			methods = append(methods, "/"+name+"/"+m.Name)
		}
	}
	for _, method := range methods {
		if got, want := etcdx.SafeToRetry(method, nil, rpctypes.ErrGRPCTimeout), slices.Contains(reads, path.Base(method)); got != want {
			t.Errorf("%q after a timeout: got %t, want %t", method, got, want)
		}
		if !etcdx.SafeToRetry(method, nil, rpctypes.ErrGRPCNoLeader) {
			t.Errorf("%q may not be repeated although it was refused", method)
		}
	}
	for action, want := range map[pb.AlarmRequest_AlarmAction]bool{pb.AlarmRequest_GET: true, pb.AlarmRequest_ACTIVATE: false, pb.AlarmRequest_DEACTIVATE: false} {
		if got := etcdx.SafeToRetry(compat.MethodAlarm, &pb.AlarmRequest{Action: action}, rpctypes.ErrGRPCTimeout); got != want {
			t.Errorf("alarm %v after a timeout: got %t", action, got)
		}
	}
}

func TestSafeToRetryFindsAWriteAtAnyDepthOfATransaction(t *testing.T) {
	get := &pb.RequestOp{Request: &pb.RequestOp_RequestRange{RequestRange: &pb.RangeRequest{}}}
	put := &pb.RequestOp{Request: &pb.RequestOp_RequestPut{RequestPut: &pb.PutRequest{}}}
	del := &pb.RequestOp{Request: &pb.RequestOp_RequestDeleteRange{RequestDeleteRange: &pb.DeleteRangeRequest{}}}
	then := func(ops ...*pb.RequestOp) *pb.TxnRequest { return &pb.TxnRequest{Success: ops} }
	otherwise := func(ops ...*pb.RequestOp) *pb.TxnRequest { return &pb.TxnRequest{Failure: ops} }
	nest := func(txn *pb.TxnRequest) *pb.RequestOp {
		return &pb.RequestOp{Request: &pb.RequestOp_RequestTxn{RequestTxn: txn}}
	}
	for name, tc := range map[string]struct {
		txn  *pb.TxnRequest
		want bool
	}{
		"empty":                {then(), true},
		"reads":                {then(get, get), true},
		"nested reads":         {then(get, nest(otherwise(nest(then(get))))), true},
		"put":                  {then(get, put), false},
		"delete in else":       {otherwise(del), false},
		"nested put":           {then(nest(then(get)), nest(otherwise(nest(then(get, put))))), false},
		"nested delete":        {otherwise(nest(then(del))), false},
		"operation of no kind": {then(&pb.RequestOp{}), false},
		"nil operation":        {then(nil), false},
		"nil":                  {nil, false},
	} {
		if got := etcdx.SafeToRetry(compat.MethodTxn, tc.txn, rpctypes.ErrGRPCTimeout); got != tc.want {
			t.Errorf("%s: got %t, want %t", name, got, tc.want)
		}
	}
}

func TestSafeToRetryRefusesSuccessEndedContextsAndProbes(t *testing.T) {
	for _, err := range []error{
		nil,
		errors.Join(rpctypes.ErrNoLeader, context.Canceled),
		status.Error(codes.DeadlineExceeded, `latest balancer error: connection error: desc = "transport: Error while dialing: connection refused"`),
		status.Error(codes.DeadlineExceeded, "latest balancer error: transport: Error while dialing: rpc error: code = Unavailable desc = tunnel down"),
	} {
		if etcdx.SafeToRetry(compat.MethodRange, &pb.RangeRequest{}, err) {
			t.Errorf("a read may be repeated after %v", err)
		}
	}
	if etcdx.SafeToRetry(healthpb.Health_Check_FullMethodName, &healthpb.HealthCheckRequest{}, rpctypes.ErrGRPCNoLeader) ||
		etcdx.SafeToRetry(compat.MethodRange, errclass.ProbeRequest(), rpctypes.ErrGRPCNoLeader) {
		t.Error("a health probe may be repeated")
	}
}

func TestTheExampleInterceptorRetriesOnlyWhatClientv3DoesNot(t *testing.T) {
	const clientv3Attempts, always = 2, 1000
	get, put := clientv3.OpGet("k"), clientv3.OpPut("k", "v")
	readTxn, writeTxn := clientv3.OpTxn(nil, []clientv3.Op{get}, nil), clientv3.OpTxn(nil, nil, []clientv3.Op{put})
	const ranges, puts, txns = compat.MethodRange, compat.MethodPut, compat.MethodTxn
	for name, tc := range map[string]struct {
		op       clientv3.Op
		method   string
		err      error
		failures int
		attempts int
	}{
		"a refused write until it succeeds":  {put, puts, rpctypes.ErrGRPCNoLeader, 2, 3},
		"a refused write up to the limit":    {put, puts, rpctypes.ErrGRPCNoLeader, always, maxAttempts},
		"a write that may have been applied": {put, puts, rpctypes.ErrGRPCTimeout, always, 1},
		"a write that is denied":             {put, puts, rpctypes.ErrGRPCPermissionDenied, always, 1},
		"a write with an unknown error":      {put, puts, io.ErrShortWrite, always, 1},
		"a transaction that only reads":      {readTxn, txns, rpctypes.ErrGRPCTimeout, 1, 2},
		"a transaction that writes":          {writeTxn, txns, rpctypes.ErrGRPCTimeout, always, 1},
		"a read that clientv3 retries":       {get, ranges, rpctypes.ErrGRPCNoLeader, always, clientv3Attempts},
		"a read that clientv3 gives up on":   {get, ranges, rpctypes.ErrGRPCRequestTooManyRequests, always, maxAttempts},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			server := etcdtest.Start(t, etcdtest.FailFirst(tc.failures, tc.err))
			cfg := server.Config()
			cfg.MaxUnaryRetries = clientv3Attempts
			cfg.DialOptions = []grpc.DialOption{grpc.WithChainUnaryInterceptor(retrySafely)}
			// Member health would add attempts of its own.
			_, err := mustNew(t, cfg, etcdx.WithHealthInterval(0)).Do(etcdtest.Context(t, etcdtest.Ample), tc.op)
			if (err != nil) != (tc.failures == always) {
				t.Errorf("the call returned %v", err)
			}
			if got := server.Count(tc.method); got != tc.attempts {
				t.Errorf("the server saw %d attempts, want %d", got, tc.attempts)
			}
		})
	}
}

func TestAWriteThatAServerCancelsIsNotSentAgain(t *testing.T) {
	for _, failure := range []error{
		status.Error(codes.Canceled, "context canceled"), status.Error(codes.DeadlineExceeded, "a gateway timed out"),
		rpctypes.ErrGRPCCanceled, rpctypes.ErrGRPCDeadlineExceeded,
	} {
		for _, opt := range []etcdx.Option{nil, etcdx.WithPlainErrors()} {
			server := etcdtest.Start(t, etcdtest.FailFirst(1, failure))
			cli := mustNew(t, server.Config(), opt)
			for method, op := range map[string]clientv3.Op{
				compat.MethodPut:               clientv3.OpPut("k", "v"),
				"/etcdserverpb.KV/DeleteRange": clientv3.OpDelete("k"),
				compat.MethodTxn:               clientv3.OpTxn(nil, []clientv3.Op{clientv3.OpPut("k", "v")}, nil),
			} {
				_, err := cli.Do(etcdtest.Context(t, etcdtest.Ample), op)
				if n := server.Count(method); n != 1 || !etcdx.MaybeApplied(err) || status.Code(err) != status.Code(failure) {
					t.Errorf("%s after %q: %d attempts, and then %T %v", method, failure, n, err, err)
				}
			}
			if _, err := cli.Get(etcdtest.Context(t, etcdtest.Ample), "k"); err != nil {
				t.Errorf("a read was not retried after %q: %v", failure, err)
			}
		}
	}
}
