package etcdx_test

import (
	"context"
	"fmt"
	"log"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc"

	"github.com/etcdx/etcdx"
	"github.com/etcdx/etcdx/internal/etcdtest"
)

func ExampleLeaseContext() {
	// This stand-in for etcd renews a lease once, and then finds it revoked.
	server := etcdtest.New(renewOnlyOnce)
	defer server.Stop()
	cli, err := etcdx.New(server.Config())
	if err != nil {
		log.Fatal(err)
	}
	defer func() { _ = cli.Close() }()

	ctx := context.Background()
	lease, err := cli.Grant(ctx, 3)
	if err != nil {
		log.Print(err)
		return
	}
	held, release, err := etcdx.LeaseContext(ctx, cli, lease.ID)
	if err != nil {
		log.Print(err)
		return
	}
	defer release()

	fmt.Println("working")
	for held.Err() == nil {
		doGuardedWork(held)
	}
	fmt.Println("stopped:", context.Cause(held))
	// Output:
	// working
	// stopped: etcdserver: requested lease not found
}

// doGuardedWork stands for work that only the holder of the lease may do.
func doGuardedWork(ctx context.Context) {
	select {
	case <-time.After(100 * time.Millisecond):
	case <-ctx.Done():
	}
}

func renewOnlyOnce(method string, nth int, stream grpc.ServerStream) error {
	const id, ttl = 1, 3
	if method == "/etcdserverpb.Lease/LeaseGrant" {
		return stream.SendMsg(&pb.LeaseGrantResponse{Header: &pb.ResponseHeader{}, ID: id, TTL: ttl})
	}
	for first := nth == 1; stream.RecvMsg(new(pb.LeaseKeepAliveRequest)) == nil; first = false {
		resp := &pb.LeaseKeepAliveResponse{Header: &pb.ResponseHeader{}, ID: id}
		if first {
			resp.TTL = ttl
		}
		if err := stream.SendMsg(resp); err != nil {
			return err
		}
	}
	return nil
}
