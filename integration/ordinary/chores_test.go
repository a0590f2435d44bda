package ordinary

import (
	"fmt"
	"math/rand/v2"
	"sync"
	"testing"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdx/etcdx/integration/internal/cluster"
	"github.com/etcdx/etcdx/integration/internal/kit"
)

// gap is the time between the two halves of a chore. Each job makes a request in it, most
// leases are due, and none runs out.
const gap = 3 * time.Second

func (s *site) replacePermission(t *testing.T) {
	ctx, end := kit.Bounded(t), clientv3.GetPrefixRangeEnd(userPrefix)
	kit.Check(t, kit.ErrOf(s.Admin().RoleRevokePermission(ctx, user, userPrefix, end)))
	time.Sleep(gap)
	kit.Check(t, kit.ErrOf(s.Admin().RoleGrantPermission(ctx, user, userPrefix, end+"wider", cluster.ReadWrite)))
}

// addRoles is a provisioning script. Each of its steps makes every JWT stale.
func (s *site) addRoles(t *testing.T) {
	for end := time.Now().Add(2 * gap); time.Now().Before(end); {
		kit.Check(t, kit.ErrOf(s.Admin().RoleAdd(kit.Bounded(t), kit.Unique())))
		time.Sleep(30*time.Millisecond + rand.N(220*time.Millisecond))
	}
}

func (s *site) changePassword(t *testing.T) {
	password := "password " + kit.Unique()
	kit.Check(t, kit.ErrOf(s.Admin().UserChangePassword(kit.Bounded(t), user, password)))
	time.Sleep(gap)
	s.password.Store(&password)
}

func (s *site) turnAuthOff(t *testing.T) {
	kit.Check(t, kit.ErrOf(s.Admin().AuthDisable(kit.Bounded(t))))
	time.Sleep(gap)
}

// turnAuthOn follows turnAuthOff, and otherwise changes nothing.
func (s *site) turnAuthOn(t *testing.T) {
	kit.Check(t, kit.ErrOf(s.Admin().AuthEnable(kit.Bounded(t))))
	time.Sleep(gap)
}

// rotateCertificates ends the old connections too, a member at a time.
func (s *site) rotateCertificates(t *testing.T) {
	s.issueServerCert(t)
	s.issueClientCert(t)
	for _, m := range s.Members {
		m.Proxy.Reset()
		time.Sleep(gap / 3)
	}
}

func (s *site) raiseAndClearAlarm(t *testing.T) {
	alarm := &pb.AlarmRequest{Action: pb.AlarmRequest_ACTIVATE, MemberID: s.Members[0].ID, Alarm: pb.AlarmType_NOSPACE}
	kit.Check(t, kit.ErrOf(pb.NewMaintenanceClient(s.Admin().ActiveConnection()).Alarm(kit.Bounded(t), alarm)))
	time.Sleep(gap)
	kit.Check(t, kit.ErrOf(s.Admin().AlarmDisarm(kit.Bounded(t), new(clientv3.AlarmMember))))
}

func (s *site) compact(t *testing.T) {
	now, err := s.Admin().Get(kit.Bounded(t), "any key")
	kit.Check(t, err)
	kit.Check(t, kit.ErrOf(s.Admin().Compact(kit.Bounded(t), now.Header.Revision, clientv3.WithCompactPhysical())))
}

// defragmentFollower draws it out, as a large database would.
func (s *site) defragmentFollower(t *testing.T) {
	m := s.aFollower(t)
	kit.Check(t, m.LockBackend())
	s.pair.witness = witnessReads(t, s.Admin()) // the last may be waiting for m
	time.Sleep(gap)
	m.UnlockBackend()
	s.awaitLeader(t)
}

// addAndRemoveMember has the program use the new member, and list it for a while after it has gone.
func (s *site) addAndRemoveMember(t *testing.T) {
	m, err := s.AddLearner()
	kit.Check(t, err)
	kit.Eventually(t, func() error { return kit.ErrOf(s.Admin().MemberPromote(kit.Bounded(t), m.ID)) })
	s.setEndpoints(append(s.Endpoints(), m.Endpoint())...)
	time.Sleep(gap)

	kit.Check(t, kit.ErrOf(s.Admin().MemberRemove(kit.Bounded(t), m.ID)))
	time.Sleep(gap)
	m.Kill()
	s.setEndpoints(s.Endpoints()...)
}

func (s *site) replaceMember(t *testing.T) { kit.Check(t, s.Replace(s.aFollower(t))) }

func (s *site) restartEach(t *testing.T) {
	for _, m := range s.Members {
		m.Terminate()
		s.awaitLeader(t)
		kit.Check(t, m.Restart())
		s.awaitLeader(t)
	}
}

// overloadLeader gives the leader more to apply than it can in most of a TTL. The work is
// to sort a range for a reply, which only the member that was asked does.
func (s *site) overloadLeader(t *testing.T) {
	const backlog, batches, batchSize, sortsPerTxn = ttl * 9 / 10, 20, 100, 40
	ctx, leader := kit.Within(t, 3*kit.Patience), s.awaitLeader(t).Client()
	for b := range batches {
		var puts []clientv3.Op
		for i := range batchSize {
			puts = append(puts, clientv3.OpPut(fmt.Sprintf("bulk/%d/%d", b, i), fmt.Sprint(rand.Int())))
		}
		kit.Check(t, kit.ErrOf(leader.Txn(ctx).Then(puts...).Commit()))
	}
	ops := []clientv3.Op{clientv3.OpPut("bulk", "")}
	for range sortsPerTxn {
		ops = append(ops, clientv3.OpGet("bulk/", clientv3.WithPrefix(), clientv3.WithLimit(1),
			clientv3.WithSort(clientv3.SortByValue, clientv3.SortDescend)))
	}
	perSecond := 0
	for end := time.Now().Add(time.Second); time.Now().Before(end); perSecond++ {
		kit.Check(t, kit.ErrOf(leader.Txn(ctx).Then(ops...).Commit()))
	}

	s.pair.witness = witnessRenewals(t, leader)
	began := time.Now()
	var sending sync.WaitGroup
	for range perSecond * int(backlog.Seconds()) {
		sending.Go(func() { _, _ = leader.Txn(ctx).Then(ops...).Commit() }) // one that times out is applied all the same
	}
	sending.Wait()
	s.awaitLeader(t)
	t.Logf("the leader took %v to catch up", time.Since(began).Round(time.Second))
}

// overloadOnlyEndpoint has clientv3 renew at the leader, where its leases outlive the backlog.
// Through a follower a renewal waits for the leader to catch up.
func (s *site) overloadOnlyEndpoint(t *testing.T) {
	leader := s.awaitLeader(t)
	s.setEndpoints(leader.Endpoint())
	defer s.setEndpoints(s.Endpoints()...)
	for _, m := range s.Members {
		if m != leader {
			m.Proxy.Reset() // a stream stays on a connection that is no longer listed
		}
	}
	time.Sleep(gap)
	s.overloadLeader(t)
}
