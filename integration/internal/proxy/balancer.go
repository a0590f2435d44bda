package proxy

import (
	"sync"

	"github.com/etcdx/etcdx/internal/testbed/proxy"
)

// A Balancer is a Proxy that gives each new connection to the next of its targets,
// starting with the first.
type Balancer struct {
	*Proxy
	targets []string

	mu      sync.Mutex
	turn    int
	dropped map[string]bool
}

// NewBalancer starts a balancer over targets, each a host:port.
func NewBalancer(targets ...string) (_ *Balancer, err error) {
	b := &Balancer{targets: targets, dropped: make(map[string]bool)}
	if b.Proxy, err = proxy.NewChoosing(b.next); err != nil {
		return nil, err
	}
	return b, nil
}

// Drop sends no more new connections to target. Current ones carry on.
func (b *Balancer) Drop(target string) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.dropped[target] = true
}

// Add undoes Drop.
func (b *Balancer) Add(target string) {
	b.mu.Lock()
	defer b.mu.Unlock()
	delete(b.dropped, target)
}

// next returns "", which cannot be dialled, if every target has been dropped.
func (b *Balancer) next() string {
	b.mu.Lock()
	defer b.mu.Unlock()
	for range b.targets {
		target := b.targets[b.turn%len(b.targets)]
		b.turn++
		if !b.dropped[target] {
			return target
		}
	}
	return ""
}
