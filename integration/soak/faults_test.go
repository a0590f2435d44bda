package soak

import (
	"errors"
	"testing"
	"time"

	"github.com/etcdx/etcdx/integration/internal/cluster"
	"github.com/etcdx/etcdx/integration/internal/proxy"
)

// injectFaults causes each fault in random order, one at a time, and returns
// their number. The sleeps here are how long a fault lasts.
func (r *round) injectFaults() int {
	faults := []func(){
		r.onMember("kill", (*cluster.Member).Kill, func(m *cluster.Member) { r.cluster.Restart(m) }),
		r.onMember("freeze", (*cluster.Member).Freeze, (*cluster.Member).Thaw),
		r.onMember("isolate", (*cluster.Member).Isolate, (*cluster.Member).Rejoin),
		r.onMember("hang the disk of", r.hangDisk, (*cluster.Member).ReleaseDisk),
		r.onMember("lock the backend of", r.cluster.LockBackend, (*cluster.Member).UnlockBackend),
	}
	faults = append(faults, faults...)
	faults = append(faults, r.reset, r.reset, r.reset, r.darken)
	faults = append(faults, func() { r.cutOffHolder(r.lock.ambush) }, func() { r.cutOffHolder(r.recipeLock.ambush) })
	r.random.Shuffle(len(faults), func(i, j int) { faults[i], faults[j] = faults[j], faults[i] })

	for _, fault := range faults {
		time.Sleep(between(r.random, 200*time.Millisecond, 600*time.Millisecond))
		fault()
	}
	return len(faults)
}

func (r *round) logFault(fault, victim string) {
	r.t.Helper()
	r.t.Logf("%5.1fs %s %s", time.Since(r.start).Seconds(), fault, victim)
}

// onMember returns a fault that hits the leader and a follower by turns. It may
// end before the others have noticed it, or long after.
func (r *round) onMember(name string, cause, mend func(*cluster.Member)) func() {
	hitLeader := r.random.IntN(2) == 0
	return func() {
		m, role := r.cluster.Followers()[r.random.IntN(2)], "follower "
		if hitLeader = !hitLeader; hitLeader {
			m, role = r.cluster.Leader(), "leader "
		}
		r.logFault(name, role+m.Name)
		cause(m)
		time.Sleep(between(r.random, 300*time.Millisecond, *electionTimeout*3))
		mend(m)
		r.cluster.Leader()
	}
}

// hangDisk does nothing where strace cannot run, so that the other faults still do.
func (r *round) hangDisk(m *cluster.Member) {
	if err := m.HangDisk(); errors.Is(err, errors.ErrUnsupported) {
		r.t.Run("a disk hangs", func(t *testing.T) { t.Skip(err) })
	} else if err != nil {
		r.t.Fatal(err)
	}
}

// reset breaks all connections. It slows them first, so that it strikes when
// writes have been applied and their replies are on the way.
func (r *round) reset() {
	const oneWay = 150 * time.Millisecond
	r.logFault("reset", "all connections")
	for _, cli := range r.clients {
		cli.eachLink(func(link *proxy.Proxy) { link.Delay(oneWay) })
	}
	time.Sleep(2 * oneWay)
	for _, cli := range r.clients {
		cli.eachLink(func(link *proxy.Proxy) {
			link.Reset()
			link.Delay(0)
		})
	}
}

// darken silences one connection of each client. Nothing mends it: the client
// has to leave or replace it.
func (r *round) darken() {
	r.logFault("darken", "one connection of each client")
	for _, cli := range r.clients {
		cli.links[r.random.IntN(len(cli.links))].Darken()
	}
	time.Sleep(time.Second)
}

// cutOffHolder silences a lock's next holder until its lease has run out, so
// that the lock passes on without its consent.
func (r *round) cutOffHolder(ambush chan<- func(*client)) {
	caught := make(chan *client, 1)
	select {
	case ambush <- func(cli *client) {
		cli.eachLink((*proxy.Proxy).Pause)
		caught <- cli
	}:
	case <-time.After(patience):
		r.t.Fatalf("nobody took the lock in %v\n%s", patience, goroutineDump())
	}
	cli := <-caught
	r.logFault("cut off", cli.name)
	time.Sleep(grantedTTL() + time.Second)
	cli.eachLink((*proxy.Proxy).Resume)
}
