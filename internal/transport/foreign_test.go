package transport

import (
	"errors"
	"testing"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdx/etcdx/internal/etcdtest"
)

// foreignWatch opens a stream as clientv3's watcher does, which cannot run on a fake clock.
func foreignWatch(t *testing.T, cli *clientv3.Client) pb.Watch_WatchClient {
	t.Helper()
	s, err := pb.NewWatchClient(cli.ActiveConnection()).Watch(t.Context())
	etcdtest.Check(t, err)
	etcdtest.Check(t, s.Send(&pb.WatchRequest{RequestUnion: &pb.WatchRequest_CreateRequest{CreateRequest: new(pb.WatchCreateRequest)}}))
	return s
}

func TestAWatchOfClientv3sIsEndedOnlyOnceItsMemberHasStayedBad(t *testing.T) {
	withRig(t, "ab", func(r *rig) {
		r.cli.SetEndpoints("a")
		r.use()
		s := foreignWatch(r.t, r.cli)
		_, err := s.Recv()
		etcdtest.Check(r.t, err)
		news := make(chan error, 1)
		go func() { news <- s.RecvMsg(new(pb.WatchResponse)) }()
		r.cli.SetEndpoints("a", "b")
		time.Sleep(time.Second)

		r.set("a", stick)
		r.expectNews(news, cutWatchAfter, nil)
		r.expectNews(news, 10*time.Second, errMoved)
	})
}

func TestClientv3ReopensAWatchAFewTimesIfItsNewTokenIsRefused(t *testing.T) {
	etcdtest.OnFakeClock(t, func(t *testing.T) {
		g := etcdtest.StartGuard(t)
		c := New(g.Config(), Options{HealthInterval: time.Second}, quiet{})
		cli, err := c.Start(t.Context(), func(cli *clientv3.Client) { cli.Auth = c.Auth(cli.Auth) })
		etcdtest.Check(t, err)
		defer func() { _ = cli.Close() }()
		g.Set(func(rules *etcdtest.GuardRules) { rules.Lags = true })

		for range maxNewTokenRefusals {
			if _, err := foreignWatch(t, cli).Recv(); !errors.Is(err, errTokenTooNew) {
				t.Fatalf("got %v", err)
			}
		}
		if resp, err := foreignWatch(t, cli).Recv(); err != nil || !resp.Canceled {
			t.Errorf("in the end got %v and %v, want the refusal", resp, err)
		}
	})
}
