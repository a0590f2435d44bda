package etcdx_test

import (
	"context"
	"net"
	"path"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/test/bufconn"

	"github.com/etcdx/etcdx"
)

// A fakeMember is a stand-in for a member, in memory. The zero value is a healthy
// one with auth off.
type fakeMember struct {
	pb.UnimplementedMaintenanceServer
	pb.UnimplementedKVServer
	pb.UnimplementedAuthServer

	status *pb.StatusResponse
	alarms []*pb.AlarmMember
	// refuse, if set, may fail a call to the named method.
	refuse func(ctx context.Context, method string) error
	// serve, if set, takes each connection in place of the gRPC server.
	serve func(net.Conn)

	mu    sync.Mutex
	calls []string
	dials int
}

const issuedToken = "the-issued-token"

func (p *fakeMember) Status(context.Context, *pb.StatusRequest) (*pb.StatusResponse, error) {
	if p.status != nil {
		return p.status, nil
	}
	return &pb.StatusResponse{Header: &pb.ResponseHeader{ClusterId: 0xc1, MemberId: 0xa1}, Version: "3.7.0", Leader: 1}, nil
}

func (p *fakeMember) Alarm(context.Context, *pb.AlarmRequest) (*pb.AlarmResponse, error) {
	return &pb.AlarmResponse{Alarms: p.alarms}, nil
}

func (p *fakeMember) Range(context.Context, *pb.RangeRequest) (*pb.RangeResponse, error) {
	return &pb.RangeResponse{}, nil
}

func (p *fakeMember) Authenticate(context.Context, *pb.AuthenticateRequest) (*pb.AuthenticateResponse, error) {
	return &pb.AuthenticateResponse{Token: issuedToken}, nil
}

func (p *fakeMember) intercept(ctx context.Context, req any, info *grpc.UnaryServerInfo, handle grpc.UnaryHandler) (any, error) {
	method := path.Base(info.FullMethod)
	p.mu.Lock()
	p.calls = append(p.calls, method)
	p.mu.Unlock()
	if p.refuse != nil {
		if err := p.refuse(ctx, method); err != nil {
			return nil, err
		}
	}
	return handle(ctx, req)
}

// refusingMember returns a fakeMember that answers the given methods with err.
func refusingMember(err error, methods ...string) *fakeMember {
	return &fakeMember{refuse: func(_ context.Context, method string) error {
		if slices.Contains(methods, method) {
			return err
		}
		return nil
	}}
}

// fakeClusterConfig returns a config whose dialer finds the members by address, and is
// refused by any other. Nothing touches the network.
func fakeClusterConfig(t *testing.T, members map[string]*fakeMember, endpoints ...string) clientv3.Config {
	listeners := make(map[string]*bufconn.Listener)
	for addr, p := range members {
		srv := grpc.NewServer(grpc.UnaryInterceptor(p.intercept))
		pb.RegisterMaintenanceServer(srv, p)
		pb.RegisterKVServer(srv, p)
		pb.RegisterAuthServer(srv, p)
		l := bufconn.Listen(1 << 16)
		listeners[addr] = l
		go func() { _ = srv.Serve(l) }()
		t.Cleanup(srv.Stop)
	}
	dial := func(ctx context.Context, addr string) (net.Conn, error) {
		p := members[addr]
		if p == nil {
			return nil, &net.OpError{Op: "dial", Net: addr, Err: syscall.ECONNREFUSED}
		}
		p.mu.Lock()
		p.dials++
		p.mu.Unlock()
		if p.serve == nil {
			return listeners[addr].DialContext(ctx)
		}
		near, far := net.Pipe()
		go p.serve(far)
		return near, nil
	}
	return clientv3.Config{Endpoints: endpoints, DialOptions: []grpc.DialOption{grpc.WithContextDialer(dial)}}
}

// stageMarks draws the six stages: + passed, ! failed and - not checked.
func stageMarks(ep etcdx.EndpointReport) string {
	var b strings.Builder
	for _, stage := range ep.Stages {
		b.WriteString(map[etcdx.StageResult]string{etcdx.StagePassed: "+", etcdx.StageFailed: "!", etcdx.StageNotChecked: "-"}[stage.Result])
	}
	return b.String()
}

// stageWords joins the causes and hints of all stages.
func stageWords(ep etcdx.EndpointReport) string {
	var parts []string
	for _, stage := range ep.Stages {
		parts = append(parts, stage.Cause, stage.Hint)
	}
	return strings.Join(slices.DeleteFunc(parts, func(s string) bool { return s == "" }), "; ")
}
