// Package proxy puts things in a client's way: the testbed's faulty proxy, a balancer
// made from it, and ports with something other than etcd behind them.
package proxy

import (
	"crypto/tls"

	"github.com/etcdx/etcdx/internal/testbed/proxy"
)

type (
	// A Proxy forwards connections to one target, and misbehaves on request.
	Proxy = proxy.Proxy
	// Stats counts what a Proxy has seen.
	Stats = proxy.Stats
	// A Bottleneck is one thin link that many connections share.
	Bottleneck = proxy.Bottleneck
)

// New starts a proxy to target, a host:port.
func New(target string) (*Proxy, error) { return proxy.New(target) }

// NewTLS starts a proxy that terminates TLS, and forwards plain TCP to target.
func NewTLS(target string, cfg *tls.Config) (*Proxy, error) { return proxy.NewTLS(target, cfg) }

// NewBottleneck returns a link that carries so many bytes a second in each direction.
func NewBottleneck(bytesPerSecond int) *Bottleneck { return proxy.NewBottleneck(bytesPerSecond) }
