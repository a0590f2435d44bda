package bench

import (
	"context"
	"flag"
	"fmt"
	"runtime"
	"testing"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdx/etcdx/integration/internal/kit"
)

var leaseTTL = flag.Int64("ttl", 0, "TTL of the leases in `seconds`; the default is 10, or 60 above a scale of 10,000")

// BenchmarkLeases gives the cost of keeping many leases alive, with a context
// that can end, as a session's can. One op is a cycle in which each is renewed.
func BenchmarkLeases(b *testing.B) { benchmarkLeases(b.Context(), b) }

// BenchmarkLeasesNoCancel is clientv3's best case: with a context that cannot
// end, it needs no goroutine for each lease.
func BenchmarkLeasesNoCancel(b *testing.B) { benchmarkLeases(context.Background(), b) }

func benchmarkLeases(ctx context.Context, b *testing.B) {
	ttl := *leaseTTL
	if ttl == 0 {
		// The leader then gets 3,000 renewals a second, or 5,000 for 100,000 leases.
		if ttl = 10; *scale > 10_000 {
			ttl = 60
		}
	}
	eachKind(b, func(b *testing.B, k kit.Kind) {
		b.Run(fmt.Sprintf("leases=%d/ttl=%d", *scale, ttl), func(b *testing.B) {
			c := startServer(b)
			cli := connect(b, k, c)
			renewals := func() float64 {
				return c.MetricSum("grpc_server_msg_received_total", "grpc_method", "LeaseKeepAlive")
			}
			leases := make(leases, *scale)
			n := float64(len(leases))

			memory := liveMemory()
			share(b, manyCallers, len(leases), func(i int) error {
				granted, err := cli.Grant(ctx, ttl)
				if err == nil {
					leases[i], err = cli.KeepAlive(ctx, granted.ID)
				}
				return err
			})
			leases.awaitCycle(b)

			renewed, m := renewals(), startMeter(b)
			for b.Loop() {
				leases.awaitCycle(b)
			}
			m.reportPerOp()
			m.reportLoad()
			// This is 1 if the cycles were whole, and no renewal was sent twice.
			b.ReportMetric((renewals()-renewed)/n/float64(b.N), "renewals/lease/op")
			b.ReportMetric((liveMemory()-memory)/n, "B/lease")
			runtime.KeepAlive(leases)
		})
	})
}

type leases []<-chan *clientv3.LeaseKeepAliveResponse

// awaitCycle returns when every lease has been renewed once more. It leaves the
// channels empty, so that the next cycle starts where this one ended.
func (ls leases) awaitCycle(b *testing.B) {
	for i, renewals := range ls {
		if _, ok := <-renewals; !ok {
			b.Fatalf("lease %d was lost: this machine may need a longer -ttl", i)
		}
	}
	for _, renewals := range ls {
		for len(renewals) > 0 {
			<-renewals
		}
	}
}
