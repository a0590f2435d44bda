// This program stands for a user of etcdx that embeds the etcd server, and so
// cannot move its client alone. It checks that an error from that server has its
// status, and prints the server's version.
package main

import (
	"context"
	"fmt"
	"log"
	"net/url"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/server/v3/embed"
	"go.uber.org/zap"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/etcdx/etcdx"
	_ "github.com/etcdx/etcdx/recipe"
)

func main() {
	if err := run(); err != nil {
		log.Fatal(err)
	}
}

func run() error {
	cfg := embed.NewConfig()
	anyPort := []url.URL{{Scheme: "http", Host: "127.0.0.1:0"}}
	cfg.ListenClientUrls, cfg.ListenPeerUrls = anyPort, anyPort
	cfg.Dir, cfg.LogLevel, cfg.EnableGRPCGateway = "data", "error", false
	server, err := embed.StartEtcd(cfg)
	if err != nil {
		return err
	}
	defer server.Close()

	endpoint := server.Clients[0].Addr().String()
	cli, err := etcdx.New(clientv3.Config{Endpoints: []string{endpoint}, DialTimeout: time.Minute, Logger: zap.NewNop()})
	if err != nil {
		return err
	}
	defer func() { _ = cli.Close() }()

	ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
	defer cancel()
	if _, err := cli.Get(ctx, "key", clientv3.WithRev(1000)); status.Code(err) != codes.OutOfRange {
		return fmt.Errorf("a read of a future revision has the code %v: %w", status.Code(err), err)
	}
	resp, err := cli.Status(ctx, endpoint)
	if err != nil {
		return err
	}
	fmt.Println(resp.Version)
	return nil
}
