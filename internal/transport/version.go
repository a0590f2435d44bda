package transport

import (
	"cmp"
	"context"
	"errors"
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
	var wg sync.WaitGroup
	defer wg.Wait()
	defer cancel()
	if c.cfg.DialTimeout > 0 {
		ctx, cancel = context.WithTimeout(ctx, c.cfg.DialTimeout)
		defer cancel()
	}

	type version struct {
		text string
		err  error
	}
	maintenance, versions := clientv3.NewMaintenance(cli), make(chan version, len(c.cfg.Endpoints))
	for _, endpoint := range c.cfg.Endpoints {
		wg.Go(func() {
			resp, err := maintenance.Status(balancer.NewInternalCall(ctx), endpoint)
			if err != nil {
				versions <- version{err: err}
				return
			}
			versions <- version{text: resp.Version}
		})
	}

	var failure error
	var grace <-chan time.Time
	for range c.cfg.Endpoints {
		select {
		case <-grace:
			return nil
		case v := <-versions:
			if v.err != nil {
				failure = cmp.Or(failure, v.err)
				continue
			}
			if err := compat.CheckVersion(v.text); err != nil {
				return err
			}
			if grace == nil {
				grace = time.After(versionGrace)
			}
		}
	}
	if grace != nil {
		return nil
	}
	if errors.Is(failure, context.DeadlineExceeded) {
		return cmp.Or(c.DialCauses(context.DeadlineExceeded), failure)
	}
	return failure
}
