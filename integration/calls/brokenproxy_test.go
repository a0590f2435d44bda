package calls

import (
	"context"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"sync/atomic"
	"testing"

	"github.com/etcdx/etcdx/integration/internal/cluster"
	"github.com/etcdx/etcdx/integration/internal/kit"
)

// An httpProxy forwards gRPC calls, until it breaks the connections that it has.
type httpProxy struct {
	forward  httputil.ReverseProxy
	accepted atomic.Int64
	broken   atomic.Int64 // the connections up to this number
}

type connectionNumber struct{}

// startHTTPProxy returns a proxy to m, and its endpoint.
func startHTTPProxy(t *testing.T, m *cluster.Member) (*httpProxy, string) {
	target, err := url.Parse(m.DirectEndpoint())
	kit.Check(t, err)
	var h2c http.Protocols
	h2c.SetUnencryptedHTTP2(true)
	transport := &http.Transport{Protocols: &h2c}
	t.Cleanup(transport.CloseIdleConnections)

	p := &httpProxy{forward: httputil.ReverseProxy{
		Rewrite:       func(r *httputil.ProxyRequest) { r.SetURL(target) },
		Transport:     transport,
		FlushInterval: -1,
		ErrorLog:      log.New(io.Discard, "", 0),
	}}
	server := httptest.NewUnstartedServer(p)
	server.Config.Protocols = &h2c
	server.Config.ConnContext = func(ctx context.Context, _ net.Conn) context.Context {
		return context.WithValue(ctx, connectionNumber{}, p.accepted.Add(1))
	}
	server.Start()
	t.Cleanup(server.Close)
	return p, server.URL
}

func (p *httpProxy) breakConnections() { p.broken.Store(p.accepted.Load()) }

func (p *httpProxy) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	if r.Context().Value(connectionNumber{}).(int64) > p.broken.Load() {
		p.forward.ServeHTTP(w, r)
		return
	}
	// The reply begins as gRPC's does, and ends with no status.
	w.Header().Set("Content-Type", "application/grpc")
	_ = http.NewResponseController(w).Flush()
}

func TestAConnectionOnWhichEveryCallEndsWithNoStatusIsReplaced(t *testing.T) {
	t.Parallel()
	for name, send := range map[string]call{"reads": get(), "writes": put} {
		t.Run(name, func(t *testing.T) {
			c := start(t, cluster.Config{})
			front, endpoint := startHTTPProxy(t, c.Members[0])
			cfg := c.ClientConfig()
			cfg.Endpoints = []string{endpoint}
			cli := settled(t, c, cfg)
			kit.Check(t, kit.ErrOf(send(kit.Bounded(t), cli)))

			front.breakConnections()
			kit.Eventually(t, func() error { return kit.ErrOf(send(kit.Within(t, kit.Brief), cli)) })
			if front.accepted.Load() == front.broken.Load() {
				t.Error("a call worked on a broken connection")
			}
		})
	}
}
