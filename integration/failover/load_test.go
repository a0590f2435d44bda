package failover

import (
	"context"
	"fmt"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdx/etcdx/integration/internal/cluster"
	"github.com/etcdx/etcdx/integration/internal/kit"
	"github.com/etcdx/etcdx/integration/internal/load"
)

// eachFault runs test for each of faults in turn, all on one cluster of three.
func eachFault(t *testing.T, faults []kit.Fault, test func(*testing.T, *cluster.Fixture, kit.Fault)) {
	c := cluster.Start(t, cluster.Config{Size: 3, Fsync: true})
	for _, f := range faults {
		t.Run(f.Name, func(t *testing.T) { test(t, c.For(t), f) })
	}
}

// writeInterval is the time between the writes of startLoad, where every other call is one.
const writeInterval = 40 * time.Millisecond

// startLoad makes 50 calls a second, on keys under the test's name. It returns once
// some have been answered.
func startLoad(t *testing.T, kv clientv3.KV, writes bool) *load.Load {
	t.Helper()
	l := load.Start(t.Context(), kv, load.Config{Interval: writeInterval / 2, Timeout: kit.Patience, Writes: writes, Prefix: t.Name() + "/"})
	t.Cleanup(func() { l.Stop(0) })
	awaitAnswers(t, l, 10)
	return l
}

// awaitAnswers waits until n more calls of l have succeeded.
func awaitAnswers(t *testing.T, l *load.Load, n int) {
	t.Helper()
	from := len(l.Calls().Succeeded())
	kit.Eventually(t, func() error {
		if got := len(l.Calls().Succeeded()) - from; got < n {
			return fmt.Errorf("%d more calls have succeeded, want %d", got, n)
		}
		return nil
	})
}

func expectFewFailed(t *testing.T, what string, calls load.Calls, most int) {
	t.Helper()
	failed := calls.Failed()
	t.Logf("%d of %d %s failed, and the slowest answer took %v", len(failed), len(calls), what, calls.Succeeded().Slowest())
	if len(failed) > most {
		t.Errorf("want at most %d %s to fail; the first did with: %v", most, what, failed[0].Err)
	}
}

// expectAppliedOnce requires c to hold each write of startLoad that was
// acknowledged, and to have applied none twice.
func expectAppliedOnce(t *testing.T, c *cluster.Fixture, calls load.Calls) {
	t.Helper()
	resp, err := c.Admin().Get(kit.Bounded(t), t.Name()+"/", clientv3.WithPrefix())
	kit.Check(t, err)
	applied := make(map[string]bool)
	for _, kv := range resp.Kvs {
		if applied[string(kv.Key)] = true; kv.Version != 1 {
			t.Errorf("%s was written %d times", kv.Key, kv.Version)
		}
	}
	acknowledged, missing := calls.Writes().Succeeded(), 0
	for _, call := range acknowledged {
		if !applied[call.Key] {
			missing++
		}
	}
	if missing > 0 {
		t.Errorf("%d of %d acknowledged writes are not in the cluster", missing, len(acknowledged))
	}
}

// awaitSteadyCalls waits until a dozen reads and writes in a row are answered by
// the cluster with this ID.
func awaitSteadyCalls(t *testing.T, kv clientv3.KV, clusterID uint64) {
	t.Helper()
	kit.Eventually(t, func() error {
		for i := range 12 {
			op := clientv3.OpGet("called")
			if i >= 6 {
				op = clientv3.OpPut("called", "")
			}
			ctx, cancel := context.WithTimeout(t.Context(), 3*time.Second)
			resp, err := kv.Txn(ctx).Then(op).Commit()
			cancel()
			if err != nil {
				return err
			}
			if got := resp.Header.ClusterId; got != clusterID {
				return fmt.Errorf("cluster %x answered, want %x", got, clusterID)
			}
		}
		return nil
	})
}
