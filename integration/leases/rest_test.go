package leases

import (
	"sync/atomic"
	"testing"
	"time"

	"github.com/etcdx/etcdx/integration/internal/cluster"
	"github.com/etcdx/etcdx/integration/internal/subject"
)

func TestALeaseAtRestReliesOnTheProbesReads(t *testing.T) {
	long(t)
	const ttl = 10
	c := startServer(t, cluster.Config{})
	var own atomic.Int64
	h := hold(t, subject.Start(t, limitReads(c.ClientConfig(), func() bool { own.Add(1); return false })), ttl)
	c.expectKept(t, 2*seconds(ttl), h)
	// It has been renewed seven times. A probe that is late on a busy machine costs a read.
	if n := own.Load(); n > 3 {
		c.fatalUnlessStalled(t, 400*time.Millisecond, "the lease made %d reads of its own", n)
	}
}
