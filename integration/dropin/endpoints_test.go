package dropin

import (
	"fmt"
	"io"
	"maps"
	"net"
	"os"
	"path/filepath"
	"slices"
	"testing"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"

	"github.com/etcdx/etcdx/integration/internal/cluster"
	"github.com/etcdx/etcdx/integration/internal/kit"
	"github.com/etcdx/etcdx/integration/internal/proxy"
	"github.com/etcdx/etcdx/integration/internal/subject"
)

// servedBy returns the IDs of the members that answer a run of reads.
func servedBy(t *testing.T, cli *clientv3.Client) (map[uint64]bool, error) {
	served := make(map[uint64]bool)
	for range 12 {
		resp, err := cli.Get(kit.Bounded(t), "k")
		if err != nil {
			return nil, err
		}
		served[resp.Header.MemberId] = true
	}
	return served, nil
}

func awaitServedBy(t *testing.T, cli *clientv3.Client, members ...*cluster.Member) {
	t.Helper()
	want := make(map[uint64]bool)
	for _, m := range members {
		want[m.ID] = true
	}
	kit.Eventually(t, func() error {
		if got, err := servedBy(t, cli); !maps.Equal(got, want) {
			return fmt.Errorf("served by %v, want %v (error: %w)", got, want, err)
		}
		return nil
	})
}

func TestSetEndpointsMovesTheClient(t *testing.T) {
	t.Parallel()
	c := trio.Get(t)
	cfg := kit.Through(c.ClientConfig(), c.Members...)
	all := cfg.Endpoints
	cfg.Endpoints = all[:1]
	cli := subject.Start(t, cfg)
	awaitServedBy(t, cli, c.Members[0])

	cli.SetEndpoints(all[1:]...)
	awaitServedBy(t, cli, c.Members[1:]...)
	kit.CheckWorks(t, cli)
	if got := cli.Endpoints(); !slices.Equal(got, all[1:]) {
		t.Errorf("the endpoints are %v", got)
	}
}

func TestADeadlineNamesTheEndpointsThatWereSetLast(t *testing.T) {
	t.Parallel()
	cfg := single.Get(t).ClientConfig()
	cli := subject.Start(t, cfg)
	next := []string{"http://etcd.invalid:2379", "http://" + proxy.ClosedPort(t)}
	cli.SetEndpoints(next...)
	checkLines(t, kit.ErrOf(cli.Get(kit.Within(t, kit.Brief), "k")), next, "cannot look up", "connection refused")
}

func TestSyncLearnsTheOtherMembers(t *testing.T) {
	t.Parallel()
	c := trio.Get(t)
	cfg := kit.Through(c.ClientConfig(), c.Members...) // grpc-proxy lists only itself
	cfg.Endpoints = cfg.Endpoints[:1]
	cli := subject.Start(t, cfg)
	kit.Check(t, cli.Sync(kit.Bounded(t)))
	awaitServedBy(t, cli, c.Members...)
}

func TestAutoSyncLearnsTheOtherMembers(t *testing.T) {
	t.Parallel()
	c := trio.Get(t)
	cfg := kit.Through(c.ClientConfig(), c.Members...) // grpc-proxy lists only itself
	cfg.Endpoints, cfg.AutoSyncInterval = []string{c.Members[0].DirectEndpoint()}, 50*time.Millisecond
	cli := subject.Start(t, cfg)
	want := slices.Sorted(slices.Values(kit.Through(c.ClientConfig(), c.Members...).Endpoints))
	kit.Eventually(t, func() error {
		if got := slices.Sorted(slices.Values(cli.Endpoints())); !slices.Equal(got, want) {
			return fmt.Errorf("the endpoints are %v, want %v", got, want)
		}
		return nil
	})
	awaitServedBy(t, cli, c.Members...)
}

func TestDialReachesOneMemberAndLeavesTheClientAlone(t *testing.T) {
	t.Parallel()
	c := trio.Get(t)
	cfg := kit.Through(c.ClientConfig(), c.Members...)
	cfg.Endpoints = cfg.Endpoints[:1]
	cli := subject.Start(t, cfg)
	checkReachesMember := func(conn *grpc.ClientConn, m *cluster.Member) {
		resp, err := pb.NewMaintenanceClient(conn).Status(kit.Bounded(t), &pb.StatusRequest{})
		if err != nil || resp.Header.MemberId != m.ID {
			t.Errorf("want an answer from %v, got %v, %v", m, resp, err)
		}
	}

	conn, err := cli.Dial(c.Members[2].Endpoint())
	kit.Check(t, err)
	checkReachesMember(conn, c.Members[2])
	checkReachesMember(cli.ActiveConnection(), c.Members[0])
	kit.Check(t, conn.Close())
	kit.CheckWorks(t, cli)
}

// unixSocketTo returns the path of a socket that leads to url.
func unixSocketTo(t *testing.T, url string) string {
	dir, err := os.MkdirTemp("", "etcdx") // t.TempDir is too long for a socket
	kit.Check(t, err)
	t.Cleanup(func() { _ = os.RemoveAll(dir) })
	path := filepath.Join(dir, "localhost") // TLS checks the certificate against the file's name
	l, err := net.Listen("unix", path)
	kit.Check(t, err)
	t.Cleanup(func() { _ = l.Close() })

	pipe := func(to, from net.Conn) {
		_, _ = io.Copy(to, from)
		_ = to.Close()
	}
	go func() {
		for client, err := l.Accept(); err == nil; client, err = l.Accept() {
			server, err := net.Dial("tcp", kit.HostPort(url))
			if err != nil {
				_ = client.Close()
				continue
			}
			go pipe(server, client)
			go pipe(client, server)
		}
	}()
	return path
}

func TestUnixSocketsWork(t *testing.T) {
	t.Parallel()
	for scheme, c := range map[string]*kit.Shared{"unix://": &single, "unix:": &single, "unixs://": &secured} {
		cfg := c.Get(t).ClientConfig()
		cfg.Endpoints = []string{scheme + unixSocketTo(t, cfg.Endpoints[0])}
		cli := subject.Start(t, cfg)
		kit.CheckWorks(t, cli)
		kit.Check(t, kit.ErrOf(cli.Status(kit.Bounded(t), cfg.Endpoints[0])))
	}
}
