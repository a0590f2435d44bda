package integration

import (
	"errors"
	"testing"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdx/etcdx/integration/internal/cluster"
	"github.com/etcdx/etcdx/integration/internal/kit"
	"github.com/etcdx/etcdx/integration/internal/subject"
)

// The server ends such a stream after three election timeouts without a leader.
func TestAWatchThatRequiresALeaderIsEndedOnlyByTheServer(t *testing.T) {
	kit.NeedsMembers(t)
	for name, tc := range map[string]struct {
		electionTimeout time.Duration
		ends            bool
	}{
		"short election timeout": {500 * time.Millisecond, true},
		"long election timeout":  {5 * time.Second, false},
	} {
		t.Run(name, func(t *testing.T) {
			if !tc.ends {
				cluster.Long(t)
			}
			t.Parallel()
			c := cluster.Start(t, cluster.Config{Size: 3, ElectionTimeout: tc.electionTimeout})
			watch := subject.Start(t, c.ClientConfig()).Watch(clientv3.WithRequireLeader(t.Context()), "key")
			for _, m := range c.Members {
				m.Isolate()
			}
			if tc.ends {
				if err := expectEnd(t, watch); !errors.Is(err, rpctypes.ErrNoLeader) {
					t.Errorf("got %v, want ErrNoLeader", err)
				}
				return
			}

			time.Sleep(12 * time.Second)
			for _, m := range c.Members {
				m.Rejoin()
			}
			c.Leader()
			put(t, c, "key", "value")
			kit.ExpectEvent(t, watch, "value")
		})
	}
}
