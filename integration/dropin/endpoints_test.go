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
	"github.com/etcdx/etcdx/integration/internal/proxy"
	"github.com/etcdx/etcdx/integration/internal/subject"
)

// servedBy returns the IDs of the members that answer a run of reads.
func servedBy(t *testing.T, cli *clientv3.Client) (map[uint64]bool, error) {
	served := make(map[uint64]bool)
	for range 12 {
		resp, err := cli.Get(within(t, ample), "k")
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
	cluster.Eventually(t, ample, func() error {
		if got, err := servedBy(t, cli); !maps.Equal(got, want) {
			return fmt.Errorf("served by %v, want %v (error: %w)", got, want, err)
		}
		return nil
	})
}

func TestSetEndpointsMovesTheClient(t *testing.T) {
	t.Parallel()
	c := trio.get(t)
	cfg := memberConfig(c)
	all := cfg.Endpoints
	cfg.Endpoints = all[:1]
	cli := subject.Start(t, cfg)
	awaitServedBy(t, cli, c.Members[0])

	cli.SetEndpoints(all[1:]...)
	awaitServedBy(t, cli, c.Members[1:]...)
	checkWorks(t, cli)
	if got := cli.Endpoints(); !slices.Equal(got, all[1:]) {
		t.Errorf("the endpoints are %v", got)
	}
}

func TestADeadlineNamesTheEndpointsThatWereSetLast(t *testing.T) {
	t.Parallel()
	cfg := single.get(t).ClientConfig()
	cli := subject.Start(t, cfg)
	next := []string{"http://etcd.invalid:2379", "http://" + proxy.ClosedPort(t)}
	cli.SetEndpoints(next...)
	checkLines(t, errOf(cli.Get(within(t, brief), "k")), next, "cannot look up", "connection refused")
}

func TestSyncLearnsTheOtherMembers(t *testing.T) {
	t.Parallel()
	c := trio.get(t)
	cfg := memberConfig(c) // grpc-proxy lists only itself
	cfg.Endpoints = cfg.Endpoints[:1]
	cli := subject.Start(t, cfg)
	check(t, cli.Sync(within(t, ample)))
	awaitServedBy(t, cli, c.Members...)
}

func TestAutoSyncLearnsTheOtherMembers(t *testing.T) {
	t.Parallel()
	c := trio.get(t)
	cfg := memberConfig(c) // grpc-proxy lists only itself
	cfg.Endpoints, cfg.AutoSyncInterval = []string{c.Members[0].DirectEndpoint()}, 50*time.Millisecond
	cli := subject.Start(t, cfg)
	awaitServedBy(t, cli, c.Members...)
	got, want := slices.Sorted(slices.Values(cli.Endpoints())), slices.Sorted(slices.Values(memberConfig(c).Endpoints))
	if !slices.Equal(got, want) {
		t.Errorf("the endpoints are %v, want %v", got, want)
	}
}

func TestDialReachesOneMemberAndLeavesTheClientAlone(t *testing.T) {
	t.Parallel()
	c := trio.get(t)
	cfg := memberConfig(c)
	cfg.Endpoints = cfg.Endpoints[:1]
	cli := subject.Start(t, cfg)
	checkReachesMember := func(conn *grpc.ClientConn, m *cluster.Member) {
		resp, err := pb.NewMaintenanceClient(conn).Status(within(t, ample), &pb.StatusRequest{})
		if err != nil || resp.Header.MemberId != m.ID {
			t.Errorf("want an answer from %v, got %v, %v", m, resp, err)
		}
	}

	conn, err := cli.Dial(c.Members[2].Endpoint())
	check(t, err)
	checkReachesMember(conn, c.Members[2])
	checkReachesMember(cli.ActiveConnection(), c.Members[0])
	check(t, conn.Close())
	checkWorks(t, cli)
}

// unixSocketTo returns the path of a socket that leads to url.
func unixSocketTo(t *testing.T, url string) string {
	dir, err := os.MkdirTemp("", "etcdx") // t.TempDir is too long for a socket
	check(t, err)
	t.Cleanup(func() { _ = os.RemoveAll(dir) })
	path := filepath.Join(dir, "localhost") // TLS checks the certificate against the file's name
	l, err := net.Listen("unix", path)
	check(t, err)
	t.Cleanup(func() { _ = l.Close() })

	pipe := func(to, from net.Conn) {
		_, _ = io.Copy(to, from)
		_ = to.Close()
	}
	go func() {
		for client, err := l.Accept(); err == nil; client, err = l.Accept() {
			server, err := net.Dial("tcp", hostPort(url))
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
	for scheme, c := range map[string]*sharedCluster{"unix://": &single, "unix:": &single, "unixs://": &secured} {
		cfg := c.get(t).ClientConfig()
		cfg.Endpoints = []string{scheme + unixSocketTo(t, cfg.Endpoints[0])}
		cli := subject.Start(t, cfg)
		checkWorks(t, cli)
		check(t, errOf(cli.Status(within(t, ample), cfg.Endpoints[0])))
	}
}
