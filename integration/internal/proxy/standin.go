package proxy

import (
	"net"
	"net/http"
	"net/http/httptest"

	"github.com/etcdx/etcdx/internal/testbed/port"
)

// A StandIn is a loopback port with something other than etcd behind it.
type StandIn struct {
	addr  string
	close func()
}

// Addr returns the host:port to dial.
func (s *StandIn) Addr() string { return s.addr }

// Close frees the port.
func (s *StandIn) Close() { s.close() }

// NewClosed returns a port that refuses connections.
func NewClosed() (*StandIn, error) {
	p, err := port.Reserve()
	if err != nil {
		return nil, err
	}
	return &StandIn{p.Addr(), p.Release}, nil
}

// NewSilent returns a port that accepts connections and never answers.
func NewSilent() (*StandIn, error) {
	// The kernel completes connections whether or not anyone calls Accept.
	l, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return nil, err
	}
	return &StandIn{l.Addr().String(), func() { _ = l.Close() }}, nil
}

// NewHTTP1 returns a port that answers in plain HTTP/1.1, as a metrics port does.
func NewHTTP1() (*StandIn, error) {
	l, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return nil, err
	}
	s := &httptest.Server{Listener: l, Config: &http.Server{Handler: http.NotFoundHandler()}}
	s.Start()
	return &StandIn{l.Addr().String(), s.Close}, nil
}
