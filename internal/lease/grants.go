package lease

import (
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdx/etcdx/internal/retry"
)

// recentGrants is how many Grants are remembered at least, and half of the most.
const recentGrants = 1024

// grants holds the latest Grants that no KeepAlive has taken up. Many programs grant a
// lease for each key, and never keep one alive. The zero value is empty.
type grants struct {
	newer, older map[clientv3.LeaseID]ack // no ID is in both
	// All the Grants that have been forgotten run out between these times, which are zero
	// if there is none.
	firstDue, lastDue time.Time
}

func (g *grants) add(id clientv3.LeaseID, a ack) {
	if g.newer == nil || len(g.newer) >= recentGrants {
		for _, old := range g.older {
			due := old.expiry(old.sent)
			g.firstDue, g.lastDue = retry.Earliest(g.firstDue, due), retry.Latest(g.lastDue, due)
		}
		g.newer, g.older = make(map[clientv3.LeaseID]ack), g.newer
	}
	delete(g.older, id)
	g.newer[id] = a
}

func (g *grants) find(id clientv3.LeaseID) (a ack, found bool) {
	if a, found = g.newer[id]; !found {
		a, found = g.older[id]
	}
	return a, found
}

func (g *grants) remove(id clientv3.LeaseID) {
	delete(g.newer, id)
	delete(g.older, id)
}

// forgotOneDueWithin reports whether a forgotten Grant may run out within wait, or may
// have done so lately.
func (g *grants) forgotOneDueWithin(now time.Time, wait time.Duration) bool {
	return now.Add(wait).After(g.firstDue) && now.Before(g.lastDue.Add(expiredRetention))
}
