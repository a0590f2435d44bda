package proxy

import "testing"

// Start returns a proxy to target that closes when the test ends.
func Start(t testing.TB, target string) *Proxy {
	t.Helper()
	p, err := New(target)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(p.Close)
	return p
}

// ClosedPort returns the address of a NewClosed that lasts as long as the test.
func ClosedPort(t testing.TB) string {
	t.Helper()
	return standIn(t, NewClosed)
}

// SilentPort returns the address of a NewSilent that lasts as long as the test.
func SilentPort(t testing.TB) string {
	t.Helper()
	return standIn(t, NewSilent)
}

// HTTP1Port returns the address of a NewHTTP1 that lasts as long as the test.
func HTTP1Port(t testing.TB) string {
	t.Helper()
	return standIn(t, NewHTTP1)
}

func standIn(t testing.TB, open func() (*StandIn, error)) string {
	t.Helper()
	s, err := open()
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(s.Close)
	return s.Addr()
}
