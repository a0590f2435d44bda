package kit

import (
	"context"
	"sync"

	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"

	"github.com/etcdx/etcdx"
)

// PassThrough is an interceptor that changes nothing.
func PassThrough(ctx context.Context, method string, req, reply any, cc *grpc.ClientConn, invoker grpc.UnaryInvoker, opts ...grpc.CallOption) error {
	return invoker(ctx, method, req, reply, cc, opts...)
}

// ProbeCalls stands in for a method, to count the calls that etcdx makes for itself.
const ProbeCalls = "probes"

// A Tally counts the calls and streams that a client starts, by method.
type Tally struct {
	mu     sync.Mutex
	counts map[string]int
}

// CountCalls adds interceptors to cfg that keep a tally.
func CountCalls(cfg *clientv3.Config) *Tally {
	n := &Tally{counts: make(map[string]int)}
	add := func(method string) {
		n.mu.Lock()
		defer n.mu.Unlock()
		n.counts[method]++
	}
	cfg.DialOptions = append(cfg.DialOptions,
		grpc.WithChainUnaryInterceptor(func(ctx context.Context, method string, req, reply any, cc *grpc.ClientConn, invoker grpc.UnaryInvoker, opts ...grpc.CallOption) error {
			if add(method); etcdx.IsProbe(ctx) {
				add(ProbeCalls)
			}
			return invoker(ctx, method, req, reply, cc, opts...)
		}),
		grpc.WithChainStreamInterceptor(func(ctx context.Context, desc *grpc.StreamDesc, cc *grpc.ClientConn, method string, streamer grpc.Streamer, opts ...grpc.CallOption) (grpc.ClientStream, error) {
			add(method)
			return streamer(ctx, desc, cc, method, opts...)
		}))
	return n
}

// Of returns the count for a method's full name.
func (n *Tally) Of(method string) int {
	n.mu.Lock()
	defer n.mu.Unlock()
	return n.counts[method]
}

// A tap stands in for RecvMsg on the streams of one method.
type tap struct {
	grpc.ClientStream
	recv func(grpc.ClientStream, any) error
}

func (s tap) RecvMsg(m any) error { return s.recv(s.ClientStream, m) }

// TapStreams has recv stand in for RecvMsg on the streams of one method.
func TapStreams(cfg *clientv3.Config, tapped string, recv func(grpc.ClientStream, any) error) {
	cfg.DialOptions = append(cfg.DialOptions, grpc.WithChainStreamInterceptor(
		func(ctx context.Context, desc *grpc.StreamDesc, cc *grpc.ClientConn, method string, streamer grpc.Streamer, opts ...grpc.CallOption) (grpc.ClientStream, error) {
			s, err := streamer(ctx, desc, cc, method, opts...)
			if err != nil || method != tapped {
				return s, err
			}
			return tap{s, recv}, nil
		}))
}
