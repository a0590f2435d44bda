package transport

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"

	"github.com/etcdx/etcdx/internal/balancer"
	"github.com/etcdx/etcdx/internal/cause"
	"github.com/etcdx/etcdx/internal/health"
	"github.com/etcdx/etcdx/internal/retry"
)

const (
	// syncTimeout is clientv3's limit for listing the members.
	syncTimeout = 5 * time.Second
	// trialTimeout is the least time that advertised addresses get to answer.
	trialTimeout = 2 * time.Second
)

var errOtherCluster = errors.New("they lead to another cluster")

// autoSync does the work of Config.AutoSyncInterval. Members often advertise
// addresses that only their peers can reach, so unlike clientv3 it tries a new
// list before it gives up the old one.
type autoSync struct {
	c       *Client
	cli     *clientv3.Client
	cluster clientv3.Cluster // not cli.Cluster, which the program may replace

	// seeds are the endpoints that the program last chose, and synced those
	// that replaced them.
	seeds, synced []string
	failing       bool // the latest sync has failed, which has been logged
}

func newAutoSync(c *Client) *autoSync {
	cli := c.cli.Load()
	return &autoSync{c: c, cli: cli, cluster: clientv3.NewCluster(cli)}
}

func (a *autoSync) run() {
	ctx := a.cli.Ctx()
	for retry.Sleep(ctx, a.c.cfg.AutoSyncInterval) {
		err := a.sync(ctx)
		switch {
		case ctx.Err() != nil:
			return
		case err != nil && !a.failing:
			a.c.Logger().Warn("etcdx: auto-sync keeps the current endpoints", zap.Error(a.c.Sanitize(err)))
		case err == nil && a.failing:
			a.c.Logger().Info("etcdx: auto-sync works again")
		}
		a.failing = err != nil
	}
}

func (a *autoSync) sync(ctx context.Context) error {
	current := a.cli.Endpoints()
	if !slices.Equal(current, a.synced) {
		a.seeds = current
	}

	listCtx, cancel := context.WithTimeout(ctx, syncTimeout)
	defer cancel()
	call := balancer.NewInternalCall(listCtx)
	members, err := a.cluster.MemberList(call)
	if err != nil {
		// The only reachable advertised address may have gone, so add the program's own
		// endpoints back.
		missing := slices.DeleteFunc(slices.Clone(a.seeds), func(ep string) bool { return slices.Contains(current, ep) })
		if len(missing) > 0 && ctx.Err() == nil {
			a.replace(current, slices.Concat(current, missing))
		}
		return a.c.Finish(call, err)
	}

	var advertised []string
	for _, m := range members.Members {
		if m.Name != "" && !m.IsLearner { // a member has no name until it has started
			advertised = append(advertised, m.ClientURLs...)
		}
	}
	if slices.Equal(advertised, current) {
		return nil
	}
	works := func(ep balancer.Endpoint) bool { return ep.Usable() && slices.Contains(advertised, ep.Name) }
	if !slices.ContainsFunc(a.c.EndpointStates(), works) {
		if err := a.try(ctx, advertised, members.Header.GetClusterId()); err != nil {
			return fmt.Errorf("the members' advertised addresses cannot be used: %w", err)
		}
	}
	a.replace(current, advertised)
	return nil
}

// replace sets the endpoints, unless the program has set its own meanwhile.
func (a *autoSync) replace(current, next []string) {
	if slices.Equal(a.cli.Endpoints(), current) {
		a.synced = next
		a.cli.SetEndpoints(slices.Clone(next)...)
		a.c.Logger().Debug("etcdx: auto-sync set the endpoints", zap.String("endpoints", cause.Redact(strings.Join(next, ","), next...)))
	}
}

// try reports why the client could not work with only these endpoints.
func (a *autoSync) try(ctx context.Context, endpoints []string, clusterID uint64) error {
	if len(endpoints) == 0 {
		return clientv3.ErrNoAvailableEndpoints
	}
	cfg := a.c.cfg
	cfg.Endpoints = slices.Concat(cfg.Endpoints[:1], endpoints) // the first still decides on TLS
	cfg.Logger = zap.NewNop()
	cfg.DialTimeout = max(cfg.DialTimeout, trialTimeout)
	cfg.AutoSyncInterval, cfg.RejectOldCluster = 0, false
	cfg.Username, cfg.Password = "", "" // the addresses may lead anywhere
	trial := New(cfg, Options{}, quiet{a.c.front})
	cli, err := trial.Start(balancer.NewInternalCall(ctx), func(cli *clientv3.Client) { cli.SetEndpoints(slices.Clone(endpoints)...) })
	if err != nil {
		return err
	}
	defer func() { _ = cli.Close() }()

	ctx, cancel := context.WithTimeout(ctx, syncTimeout)
	defer cancel()
	found, err := trial.ClusterID(ctx)
	if err == nil && !health.Admits(clusterID, found) {
		return errOtherCluster
	}
	return err
}
