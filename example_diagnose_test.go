package etcdx_test

import (
	"context"
	"fmt"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdx/etcdx"
)

func ExampleDiagnose() {
	ctx := context.Background()
	cfg := clientv3.Config{Endpoints: []string{"etcd-0:2379", "etcd-1:2379"}, DialTimeout: 2 * time.Second}

	report := etcdx.Diagnose(ctx, cfg)
	for _, ep := range report.Endpoints {
		for _, stage := range ep.Stages {
			if stage.Result == etcdx.StageFailed {
				fmt.Printf("%s: %s: %s; %s\n", ep.Endpoint, stage.Name, stage.Cause, stage.Hint)
			}
		}
	}
}
