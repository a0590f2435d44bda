package ordinary

import (
	"context"
	"slices"
	"strings"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc/codes"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/status"
)

// A cell is one way in which one kind of side call goes wrong.
type cell struct {
	kind    kind
	fault   fault
	forGood bool // or else once
}

func (c cell) String() string {
	if c.forGood {
		return c.kind.name + "/" + c.fault.name + "/for good"
	}
	return c.kind.name + "/" + c.fault.name + "/once"
}

// A lease that can neither be confirmed nor earn time cannot both be kept and be safe. It
// may give up one of the two, and the next two methods say which.

// mayOverstay reports whether acknowledgements count alone, as they do with clientv3.
func (c cell) mayOverstay() bool { return c.kind.confirmsLeases && c.forGood && c.fault.refusal }

// mayEndLeases reports whether leases may be given up while they are alive. A read that is
// only held up lets a lease earn time, provided that Status has told the member's version.
func (c cell) mayEndLeases() bool {
	switch {
	case c.kind.backlog:
		return c.forGood
	case !c.kind.confirmsLeases || !c.forGood || c.fault.refusal:
		return false
	case c.fault.silent:
		return c.kind.newConnection
	default:
		return c.fault.err != nil
	}
}

// cellsOf returns the cells of these kinds. Without -full it returns only those named in short.
func cellsOf(kinds []kind, short ...string) (cells []cell) {
	for _, k := range kinds {
		for _, f := range faults {
			cells = append(cells, cell{k, f, false}, cell{k, f, true})
		}
	}
	if *full {
		return cells
	}
	cells = slices.DeleteFunc(cells, func(c cell) bool { return !slices.Contains(short, c.String()) })
	if len(cells) != len(short) {
		panic("not all of these are cells: " + strings.Join(short, ", "))
	}
	return cells
}

// A request is what a program's interceptor can see of a call.
type request struct {
	method            string
	isProbe, isStream bool
}

// A kind is a kind of side call.
type kind struct {
	name    string
	matches func(request) bool
	// confirmsLeases is set if it includes every request that could confirm a lease.
	confirmsLeases bool

	// Some are made only when there is a reason. Both clients are given these.
	newConnection, staleToken, stall bool
	// backlog is set if no quorum read is answered either, so that leases live on earned time.
	// The clients then list only the leader, whose Status that rests on.
	backlog bool
}

func probeBy(method string) func(request) bool {
	return func(r request) bool { return r.isProbe && r.method == method }
}

func isLogin(r request) bool { return r.method == pb.Auth_Authenticate_FullMethodName }

var (
	quorumRead = kind{name: "quorum read", confirmsLeases: true, matches: func(r request) bool { return r.isProbe && r.isStream }}
	memberList = kind{name: "MemberList", matches: probeBy(pb.Cluster_MemberList_FullMethodName)}
	allProbes  = kind{name: "all but logins", confirmsLeases: true, newConnection: true, matches: func(r request) bool { return r.isProbe }}

	allKinds = []kind{
		{name: "probe", matches: func(r request) bool { return !r.isStream && probeBy(pb.KV_Range_FullMethodName)(r) }},
		quorumRead,
		memberList,
		{name: "Status", newConnection: true, matches: probeBy(pb.Maintenance_Status_FullMethodName)},
		{name: "Status before a backlog", newConnection: true, backlog: true, matches: probeBy(pb.Maintenance_Status_FullMethodName)},
		{name: "empty Txn", newConnection: true, matches: probeBy(pb.KV_Txn_FullMethodName)},
		{name: "health check", stall: true, matches: probeBy(healthpb.Health_Check_FullMethodName)},
		allProbes,
		{name: "login", staleToken: true, matches: isLogin},
		{name: "login on a new connection", staleToken: true, newConnection: true, matches: isLogin},
	}
)

// A fault is what happens to a side call.
type fault struct {
	name string
	// strike returns nil to let the call go on.
	strike func(context.Context) error
	// inClient is set if the call never leaves the program.
	inClient bool
	// err is what the call fails with at once, or nil if it is only held up.
	err error
	// refusal is set if err is about the request, and not about the member.
	refusal bool
	// silent is set if the call is never answered.
	silent bool
}

const (
	// injected is the text of a fault's error.
	injected = "injected by the test"
	lateness = 2500 * time.Millisecond
)

var faults = []fault{
	failsWithCode(codes.Unavailable),
	failsWithCode(codes.DeadlineExceeded),
	failsWithCode(codes.Canceled),
	failsWithCode(codes.Internal),
	failsWith("too many requests", rpctypes.ErrGRPCRequestTooManyRequests),
	refusedWith(codes.ResourceExhausted),
	refusedWith(codes.Unknown),
	refusedWith(codes.Unimplemented),
	refusedWith(codes.PermissionDenied),
	refusedWith(codes.Unauthenticated),
	inClient("the program's limiter", refusedWith(codes.ResourceExhausted)),
	{name: "late", strike: delay},
	hangs,
	inClient("no free stream", hangs), // gRPC then holds a call unsent
}

var hangs = fault{name: "hangs", strike: hang, silent: true}

func refusedWith(code codes.Code) fault {
	f := failsWithCode(code)
	f.refusal = true
	return f
}

func failsWithCode(code codes.Code) fault {
	return failsWith(code.String(), status.Error(code, injected))
}

func failsWith(name string, err error) fault {
	return fault{name: name, err: err, strike: func(context.Context) error { return err }}
}

func inClient(name string, f fault) fault {
	f.name, f.inClient = name, true
	return f
}

func delay(ctx context.Context) error {
	sleep(ctx, lateness)
	return nil
}

func hang(ctx context.Context) error {
	<-ctx.Done()
	return status.FromContextError(ctx.Err()).Err()
}

// caused reports whether err is the fault's own error.
func (f fault) caused(err error) bool {
	return f.err != nil && strings.Contains(err.Error(), status.Convert(f.err).Message())
}
