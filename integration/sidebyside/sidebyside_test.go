package sidebyside

import (
	"flag"
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdx/etcdx/integration/internal/cluster"
	"github.com/etcdx/etcdx/integration/internal/kit"
	"github.com/etcdx/etcdx/integration/internal/subject"
)

var (
	duration    = flag.Duration("duration", 0, "start new rounds for this long; the default is one round for each setup")
	seed        = flag.Uint64("seed", 1, "seed of the impairments and the workload")
	election    = flag.Duration("election-timeout", cluster.ElectionTimeout(), "the members' election timeout")
	grpcProxy   = flag.Bool("grpc-proxy", false, "give each side grpc-proxies for its endpoints")
	showFigures = flag.Bool("figures", false, "log every figure, and not only those in which etcdx is worse")
	spinners    = flag.Int("starve", 0, "starve the clients: run on one thread, beside so many goroutines that spin")
)

// patience bounds each wait for something that must happen.
const patience = time.Minute

// shortTokenTTL ends within a round, and outlasts the longest round trip.
const shortTokenTTL = 5 * time.Second

// plays is how often a plan must give a worse figure for the test to fail. The plain clients
// show the noise of single calls, but not the luck of which member a fault finds a client on.
const plays = 3

// A setup is a cluster, and the number of busy clients on each side.
type setup struct {
	members, clients int
	tokens           tokens
	tokenTTL         time.Duration // or zero for etcd's, which outlasts a round
}

type tokens string

const (
	noAuth       tokens = "none"
	simpleTokens tokens = "simple"
	signedTokens tokens = "signed"
)

var setups = []setup{
	{members: 1, clients: 1, tokens: noAuth},
	{members: 3, clients: 1, tokens: noAuth},
	{members: 1, clients: 1, tokens: signedTokens},
	{members: 3, clients: 1, tokens: signedTokens},
	{members: 3, clients: 12, tokens: noAuth},
	{members: 3, clients: 12, tokens: signedTokens},
	{members: 3, clients: 2, tokens: noAuth},
	{members: 3, clients: 2, tokens: simpleTokens, tokenTTL: shortTokenTTL},
	{members: 3, clients: 2, tokens: signedTokens, tokenTTL: shortTokenTTL},
}

func (s setup) auth() bool { return s.tokens != noAuth }

func (s setup) String() string {
	name := fmt.Sprintf("members=%d,clients=%d,tokens=%s", s.members, s.clients, s.tokens)
	if s.tokenTTL > 0 {
		name += fmt.Sprint(",ttl=", s.tokenTTL)
	}
	return name
}

// links returns the number of each client's endpoints.
func (s setup) links() int {
	if *grpcProxy {
		return min(s.members, 2) // enough to move between
	}
	return s.members
}

// With more setups at once, two cores would add noise of their own.
func TestMain(m *testing.M) { kit.Main(m, 5) }

func TestEtcdxKeepsWhatClientv3Keeps(t *testing.T) {
	if *duration == 0 {
		cluster.Long(t)
	}
	kit.SkipBehindProxy(t, "has a flag of its own here")
	for i, setup := range setups {
		t.Run(setup.String(), func(t *testing.T) {
			if *grpcProxy && setup.auth() {
				t.Skip("with auth on, grpc-proxy renews no lease, and one stale token silences any client's watches")
			}
			if *spinners == 0 {
				t.Parallel()
			}
			c := cluster.Start(t, cluster.Config{
				Size: setup.members, ElectionTimeout: *election,
				Auth: setup.auth(), JWT: setup.tokens == signedTokens, TokenTTL: setup.tokenTTL,
			})
			sides := mapTrio(trio[kit.Kind]{newEtcdx, kit.Clientv3, kit.Clientv3}, func(k kit.Kind) *side { return newSide(t, c, setup, k) })
			random := rand.New(rand.NewPCG(*seed, uint64(i)))
			for n, start := uint64(0), time.Now(); n == 0 || time.Since(start) < *duration && !t.Failed(); n++ {
				// The setups are out of step, so that one round of each covers every kind.
				kind := kinds[(*seed+uint64(i)+n)%uint64(len(kinds))]
				p := newPlan(random, kind, setup, slices.Index(c.Members, c.Leader()))
				t.Logf("seed %d, round %d: %v", *seed, n, p)
				judge(t, func() []figure {
					r := &round{t: t, cluster: c, plan: p, prefix: kit.Unique(), tokensExpire: setup.tokenTTL > 0}
					return r.run(sides)
				}, func() { c.MoveLeader(c.Members[p.leader]) })
			}
		})
	}
}

// judge plays a round, and fails the test for each figure that is worse in every one of the plays.
func judge(t *testing.T, play func() []figure, rewind func()) {
	cleared := make(map[string]bool)
	for n := 1; ; n++ {
		var worse []figure
		for _, f := range play() {
			if *showFigures || f.worse() {
				t.Logf("play %d, worse %t: %v", n, f.worse(), f)
			}
			if cleared[f.name] = cleared[f.name] || !f.worse(); !cleared[f.name] {
				worse = append(worse, f)
			}
		}
		if len(worse) == 0 {
			return
		}
		if n == plays {
			for _, f := range worse {
				t.Errorf("etcdx did worse in all %d plays. In the last, %v", plays, f)
			}
			return
		}
		rewind()
	}
}

func newEtcdx(cfg clientv3.Config) (*clientv3.Client, error) { return subject.New(cfg) }
