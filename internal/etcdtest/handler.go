package etcdtest

import (
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc"
)

// A Handler answers the nth call of a method, counted from 1.
type Handler func(method string, nth int, stream grpc.ServerStream) error

// Succeed suits any unary method, because every response starts with a header.
// As a login, it gives an empty token.
func Succeed(_ string, _ int, stream grpc.ServerStream) error {
	return stream.SendMsg(&pb.PutResponse{Header: &pb.ResponseHeader{Revision: 1}})
}

// FailAlways fails every call.
func FailAlways(err error) Handler {
	return func(string, int, grpc.ServerStream) error { return err }
}

// FailFirst fails the first n calls of each method.
func FailFirst(n int, err error) Handler {
	return func(method string, nth int, stream grpc.ServerStream) error {
		if nth <= n {
			return err
		}
		return Succeed(method, nth, stream)
	}
}
