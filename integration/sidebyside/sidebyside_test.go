package sidebyside

import (
	"flag"
	"fmt"
	"log"
	"math/rand/v2"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/goleak"

	"github.com/etcdx/etcdx/integration/internal/cluster"
	"github.com/etcdx/etcdx/integration/internal/proxy"
	"github.com/etcdx/etcdx/integration/internal/subject"
	"github.com/etcdx/etcdx/internal/etcdtest"
)

var (
	duration = flag.Duration("duration", 0, "start new rounds for this long; the default is one round for each setup")
	seed     = flag.Uint64("seed", 1, "seed of the impairments and the workload")
)

// patience bounds each wait for something that must happen.
const patience = time.Minute

var setups = []cluster.Config{
	{Size: 1},
	{Size: 3},
	{Size: 1, Auth: true, JWT: true},
	{Size: 3, Auth: true, JWT: true},
}

func TestMain(m *testing.M) {
	cluster.Main()

	// The setups mostly wait, so all can run at once. The command line overrides this.
	if err := flag.Set("test.parallel", fmt.Sprint(len(setups))); err != nil {
		log.Fatal(err)
	}
	goleak.VerifyTestMain(m)
}

func TestEtcdxKeepsWhatClientv3Keeps(t *testing.T) {
	if *duration == 0 {
		cluster.Long(t)
	}
	if cluster.ThroughGRPCProxy() {
		t.Skip("the test impairs the link to each member")
	}
	for i, setup := range setups {
		t.Run(fmt.Sprintf("endpoints=%d,auth=%t", setup.Size, setup.Auth), func(t *testing.T) {
			t.Parallel()
			c := cluster.Start(t, setup)
			ours, plain := newSide(t, c, newEtcdx), newSide(t, c, clientv3.New)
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

// A side is one of the two clients, with its own link to each member.
type side struct {
	*clientv3.Client
	links []*proxy.Proxy
}

func newSide(t *testing.T, c *cluster.Fixture, newClient func(clientv3.Config) (*clientv3.Client, error)) *side {
	s := new(side)
	cfg := c.ClientConfig()
	for i, m := range c.Members {
		s.links = append(s.links, proxy.Start(t, m.Proxy.Addr()))
		cfg.Endpoints[i] = "http://" + s.links[i].Addr()
	}
	var err error
	s.Client, err = newClient(cfg)
	check(t, err)
	t.Cleanup(func() { _ = s.Close() })
	return s
}

// shape sets the round trip of the side's links, and the bandwidth that they
// share. Zero lifts either.
func (s *side) shape(roundTrip time.Duration, bytesPerSecond int) {
	var shared *proxy.Bottleneck
	if bytesPerSecond > 0 {
		shared = proxy.NewBottleneck(bytesPerSecond)
	}
	for _, link := range s.links {
		link.Delay(roundTrip / 2)
		link.Share(shared)
	}
}

var check = etcdtest.Check
