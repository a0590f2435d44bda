package watches

import (
	"errors"
	"strings"
	"testing"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdx/etcdx"
	"github.com/etcdx/etcdx/integration/internal/cluster"
	"github.com/etcdx/etcdx/integration/internal/kit"
	"github.com/etcdx/etcdx/integration/internal/proxy"
	"github.com/etcdx/etcdx/integration/internal/subject"
)

// rollbackNoticed is how soon a rollback ends a watch, and so how long a test must
// wait to see that there is no false alarm.
const rollbackNoticed = 10 * time.Second

func expectClusterChanged(t *testing.T, watch clientv3.WatchChan, cause string) {
	t.Helper()
	began := time.Now()
	err := kit.ExpectEnd(t, watch)
	if etcdx.Classify(err) != etcdx.ClassClusterChanged || !errors.Is(err, etcdx.ErrClusterChanged) ||
		!strings.Contains(err.Error(), cause) || !strings.Contains(err.Error(), "list again") {
		t.Errorf("got %v, want ErrClusterChanged with %q", err, cause)
	}
	t.Logf("after %v: %v", time.Since(began), err)
}

// watchPast returns a watch that has delivered some more revisions.
func watchPast(t *testing.T, c *cluster.Fixture, cli *clientv3.Client) clientv3.WatchChan {
	t.Helper()
	watch := cli.Watch(t.Context(), "key")
	for range 5 {
		kit.Put(t, c, "key", "before")
		kit.ExpectEvent(t, watch, "before")
	}
	return watch
}

func TestARestoreEndsTheWatchesThatWerePastIt(t *testing.T) {
	t.Parallel()
	for name, backUp := range map[string]func(*testing.T, *cluster.Fixture) (restore func()){
		"folders": func(_ *testing.T, c *cluster.Fixture) func() {
			path := c.CopyFolders()
			return func() { c.RestoreFolders(path) }
		},
		"snapshot": func(_ *testing.T, c *cluster.Fixture) func() {
			path := c.SaveSnapshot()
			return func() { c.RestoreSnapshot(path, 0) }
		},
	} {
		t.Run(name, func(t *testing.T) {
			if name == "snapshot" {
				cluster.Long(t)
			}
			kit.WithAndWithoutAuth(t, cluster.Config{}, func(t *testing.T, c *cluster.Fixture) {
				restore := backUp(t, c)
				cli := subject.Start(t, c.ClientConfig())
				watch, future := watchPast(t, c, cli), cli.Watch(t.Context(), "key", clientv3.WithRev(1000))
				restore()
				expectClusterChanged(t, watch, "rolled back")
				if c.ClientConfig().Username != "" && cluster.ThroughGRPCProxy() {
					return // the proxy goes on watching with a token from before the restore
				}

				again := cli.Watch(kit.Bounded(t), "key")
				kit.Put(t, c, "key", "after")
				kit.ExpectEvent(t, again, "after")
				select {
				case resp := <-future:
					t.Errorf("the watch at a future revision got %+v, %v", resp, resp.Err())
				default:
				}
			})
		})
	}
}

func TestARebuiltClusterEndsTheWatchesOfTheOld(t *testing.T) {
	kit.NeedsMembers(t)
	kit.WithAndWithoutAuth(t, cluster.Config{}, func(t *testing.T, c *cluster.Fixture) {
		cli := subject.Start(t, c.ClientConfig())
		watch := watchPast(t, c, cli)
		c.Rebuild()
		expectClusterChanged(t, watch, "now lead to cluster")

		again := cli.Watch(kit.Bounded(t), "key")
		_, err := cli.Put(kit.Bounded(t), "key", "after")
		kit.Check(t, err)
		kit.ExpectEvent(t, again, "after")
	})
}

func TestARestoreWithABumpedRevisionEndsAWatchAsCompacted(t *testing.T) {
	kit.NeedsMembers(t)
	cluster.Long(t)
	kit.WithAndWithoutAuth(t, cluster.Config{}, func(t *testing.T, c *cluster.Fixture) {
		path := c.SaveSnapshot()
		watch := watchPast(t, c, subject.Start(t, c.ClientConfig()))
		c.RestoreSnapshot(path, 1000)
		if err := kit.ExpectEnd(t, watch); !errors.Is(err, rpctypes.ErrCompacted) {
			t.Errorf("got %v, want ErrCompacted", err)
		}
	})
}

func TestWhatOnlyLooksLikeARollbackEndsNoWatch(t *testing.T) {
	kit.NeedsMembers(t)
	cluster.Long(t)
	kit.WithAndWithoutAuth(t, cluster.Config{Size: 3}, func(t *testing.T, c *cluster.Fixture) {
		followers := c.Followers()
		lagging, replaced := followers[0], followers[1]
		onReplaced, _ := kit.StartOn(t, c, replaced, c.ClientConfig())
		watches := []clientv3.WatchChan{onReplaced.Watch(t.Context(), "last")}
		cfg := c.ClientConfig()
		cfg.Endpoints = []string{c.StartGRPCProxy().Endpoint()}
		proxied := subject.Start(t, cfg)
		for range 2 { // the proxy itself confirms the second, with the revision asked for
			watches = append(watches, proxied.Watch(t.Context(), "last", clientv3.WithRev(7)))
		}
		c.Replace(replaced)

		// This client's only member is then behind what its watch has delivered.
		moved, _ := kit.StartOn(t, c, replaced, c.ClientConfig())
		watches = append(watches, moved.Watch(t.Context(), "last"))
		c.MoveLeader(replaced)
		lagging.Isolate()
		busy := watchPast(t, c, moved)
		moved.SetEndpoints(lagging.Endpoint())
		kit.EachFront(c, (*proxy.Proxy).Reset)
		time.Sleep(rollbackNoticed)

		lagging.Rejoin()
		c.Leader()
		kit.Put(t, c, "last", "value")
		expectAllWithin(t, kit.Patience, watches, "value")
		kit.Put(t, c, "key", "after")
		kit.ExpectEvent(t, busy, "after")
	})
}
