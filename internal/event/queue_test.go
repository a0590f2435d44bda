package event

import (
	"slices"
	"strconv"
	"strings"
	"testing"
	"testing/synctest"

	"github.com/etcdx/etcdx/internal/etcdtest"
)

// synctest also fails each of these if the queue's goroutine is left behind.

// A gatedReader takes an event each time that its gate lets it.
type gatedReader struct {
	Queue
	gate chan struct{}
	got  []string // with no lock, so that two calls at once are a data race
}

// blockedReader returns a reader that is busy with event 0.
func blockedReader() *gatedReader {
	r := &gatedReader{gate: make(chan struct{})}
	r.push(0, 1)
	synctest.Wait()
	return r
}

func (r *gatedReader) take(name string) {
	<-r.gate
	r.got = append(r.got, name)
}

func (r *gatedReader) tellGap(err error) { r.take("dropped " + strings.Fields(err.Error())[1]) }

func (r *gatedReader) push(from, to int) {
	for _, name := range numbers(from, to) {
		r.Push(1, func() { r.take(name) }, r.tellGap)
	}
}

func numbers(from, to int) (names []string) {
	for i := from; i < to; i++ {
		names = append(names, strconv.Itoa(i))
	}
	return names
}

func (r *gatedReader) expect(t *testing.T, want ...[]string) {
	t.Helper()
	close(r.gate)
	synctest.Wait()
	if !slices.Equal(r.got, slices.Concat(want...)) {
		t.Errorf("got %v\nwant %v", r.got, want)
	}
}

func TestEventsArriveInOrder(t *testing.T) {
	etcdtest.OnFakeClock(t, func(t *testing.T) {
		r := blockedReader()
		r.push(1, queueSize+1)
		r.expect(t, numbers(0, queueSize+1))
	})
}

func TestAReaderThatBlockedIsToldOfDropsWithoutAFurtherEvent(t *testing.T) {
	etcdtest.OnFakeClock(t, func(t *testing.T) {
		r := blockedReader()
		r.push(1, queueSize+8)
		r.Push(3, func() { r.take("three") }, r.tellGap)
		r.expect(t, numbers(0, queueSize+1), []string{"dropped 10"})
	})
}

func TestTheNoticeOfDropsStandsWhereTheGapIs(t *testing.T) {
	etcdtest.OnFakeClock(t, func(t *testing.T) {
		r := blockedReader()
		r.push(1, queueSize+4)
		for range 10 {
			r.gate <- struct{}{}
		}
		synctest.Wait()
		r.push(5000, 5002)
		r.expect(t, numbers(0, queueSize+1), []string{"dropped 3"}, numbers(5000, 5002))
	})
}

func TestTheQueueStartsAgainAfterItRanEmptyAndTheReaderMayPush(t *testing.T) {
	etcdtest.OnFakeClock(t, func(t *testing.T) {
		r := blockedReader()
		r.expect(t, numbers(0, 1))
		r.Push(1, func() { r.push(1, 2) }, r.tellGap)
		synctest.Wait()
		if !slices.Equal(r.got, numbers(0, 2)) {
			t.Errorf("got %v", r.got)
		}
	})
}
