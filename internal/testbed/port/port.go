// Package port reserves loopback TCP ports.
package port

import (
	"net"
	"sync"
)

// A Port refuses connections except while something, in this process or in
// another, listens on it by number. On Linux the kernel gives it to nobody else
// until Release, however often listeners come and go. Elsewhere it is merely a
// port that was free.
type Port struct {
	addr    string
	release func()
}

// Reserve picks a free port.
func Reserve() (*Port, error) {
	addr, release, err := reserve()
	if err != nil {
		return nil, err
	}
	return &Port{addr: addr, release: sync.OnceFunc(release)}, nil
}

// Addr returns the address as host:port.
func (p *Port) Addr() string { return p.addr }

// Release gives up the reservation. It may be called twice.
func (p *Port) Release() { p.release() }

// Listen listens on the port, which refuses again as soon as the listener's
// Close returns.
func (p *Port) Listen() (net.Listener, error) { return listen(p.addr) }
