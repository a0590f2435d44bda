package main

import (
	"sync"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdx/etcdx"
	"github.com/etcdx/etcdx/integration/internal/cluster"
)

// A side is one of the two clients, and its column on the screen.
type side int

const (
	plain side = iota
	ours
)

func (s side) connect(cfg clientv3.Config) (*clientv3.Client, error) {
	if s == plain {
		return clientv3.New(cfg)
	}
	return etcdx.New(cfg)
}

// An outcome is what one side made of a situation.
type outcome struct {
	text string
	good bool
}

// compare runs try for both sides at once.
func compare(try func(side) outcome) (row [2]outcome) {
	var wg sync.WaitGroup
	for _, s := range []side{plain, ours} {
		wg.Go(func() { row[s] = try(s) })
	}
	wg.Wait()
	return row
}

// clients holds a client for each side.
type clients [2]*clientv3.Client

func (d *demo) connect(members ...*cluster.Member) (clients, error) {
	cfg := d.cluster.ClientConfig()
	cfg.Endpoints = endpoints(members)
	var both clients
	for s := range both {
		var err error
		if both[s], err = side(s).connect(cfg); err != nil {
			both.close()
			return clients{}, err
		}
	}
	return both, nil
}

func (c clients) close() {
	for _, cli := range c {
		if cli != nil {
			_ = cli.Close()
		}
	}
}

func endpoints(members []*cluster.Member) (urls []string) {
	for _, m := range members {
		urls = append(urls, m.Endpoint())
	}
	return urls
}
