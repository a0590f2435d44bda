package ordinary

import (
	"testing"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/etcdx/etcdx"
	"github.com/etcdx/etcdx/integration/internal/cluster"
	"github.com/etcdx/etcdx/integration/internal/gateway"
	"github.com/etcdx/etcdx/integration/internal/kit"
)

const (
	// outlast is long enough for a lease to end that is no longer renewed or confirmed.
	outlast = ttl + tick
	// stallTime is long enough for a probe to be sent and become overdue.
	stallTime = 3 * time.Second
)

func TestWorkGoesOnWhenSideCallsGoWrong(t *testing.T) {
	long(t)
	takeMachine(t)
	c := cluster.Start(t, cluster.Config{Size: 3, Auth: true, ElectionTimeout: cluster.Steady})
	sidecars := startSidecars(t, append(c.Followers(), c.Leader())...)
	for _, cell := range cellsOf(allKinds,
		"quorum read/hangs/for good",
		"Status before a backlog/Unknown/once",
		"all but logins/PermissionDenied/for good",
		"login/Unknown/once",
	) {
		t.Run(cell.String(), func(t *testing.T) {
			t.Parallel()
			runCell(t, c.Cluster, sidecars, cell)
		})
	}
	if *full {
		t.Run("watches use up the streams", func(t *testing.T) {
			t.Parallel()
			useUpStreams(t, c.Cluster, sidecars)
		})
	}
}

// runCell takes the leader's sidecar last.
func runCell(t *testing.T, c *cluster.Cluster, sidecars []*gateway.Gateway, cell cell) {
	if cell.kind.backlog {
		sidecars = sidecars[len(sidecars)-1:]
	}
	user := kit.ConfinedUser(t, c)
	theirs, ours := newPath(t, cell, sidecars), newPath(t, cell, sidecars)
	p := startPair(t, c, user.Username, theirs.route(user), ours.route(user))

	// The program's own calls can prove what a side call would have, so the fault comes
	// first to a client that makes none.
	p.rest(true)
	provoke(t, c, user, theirs, ours)
	time.Sleep(outlast)
	p.callAlone(t.Context(), "Put") // before any read can prove a quorum for it
	p.rest(false)
	provoke(t, c, user, theirs, ours)
	time.Sleep(tick)

	p.compare(t, cell.allowance())
	if ours.struck.Load() == 0 {
		p.witness.fail(t, "etcdx made no such call, so the cell has tested nothing")
	}
}

// provoke arms the paths, and gives their clients a reason to make the cell's kind of side call.
func provoke(t *testing.T, c *cluster.Cluster, user clientv3.Config, paths ...*path) {
	t.Helper()
	for _, p := range paths {
		p.arm(t)
	}
	kind := paths[0].cell.kind
	if kind.staleToken { // etcd drops a user's simple tokens when the password is set
		kit.Check(t, kit.ErrOf(c.Admin().UserChangePassword(kit.Bounded(t), user.Username, user.Password)))
	}
	for _, p := range paths {
		if kind.newConnection {
			p.breakConnections()
		}
		if kind.stall {
			p.stall(stallTime)
		}
	}
}

func (c cell) allowance() (a allowance) {
	if c.kind.newConnection {
		a.errors = append(a.errors, brokeInFlight)
	}
	if c.kind.matches(request{method: pb.Auth_Authenticate_FullMethodName}) {
		// With either client, the call that needed the login gets its error.
		a.errors, a.stalls = append(a.errors, c.fault.caused), c.forGood
	}
	a.leases = c.mayEndLeases()
	return a
}

func brokeInFlight(err error) bool {
	return etcdx.MaybeApplied(err) && status.Code(err) == codes.Unavailable
}

// useUpStreams leaves no stream free on any connection, so neither client can make a call.
// What has its stream already must go on.
func useUpStreams(t *testing.T, c *cluster.Cluster, sidecars []*gateway.Gateway) {
	const maxStreams = 24
	user := kit.ConfinedUser(t, c)
	limited := func() clientv3.Config {
		return newPath(t, cell{}, sidecars, grpc.MaxConcurrentStreams(maxStreams)).route(user)
	}
	p := startPair(t, c, user.Username, limited(), limited())

	crowding := kit.Within(t, outlast)
	for _, s := range []*side{p.clientv3, p.etcdx} {
		for range 2 * maxStreams * len(sidecars) {
			go s.cli.Watch(onOwnStream(crowding), s.prefix+"crowd")
		}
	}
	<-crowding.Done()
	if p.etcdx.workers["Put"].workedSince(time.Now().Add(-ttl / 2)) {
		p.witness.fail(t, "calls still found a stream, so the cell has tested nothing")
	}
	p.compare(t, allowance{errors: []func(error) bool{timedOut}})
}

func timedOut(err error) bool { return etcdx.Classify(err) == etcdx.ClassDeadlineExceeded }
