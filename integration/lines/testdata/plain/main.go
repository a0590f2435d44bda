// This program stands for a user of etcdx. It checks that a failed dial has its
// cause, and prints the version of clientv3 that it was built with.
package main

import (
	"context"
	"errors"
	"fmt"
	"log"
	"net"
	"time"

	"go.etcd.io/etcd/api/v3/version"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
	"google.golang.org/grpc"

	"github.com/etcdx/etcdx"
	_ "github.com/etcdx/etcdx/recipe"
)

func main() {
	errNoRoute := errors.New("no route")
	cli, err := etcdx.New(clientv3.Config{
		Endpoints:   []string{"127.0.0.1:2379"},
		DialOptions: []grpc.DialOption{grpc.WithContextDialer(func(context.Context, string) (net.Conn, error) { return nil, errNoRoute })},
		Logger:      zap.NewNop(),
	})
	if err != nil {
		log.Fatal(err)
	}
	// A busy machine may not get as far as the dial within one wait.
	for began := time.Now(); !errors.Is(err, errNoRoute); {
		if time.Since(began) > 5*time.Minute {
			log.Fatalf("got %v, want the dialer's error", err)
		}
		ctx, cancel := context.WithTimeout(context.Background(), 100*time.Millisecond)
		err = etcdx.WaitReady(ctx, cli)
		cancel()
	}
	fmt.Println(version.Version)
}
