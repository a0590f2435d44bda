// Command etcdx-doctor checks etcd endpoints, and says what is wrong with each.
//
// It takes etcdctl's global flags and ETCDCTL_* variables:
//
//	etcdx-doctor --endpoints=https://10.0.0.1:2379,https://10.0.0.2:2379 --cacert=ca.crt
//
// It exits with 0 if all endpoints are healthy, 1 if any is not, and 2 if it was
// called wrongly. Run it with --help for the flags.
package main

import (
	"context"
	"fmt"
	"io"
	"os"
	"time"

	"go.etcd.io/etcd/client/pkg/v3/srv"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/grpclog"

	"github.com/etcdx/etcdx"
	"github.com/etcdx/etcdx/internal/cause"
	"github.com/etcdx/etcdx/internal/etcdctl"
)

const (
	exitHealthy   = 0
	exitUnhealthy = 1
	exitWrongCall = 2
)

func main() {
	grpclog.SetLoggerV2(grpclog.NewLoggerV2(io.Discard, io.Discard, io.Discard))
	os.Exit(run(os.Args[1:], etcdctl.ParseEnv(os.Environ()), os.Stdout, os.Stderr))
}

func run(args []string, env etcdctl.Env, stdout, stderr io.Writer) int {
	complain := func(code int, err error) int {
		_, _ = fmt.Fprintln(stderr, "etcdx-doctor:", cause.Escape(err.Error()))
		return code
	}
	s, err := parseSettings(args, env)
	if err != nil {
		return complain(exitWrongCall, fmt.Errorf("%w (see --help)", err))
	}
	if s.help {
		_, _ = io.WriteString(stdout, usage())
		return exitHealthy
	}
	cfg, err := s.config(srv.GetClient)
	if err != nil {
		return complain(exitWrongCall, err)
	}
	report := diagnose(s, cfg)
	report.Warnings = append(report.Warnings, s.warnings...)

	write := writeText
	if s.json {
		write = writeJSON
	}
	if err := write(stdout, report); err != nil {
		return complain(exitUnhealthy, err)
	}
	if !report.Healthy {
		return exitUnhealthy
	}
	return exitHealthy
}

// diagnose checks the endpoints within s.totalTimeout. With --cluster, listing
// the members first may take as long again.
func diagnose(s settings, cfg clientv3.Config) etcdx.Report {
	var found survey
	if s.cluster {
		found = surveyCluster(s, cfg)
		cfg.Endpoints = append(cfg.Endpoints, found.further...)
	}

	cfg.DialOptions = append(cfg.DialOptions, limitCalls(s.commandTimeout))
	ctx, cancel := context.WithTimeout(context.Background(), s.totalTimeout())
	defer cancel()
	report := etcdx.Diagnose(ctx, cfg)
	report.Warnings = append(report.Warnings, found.warnings...)
	report.Healthy = report.Healthy && !found.incomplete
	return report
}

// limitCalls keeps a request from using the time that dialing has left over.
func limitCalls(limit time.Duration) grpc.DialOption {
	return grpc.WithChainUnaryInterceptor(func(ctx context.Context, method string, req, reply any, cc *grpc.ClientConn, invoke grpc.UnaryInvoker, opts ...grpc.CallOption) error {
		ctx, cancel := context.WithTimeout(ctx, limit)
		defer cancel()
		return invoke(ctx, method, req, reply, cc, opts...)
	})
}
