package watches

import (
	"fmt"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc/metadata"

	"github.com/etcdx/etcdx/integration/internal/cluster"
	"github.com/etcdx/etcdx/integration/internal/kit"
	"github.com/etcdx/etcdx/integration/internal/subject"
)

func TestWatchesThatTakeEveryStreamOfAConnectionStayWhereTheyAre(t *testing.T) {
	cluster.Long(t)
	kit.SkipBehindProxy(t, "has a limit of its own")
	t.Parallel()
	const limit = 100
	c := cluster.Start(t, cluster.Config{Size: 2, ElectionTimeout: 3 * time.Second, Flags: []string{fmt.Sprint("--max-concurrent-streams=", limit)}})
	streams := kit.CountRequests(t, "Watch", c.Members...)
	cli := subject.Start(t, kit.Through(c.ClientConfig(), c.Members[0]))
	var watches []clientv3.WatchChan
	for i := range limit {
		watches = append(watches, cli.Watch(metadata.AppendToOutgoingContext(t.Context(), "tenant", fmt.Sprint(i)), "key"))
	}
	cli.SetEndpoints(c.Endpoints()...)
	time.Sleep(10 * time.Second)
	kit.Check(t, kit.ErrOf(c.Admin().Put(kit.Bounded(t), "key", "v")))
	for _, ch := range watches {
		kit.ExpectEvent(t, ch, "v")
	}
	if n := streams.Total(); n != limit {
		t.Errorf("%d watches took %d streams", limit, n)
	}
}
