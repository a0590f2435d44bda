package watches

import (
	"errors"
	"fmt"
	"testing"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdx/etcdx/integration/internal/cluster"
	"github.com/etcdx/etcdx/integration/internal/kit"
	"github.com/etcdx/etcdx/integration/internal/subject"
	"github.com/etcdx/etcdx/internal/compat"
)

// fleetSize is enough clients to meet the races within a proxy.
const fleetSize = 30

func through(c *cluster.Fixture, endpoints ...string) clientv3.Config {
	cfg := c.ClientConfig()
	cfg.Endpoints = endpoints
	return cfg
}

// watchQuietly starts a fleet of clients, each with a watch on the key "quiet".
func watchQuietly(t *testing.T, cfg clientv3.Config) (clients []*clientv3.Client, watches []clientv3.WatchChan) {
	t.Helper()
	for range fleetSize {
		cli := subject.Start(t, cfg)
		clients, watches = append(clients, cli), append(watches, kit.Watch(t, cli, "quiet"))
	}
	return clients, watches
}

// compactPast compacts what a quiet watch would resume from, and returns the oldest
// revision that is left.
func compactPast(t *testing.T, c *cluster.Fixture) (revision int64) {
	t.Helper()
	for range 11 {
		revision = kit.Put(t, c, "other", "")
	}
	_, err := c.Admin().Compact(kit.Bounded(t), revision)
	kit.Check(t, err)
	return revision
}

// A watch at a compacted revision leaves a dead broadcast in grpc-proxy, which later
// watches of any client join.
func TestAMoveBetweenGRPCProxiesSilencesNoWatch(t *testing.T) {
	t.Parallel()
	c := cluster.Start(t, cluster.Config{})
	first, second := c.StartGRPCProxy(), c.StartGRPCProxy()
	cfg := through(c, first.Endpoint())
	streams := kit.CountCalls(&cfg)
	clients, watches := watchQuietly(t, cfg)
	kit.Put(t, c, "quiet", "before")
	expectAllWithin(t, kit.Patience, watches, "before")
	for _, cli := range clients {
		cli.SetEndpoints(first.Endpoint(), second.Endpoint())
	}
	compactPast(t, c)

	first.Proxy.Pause()
	kit.Eventually(t, func() error {
		if n := streams.Of(compat.MethodWatch) - fleetSize; n < fleetSize {
			return fmt.Errorf("only %d clients have tried to move", n)
		}
		return nil
	})
	time.Sleep(time.Second) // in which the second proxy would confirm them
	first.Proxy.Resume()
	bystander := kit.Watch(t, kit.Clientv3.Start(t, through(c, second.Endpoint())), "quiet")

	// A watch that has had an event can move, and must hear the next one too.
	for _, value := range []string{"after", "later"} {
		kit.Put(t, c, "quiet", value)
		expectAllWithin(t, kit.Patience, append(watches, bystander), value)
		time.Sleep(2 * time.Second)
	}
}

func TestAResumeThroughGRPCProxyAtACompactedRevisionEndsAsCompacted(t *testing.T) {
	kit.WithAndWithoutAuth(t, cluster.Config{}, func(t *testing.T, c *cluster.Fixture) {
		front := c.StartGRPCProxy()
		_, watches := watchQuietly(t, through(c, front.Endpoint()))
		kit.Put(t, c, "quiet", "before")
		expectAllWithin(t, kit.Patience, watches, "before")
		oldest := compactPast(t, c)
		kit.Put(t, c, "other", "")

		front.Proxy.Reset()
		for _, watch := range watches {
			resp := kit.Receive(t, watch)
			if !errors.Is(resp.Err(), rpctypes.ErrCompacted) || resp.CompactRevision != oldest {
				t.Fatalf("got %+v with %v, want a compaction at %d", resp, resp.Err(), oldest)
			}
		}
		bystander := kit.Watch(t, kit.Clientv3.Start(t, through(c, front.Endpoint())), "quiet")
		kit.Put(t, c, "quiet", "after")
		kit.ExpectEvent(t, bystander, "after")
	})
}

// grpc-proxy serves all watches from one stream to etcd, which keeps the token that it
// opened with, and it drops etcd's refusals. So a login would only lead to silence.
func TestANewWatchThroughGRPCProxyIsAnsweredOnceAuthIsOn(t *testing.T) {
	t.Parallel()
	c := cluster.Start(t, cluster.Config{})
	cfg := c.AddUser("user", "password", "key", cluster.Read)
	cfg.Endpoints = []string{c.StartGRPCProxy().Endpoint()}
	cli := subject.Start(t, cfg)
	running := kit.Watch(t, cli, "key/running")
	c.EnableAuth()

	if err := kit.ExpectEnd(t, cli.Watch(kit.Bounded(t), "key/new")); !errors.Is(err, rpctypes.ErrUserEmpty) {
		t.Errorf("got %v, want the refusal", err)
	}
	kit.Put(t, c, "key/running", "value")
	kit.ExpectEvent(t, running, "value")
}

// A progress reply moves a quiet watch on only once its member's version is known, and
// nginx gives the question for that to any member.
func TestQuietWatchesBehindNginxOutliveACompaction(t *testing.T) {
	cluster.Long(t)
	t.Parallel()
	c := cluster.Start(t, cluster.Config{Size: 3})
	if !c.AtLeast(3, 5, 8) {
		t.Skip("this server's progress replies can overtake events")
	}
	front := c.StartNginx()
	_, watches := watchQuietly(t, through(c, front.Endpoint()))
	compactPast(t, c)
	time.Sleep(12 * time.Second) // a little over the lag that is promised

	front.Proxy.Reset()
	kit.Put(t, c, "quiet", "value")
	expectAllWithin(t, kit.Patience, watches, "value")
}
