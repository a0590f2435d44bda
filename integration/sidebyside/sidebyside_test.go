package sidebyside

import (
	"flag"
	"fmt"
	"math/rand/v2"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdx/etcdx/integration/internal/cluster"
	"github.com/etcdx/etcdx/integration/internal/kit"
	"github.com/etcdx/etcdx/integration/internal/subject"
)

var (
	duration  = flag.Duration("duration", 0, "start new rounds for this long; the default is one round for each setup")
	seed      = flag.Uint64("seed", 1, "seed of the impairments and the workload")
	election  = flag.Duration("election-timeout", cluster.ElectionTimeout(), "the members' election timeout")
	grpcProxy = flag.Bool("grpc-proxy", false, "give each side grpc-proxies for its endpoints")
	spinners  = flag.Int("starve", 0, "starve the clients: run on one thread, beside so many goroutines that spin")
)

// patience bounds each wait for something that must happen.
const patience = time.Minute

// A setup is a cluster, and the number of clients on each side.
type setup struct {
	members, clients int
	auth             bool
}

var setups = []setup{
	{members: 1, clients: 1},
	{members: 3, clients: 1},
	{members: 1, clients: 1, auth: true},
	{members: 3, clients: 1, auth: true},
	{members: 3, clients: 12},
	{members: 3, clients: 12, auth: true},
}

// links returns the number of each client's endpoints.
func (s setup) links() int {
	if *grpcProxy {
		return min(s.members, 2) // enough to move between
	}
	return s.members
}

func TestMain(m *testing.M) { kit.Main(m, len(setups)) }

func TestEtcdxKeepsWhatClientv3Keeps(t *testing.T) {
	if *duration == 0 {
		cluster.Long(t)
	}
	kit.SkipBehindProxy(t, "has a flag of its own here")
	for i, setup := range setups {
		t.Run(fmt.Sprintf("members=%d,clients=%d,auth=%t", setup.members, setup.clients, setup.auth), func(t *testing.T) {
			if *grpcProxy && setup.auth {
				t.Skip("with auth on, grpc-proxy renews no lease, and one stale token silences any client's watches")
			}
			if *spinners == 0 {
				t.Parallel()
			}
			c := cluster.Start(t, cluster.Config{Size: setup.members, Auth: setup.auth, JWT: setup.auth, ElectionTimeout: *election})
			ours, plain := newSide(t, c, setup, newEtcdx), newSide(t, c, setup, kit.Clientv3)
			random := rand.New(rand.NewPCG(*seed, uint64(i)))
			for n, start := uint64(0), time.Now(); n == 0 || time.Since(start) < *duration && !t.Failed(); n++ {
				// The setups are out of step, so that one round of each covers every kind.
				kind := kinds[(*seed+uint64(i)+n)%uint64(len(kinds))]
				p := newPlan(random, kind, setup)
				t.Logf("seed %d, round %d: %v", *seed, n, p)
				r := &round{t: t, cluster: c, plan: p, prefix: fmt.Sprintf("%d/", n)}
				r.run(ours, plain)
			}
		})
	}
}

func newEtcdx(cfg clientv3.Config) (*clientv3.Client, error) { return subject.New(cfg) }
