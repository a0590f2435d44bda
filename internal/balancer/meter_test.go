package balancer

import (
	"bytes"
	"net"
	"slices"
	"testing"
	"time"

	"github.com/etcdx/etcdx/internal/etcdtest"
)

// endless always has bytes to read.
type endless struct{ net.Conn }

func (endless) Read(p []byte) (int, error) { return len(p), nil }

func TestALargeMessageCountsAsArrivingUntilItIsDeliveredOrStalls(t *testing.T) {
	etcdtest.OnFakeClock(t, func(t *testing.T) {
		conn, call := &Conn{meter: &meter{Conn: endless{}}}, NewCall(t.Context())
		call.picked(conn, time.Now())
		read := func(n int) {
			_, err := conn.meter.Read(make([]byte, n))
			etcdtest.Check(t, err)
		}
		expect := func(when string, want bool) {
			t.Helper()
			if conn.Receiving() != want || conn.activityShowsTransfer() != want {
				t.Errorf("%s, receiving is not %t", when, want)
			}
		}
		read(100)
		expect("after a small reply", false)
		time.Sleep(2 * time.Second)
		read(largeRead)
		time.Sleep(5 * time.Second)
		expect("within three of its gaps", true)
		time.Sleep(time.Second)
		expect("after them", false)
		read(largeRead)
		expect("when it has resumed", true)
		call.Delivered()
		expect("once it is whole", false)
	})
}

func (c *Conn) activityShowsTransfer() bool {
	c.endpoint, c.sub = new(endpoint), new(subConn)
	a := c.activity()
	return a.MidMessage && time.Now().Before(a.StallsAt)
}

func TestOnlyTheStartOfARequestIsCountedHoweverTheWritesAreSplit(t *testing.T) {
	frame := func(kind byte, size int) []byte {
		header := []byte{0, byte(size >> 8), byte(size), kind, 0, 0, 0, 0, 1}
		return append(header, bytes.Repeat([]byte{headersFrame}, size)...)
	}
	const data, ping = 0, 6
	sent := slices.Concat(make([]byte, prefaceSize), frame(headersFrame, 30), frame(data, 1000), frame(data, 0), frame(ping, 8), frame(headersFrame, 5))
	for _, size := range []int{1, 7, 9, 100, len(sent)} {
		m := &meter{inPayload: prefaceSize}
		for part := range slices.Chunk(sent, size) {
			m.countRequests(part)
		}
		if got := m.requests.Load(); got != 2 {
			t.Errorf("in writes of %d bytes, there were %d requests", size, got)
		}
	}
}
