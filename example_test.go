package etcdx_test

import (
	"context"
	"crypto/x509"
	"errors"
	"fmt"
	"log"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/client/v3/kubernetes"
	"google.golang.org/grpc/status"

	"github.com/etcdx/etcdx"
)

func ExampleNew() {
	cli, err := etcdx.New(clientv3.Config{
		Endpoints:   []string{"localhost:2379", "localhost:22379", "localhost:32379"},
		DialTimeout: 5 * time.Second,
	}, etcdx.WithDeadlineCauses()) // a timeout then says which members lack a quorum
	if err != nil {
		log.Fatal(err) // says why, for each endpoint
	}
	defer func() { _ = cli.Close() }()

	ctx, cancel := context.WithTimeout(context.Background(), 2*time.Second)
	defer cancel()
	_, err = cli.Get(ctx, "config", clientv3.WithRev(1))
	if errors.Is(err, rpctypes.ErrCompacted) { // not ==
		fmt.Println(status.Code(err)) // OutOfRange
	}
}

// kubernetes.New builds a client of its own, so fill in its struct instead.
func ExampleNew_kubernetes() {
	cli, err := etcdx.New(clientv3.Config{Endpoints: []string{"localhost:2379"}, DialTimeout: 5 * time.Second})
	if err != nil {
		log.Fatal(err)
	}
	defer func() { _ = cli.Close() }()

	kc := &kubernetes.Client{Client: cli}
	kc.Kubernetes = kc

	pods, err := kc.Kubernetes.Count(context.Background(), "/registry/pods/", kubernetes.CountOptions{})
	fmt.Println(pods, err)
}

func ExampleClassify() {
	for _, err := range []error{
		rpctypes.ErrLeaderChanged,
		fmt.Errorf("loading the config: %w", rpctypes.ErrCompacted),
		errors.New("rpc error: code = PermissionDenied desc = etcdserver: permission denied"),
	} {
		switch class := etcdx.Classify(err); class {
		case etcdx.ClassLeaderChange, etcdx.ClassUnavailable:
			fmt.Printf("%v: wait for the cluster\n", class)
		case etcdx.ClassCompacted:
			fmt.Printf("%v: read again from the current revision\n", class)
		default:
			fmt.Printf("%v: give up\n", class)
		}
	}
	// Output:
	// leader_change: wait for the cluster
	// compacted: read again from the current revision
	// denied: give up
}

func ExampleMaybeApplied() {
	// Three ways in which a Put can fail.
	for _, err := range []error{rpctypes.ErrNoLeader, rpctypes.ErrTimeout, rpctypes.ErrPermissionDenied} {
		switch {
		case etcdx.MaybeApplied(err):
			fmt.Printf("%v: may have been written\n", err)
		case etcdx.IsTransient(err):
			fmt.Printf("%v: not written, send it again\n", err)
		default:
			fmt.Printf("%v: not written, give up\n", err)
		}
	}
	// Output:
	// etcdserver: no leader: not written, send it again
	// etcdserver: request timed out: may have been written
	// etcdserver: permission denied: not written, give up
}

func ExampleDialError() {
	cli, err := etcdx.New(clientv3.Config{
		Endpoints:   []string{"https://localhost:2379", "https://localhost:22379"},
		DialTimeout: 5 * time.Second,
	})
	if dialErr, ok := errors.AsType[*etcdx.DialError](err); ok {
		for _, ep := range dialErr.Endpoints {
			fmt.Printf("%s: %v (%s)\n", ep.Endpoint, ep.Err, ep.Hint)
		}
	}
	// The original errors are within reach too.
	if wrongName, ok := errors.AsType[x509.HostnameError](err); ok {
		fmt.Println("the certificate is for", wrongName.Certificate.DNSNames)
	}
	if err != nil {
		return
	}
	defer func() { _ = cli.Close() }()
}

func ExampleOpenWatch() {
	cli, err := etcdx.NewFromURL("localhost:2379")
	if err != nil {
		log.Fatal(err)
	}
	defer func() { _ = cli.Close() }()

	ctx, cancel := context.WithCancel(context.Background())
	defer cancel() // ends the watch
	changes, err := etcdx.OpenWatch(ctx, cli, "jobs/", clientv3.WithPrefix(), clientv3.WithRev(42))
	if err != nil {
		log.Print(err) // no connection, no permission, or revision 42 is compacted
		return
	}
	for resp := range changes {
		if err := resp.Err(); err != nil {
			log.Print(err)
			return
		}
		for _, ev := range resp.Events {
			fmt.Printf("%v %s\n", ev.Type, ev.Kv.Key)
		}
	}
}
