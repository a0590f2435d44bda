package recipe_test

import (
	"context"
	"fmt"
	"strings"
	"testing"

	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"

	"github.com/etcdx/etcdx/integration/internal/cluster"
	"github.com/etcdx/etcdx/integration/internal/kit"
	"github.com/etcdx/etcdx/recipe"
)

func (e *env) newClientThrough(front *cluster.GRPCProxy) *client {
	cfg := e.cluster.ClientConfig()
	cfg.Endpoints = []string{front.Endpoint()}
	return e.newClientWith(cfg)
}

// Each case only overwrites keys, so their number gives nothing away.
func TestListWatchStaysRightThroughGRPCProxy(t *testing.T) {
	t.Parallel()
	// start has a plain watch on the same range, with which the proxy merges the reader's.
	start := func(t *testing.T) (*env, *cluster.Fixture, *client, *mirror) {
		e, c := onOwn(t, cluster.Config{})
		front := c.StartGRPCProxy()
		e.fill(e.name, 3, "old")
		cli := e.newClientThrough(front)
		m := e.startMirror(cli)
		cfg := c.ClientConfig()
		cfg.Endpoints = []string{front.Endpoint()}
		kit.Watch(t, kit.Clientv3.Start(t, cfg), e.name, clientv3.WithPrefix())
		e.put(e.name+"0002", "watched")
		m.awaitCurrent()
		return e, c, cli, m
	}

	t.Run("when etcd restarts after a compaction", func(t *testing.T) {
		e, c, _, m := start(t)
		e.put("elsewhere", "")
		e.compact()
		c.Members[0].Kill()
		c.Restart(c.Members[0])
		c.Leader()
		for i := range 2 { // the first may come with a listing, and the second needs the new watch
			e.put(e.name+"0000", fmt.Sprint(i))
			m.awaitCurrent()
		}
	})

	t.Run("when it is cut off during many writes", func(t *testing.T) {
		e, _, cli, m := start(t)
		cli.links[0].Refuse()
		cli.links[0].Reset()
		for i := range 1500 {
			key := "0000"
			if i == 1200 {
				key = "0001"
			}
			e.put(e.name+key, fmt.Sprint(i))
		}
		e.check(cli.links[0].Accept())
		m.awaitCurrent()
		e.put(e.name+"0002", "later")
		m.awaitCurrent()
	})
}

// With auth on, grpc-proxy renews no lease that has a key. One that is held briefly needs no renewal.
func TestLockAndRegisterWorkThroughGRPCProxyWithAuth(t *testing.T) {
	e, c := onOwn(t, cluster.Config{Auth: true})
	cfg := c.AddUser("app", "password", e.name, cluster.ReadWrite)
	cfg.Endpoints = []string{c.StartGRPCProxy().Endpoint()}
	e.holdBriefly(e.newClientWith(cfg))
}

func TestLockAndRegisterWaitForNoRenewal(t *testing.T) {
	e := onShared(t)
	cfg := e.cluster.ClientConfig()
	cfg.DialOptions = append(cfg.DialOptions, grpc.WithChainStreamInterceptor(
		func(ctx context.Context, desc *grpc.StreamDesc, cc *grpc.ClientConn, method string, open grpc.Streamer, opts ...grpc.CallOption) (grpc.ClientStream, error) {
			if strings.HasSuffix(method, "/LeaseKeepAlive") {
				return nil, errUnheardOf
			}
			return open(ctx, desc, cc, method, opts...)
		}))
	e.holdBriefly(e.newClientWith(cfg))
}

func (e *env) holdBriefly(cli *client) {
	e.Helper()
	ctx := kit.Bounded(e.T)
	term, err := recipe.Lock(ctx, cli.Client, e.name+"lock", longTTL)
	e.check(err)
	e.check(term.Resign(ctx))
	reg, err := recipe.Register(ctx, cli.Client, e.name+"service", "", longTTL)
	e.check(err)
	e.check(reg.Close())
	e.wantNoKeys(e.name)
}
