package etcdx_test

import (
	"cmp"
	"context"
	"net"
	"path"
	"slices"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"

	"github.com/etcdx/etcdx"
	"github.com/etcdx/etcdx/internal/compat"

	"github.com/etcdx/etcdx/internal/etcdtest"
)

// A fakeMember says how a member answers Diagnose. The zero value is a healthy
// one with auth off.
type fakeMember struct {
	status *pb.StatusResponse
	alarms []*pb.AlarmMember
	// refuse, if set, may fail a call to the named method.
	refuse func(ctx context.Context, method string) error
	// serve, if set, takes each connection in place of the gRPC server.
	serve func(net.Conn)

	server *etcdtest.Server
	dials  atomic.Int32
}

const issuedToken = "the-issued-token"

func (p *fakeMember) handle(method string, nth int, stream grpc.ServerStream) error {
	if p.refuse != nil {
		if err := p.refuse(stream.Context(), path.Base(method)); err != nil {
			return err
		}
	}
	switch method {
	case compat.MethodStatus:
		healthy := &pb.StatusResponse{Header: &pb.ResponseHeader{ClusterId: 0xc1, MemberId: 0xa1}, Version: "3.7.0", Leader: 1}
		return stream.SendMsg(cmp.Or(p.status, healthy))
	case compat.MethodAlarm:
		return stream.SendMsg(&pb.AlarmResponse{Alarms: p.alarms})
	case compat.MethodAuthenticate:
		return stream.SendMsg(&pb.AuthenticateResponse{Token: issuedToken})
	default:
		return etcdtest.Succeed(method, nth, stream)
	}
}

// calls names the methods that were called, in order.
func (p *fakeMember) calls() string {
	var names []string
	for _, call := range p.server.Take() {
		names = append(names, path.Base(call.Method))
	}
	return strings.Join(names, " ")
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
	for _, p := range members {
		p.server = etcdtest.StartInMemory(t, p.handle)
	}
	dial := func(ctx context.Context, addr string) (net.Conn, error) {
		p := members[addr]
		if p == nil {
			return nil, &net.OpError{Op: "dial", Net: addr, Err: syscall.ECONNREFUSED}
		}
		p.dials.Add(1)
		if p.serve == nil {
			return p.server.Dial(ctx, addr)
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
