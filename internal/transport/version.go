package transport

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"sync"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdx/etcdx/internal/balancer"
	"github.com/etcdx/etcdx/internal/compat"
)

// versionGrace is how long the other endpoints have to give their version, once one has.
const versionGrace = time.Second

// checkVersions does the work of Config.RejectOldCluster. clientv3 needs an answer from
// every endpoint. Here those that answer decide.
func (c *Client) checkVersions(cli *clientv3.Client) error {
	ctx, cancel := context.WithCancel(cli.Ctx())
	defer cancel()
	if c.cfg.DialTimeout > 0 {
		ctx, cancel = context.WithTimeout(ctx, c.cfg.DialTimeout)
		defer cancel()
	}
	n := len(c.cfg.Endpoints)
	failures, tooOld := make([]error, n), make([]error, n)
	var wg sync.WaitGroup
	for i, endpoint := range c.cfg.Endpoints {
		wg.Go(func() {
			resp, err := clientv3.NewMaintenance(cli).Status(balancer.NewInternalCall(ctx), endpoint)
			failures[i] = err
			if err == nil {
				tooOld[i] = compat.CheckVersion(resp.Version)
				time.AfterFunc(versionGrace, cancel)
			}
		})
	}
	wg.Wait()

	if anyAnswered := slices.Contains(failures, nil); anyAnswered {
		return cmp.Or(tooOld...)
	}
	// A refusal says more than a timeout.
	refusals := slices.DeleteFunc(failures, func(err error) bool { return errors.Is(err, context.DeadlineExceeded) })
	return cmp.Or(cmp.Or(refusals...), c.DialCauses(context.DeadlineExceeded), context.DeadlineExceeded)
}
