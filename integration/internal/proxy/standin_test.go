package proxy

import (
	"errors"
	"io"
	"net"
	"os"
	"syscall"
	"testing"
	"time"
)

// greet opens HTTP/2 at addr, and returns the first eight bytes of the answer.
func greet(addr string, timeout time.Duration) (string, error) {
	conn, err := net.Dial("tcp", addr)
	if err != nil {
		return "", err
	}
	defer func() { _ = conn.Close() }()
	if _, err := io.WriteString(conn, "PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"); err != nil {
		return "", err
	}
	_ = conn.SetReadDeadline(time.Now().Add(timeout))
	answer, err := io.ReadAll(io.LimitReader(conn, 8))
	return string(answer), err
}

func TestStandInsRefuseStaySilentOrSpeakHTTP1(t *testing.T) {
	if _, err := greet(ClosedPort(t), time.Minute); !errors.Is(err, syscall.ECONNREFUSED) {
		t.Errorf("the closed port gave %v", err)
	}
	if got, err := greet(SilentPort(t), 100*time.Millisecond); got != "" || !errors.Is(err, os.ErrDeadlineExceeded) {
		t.Errorf("the silent port gave %q, %v", got, err)
	}
	if got, err := greet(HTTP1Port(t), time.Minute); got != "HTTP/1.1" {
		t.Errorf("the HTTP/1 port gave %q, %v", got, err)
	}
}
