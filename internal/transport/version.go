package transport

import (
	"context"
	"errors"
	"slices"
	"sync"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdx/etcdx/internal/balancer"
	"github.com/etcdx/etcdx/internal/compat"
	"github.com/etcdx/etcdx/internal/errclass"
)

// checkVersions does the work of Config.RejectOldCluster. Like clientv3 it
// needs an answer from every endpoint; unlike it, it names those that gave none.
func (c *Client) checkVersions(cli *clientv3.Client) error {
	ctx, stop := context.WithCancelCause(cli.Ctx())
	defer stop(nil)
	if c.cfg.DialTimeout > 0 {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, c.cfg.DialTimeout)
		defer cancel()
	}

	maintenance := clientv3.NewMaintenance(cli)
	down := make([][]balancer.Endpoint, len(c.cfg.Endpoints))
	errs := make([]error, len(c.cfg.Endpoints))
	var wg sync.WaitGroup
	for i, endpoint := range c.cfg.Endpoints {
		wg.Go(func() {
			call := balancer.NewInternalCall(ctx)
			resp, err := maintenance.Status(call, endpoint)
			if err == nil {
				err = compat.CheckVersion(resp.Version)
			}
			if errs[i] = err; errors.Is(err, context.DeadlineExceeded) && ctx.Err() != nil {
				down[i] = call.BlockedBy()
			} else if err != nil {
				stop(err)
			}
		})
	}
	wg.Wait()

	var names []string
	for i, eps := range down {
		if len(eps) > 0 {
			names = append(names, c.cfg.Endpoints[i])
		}
	}
	if len(names) > 0 {
		return c.errors.Dial(errclass.Heading{Stopped: context.DeadlineExceeded}, c.causes(names, slices.Concat(down...)))
	}
	if errors.Join(errs...) != nil {
		return context.Cause(ctx)
	}
	return nil
}
