package proxy

import (
	"errors"
	"io"
	"net"
	"os"
	"strings"
	"syscall"
	"testing"
	"time"

	"go.uber.org/goleak"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// startEcho returns a proxy to a server that echoes.
func startEcho(t *testing.T) *Proxy {
	t.Helper()
	l, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = l.Close() })
	go func() {
		for {
			conn, err := l.Accept()
			if err != nil {
				return
			}
			go func() {
				_, _ = io.Copy(conn, conn)
				_ = conn.Close()
			}()
		}
	}()
	p, err := New(l.Addr().String())
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(p.Close)
	return p
}

type client struct {
	t    *testing.T
	conn net.Conn
}

func dial(t *testing.T, addr string) client {
	t.Helper()
	conn, err := net.Dial("tcp", addr)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = conn.Close() })
	return client{t, conn}
}

func (c client) send(s string) {
	c.t.Helper()
	if _, err := io.WriteString(c.conn, s); err != nil {
		c.t.Fatal(err)
	}
}

func (c client) read(n int, timeout time.Duration) (string, error) {
	_ = c.conn.SetReadDeadline(time.Now().Add(timeout))
	buf := make([]byte, n)
	n, err := io.ReadFull(c.conn, buf)
	return string(buf[:n]), err
}

func (c client) want(s string) {
	c.t.Helper()
	if got, err := c.read(len(s), 10*time.Second); got != s {
		c.t.Fatalf("read %.20q, %v; want %.20q", got, err, s)
	}
}

func (c client) wantEcho(s string) {
	c.t.Helper()
	c.send(s)
	c.want(s)
}

func (c client) wantSilence() {
	c.t.Helper()
	if got, err := c.read(1, 100*time.Millisecond); !errors.Is(err, os.ErrDeadlineExceeded) {
		c.t.Fatalf("read %q, %v; want silence", got, err)
	}
}

func wantRefused(t *testing.T, addr string) {
	t.Helper()
	if _, err := net.Dial("tcp", addr); !errors.Is(err, syscall.ECONNREFUSED) {
		t.Fatalf("dial: %v; want connection refused", err)
	}
}

func TestDelayAddsLatencyButKeepsThroughput(t *testing.T) {
	const delay = 200 * time.Millisecond
	p := startEcho(t)
	p.Delay(delay)
	c := dial(t, p.Addr())

	// Paying the delay for each read would take most of a minute.
	for _, size := range []int{1, 4 << 20} {
		start := time.Now()
		c.wantEcho(strings.Repeat("x", size))
		if took := time.Since(start); took < 2*delay {
			t.Errorf("%d bytes took %v; want at least %v", size, took, 2*delay)
		}
	}
}

func TestThrottleLimitsThroughput(t *testing.T) {
	p := startEcho(t)
	p.Throttle(100_000)
	start := time.Now()
	dial(t, p.Addr()).wantEcho(strings.Repeat("x", 50_000))
	if took := time.Since(start); took < 500*time.Millisecond {
		t.Errorf("half a second's worth took %v", took)
	}
}

func TestResetBreaksOnlyCurrentConnections(t *testing.T) {
	p := startEcho(t)
	c := dial(t, p.Addr())
	c.wantEcho("a")

	p.Reset()
	if _, err := c.read(1, 10*time.Second); !errors.Is(err, syscall.ECONNRESET) {
		t.Errorf("read: %v; want a reset", err)
	}
	dial(t, p.Addr()).wantEcho("bc")
	if got, want := p.Stats(), (Stats{Accepted: 2, Open: 1, BytesToServer: 3, BytesToClient: 3}); got != want {
		t.Errorf("Stats = %+v; want %+v", got, want)
	}
}

func TestDarkenSilencesOnlyCurrentConnections(t *testing.T) {
	p := startEcho(t)
	c := dial(t, p.Addr())
	c.wantEcho("a")

	p.Darken()
	c.send("b")
	p.Resume()
	dial(t, p.Addr()).wantEcho("c")
	c.wantSilence()
}

func TestPauseHoldsOldAndNewConnections(t *testing.T) {
	p := startEcho(t)
	before := dial(t, p.Addr())
	before.wantEcho("a")

	p.Pause()
	clients := []client{before, dial(t, p.Addr())}
	for _, c := range clients {
		c.send("held")
		c.wantSilence()
	}
	p.Resume()
	for _, c := range clients {
		c.want("held")
	}
}

func TestRefuseAffectsOnlyNewConnections(t *testing.T) {
	p := startEcho(t)
	c := dial(t, p.Addr())
	c.wantEcho("a")

	p.Refuse()
	wantRefused(t, p.Addr())
	c.wantEcho("b")
	if err := p.Accept(); err != nil {
		t.Fatal(err)
	}
	dial(t, p.Addr()).wantEcho("c")
}

func TestHalfCloseIsPassedOn(t *testing.T) {
	c := dial(t, startEcho(t).Addr())
	c.send("last")
	if err := c.conn.(*net.TCPConn).CloseWrite(); err != nil {
		t.Fatal(err)
	}
	c.want("last")
	if _, err := c.read(1, 10*time.Second); !errors.Is(err, io.EOF) {
		t.Errorf("read: %v; want EOF", err)
	}
}

func TestABottleneckIsSharedBetweenProxies(t *testing.T) {
	b := NewBottleneck(100_000)
	data := strings.Repeat("x", 25_000)
	start := time.Now()
	var clients []client
	for range 2 {
		p := startEcho(t)
		p.Share(b)
		c := dial(t, p.Addr())
		c.send(data)
		clients = append(clients, c)
	}
	for _, c := range clients {
		if _, err := c.read(len(data), 10*time.Second); err != nil {
			t.Fatal(err)
		}
	}
	if took := time.Since(start); took < 500*time.Millisecond {
		t.Errorf("half a second's worth took %v", took)
	}
}
