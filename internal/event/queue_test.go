package event

import (
	"slices"
	"strconv"
	"strings"
	"testing"
	"testing/synctest"
)

// synctest also fails each of these if the queue's goroutine is left behind.

// A gatedObserver takes an event each time that its gate lets it.
type gatedObserver struct {
	gate chan struct{}
	got  []Event // with no lock, so that two calls at once are a data race
}

// blockedQueue returns a queue whose observer is busy with event 0.
func blockedQueue() (*Queue, *gatedObserver) {
	o := &gatedObserver{gate: make(chan struct{})}
	q := NewQueue(PerLease(func(e Event) {
		<-o.gate
		o.got = append(o.got, e)
	}))
	push(q, 0, 1)
	synctest.Wait()
	return q, o
}

func push(q *Queue, from, to int) {
	for i := from; i < to; i++ {
		q.Push(Event{Method: strconv.Itoa(i)})
	}
}

func numbers(from, to int) (names []string) {
	for i := from; i < to; i++ {
		names = append(names, strconv.Itoa(i))
	}
	return names
}

func (o *gatedObserver) expect(t *testing.T, want ...[]string) {
	t.Helper()
	close(o.gate)
	synctest.Wait()
	var got []string
	for _, e := range o.got {
		switch {
		case e.Kind == EventsDropped:
			got = append(got, "dropped "+strings.Fields(e.Err.Error())[1])
		case len(e.Leases) == 1:
			got = append(got, strconv.FormatInt(e.Leases[0], 10))
		default:
			got = append(got, e.Method)
		}
	}
	if !slices.Equal(got, slices.Concat(want...)) {
		t.Errorf("got %v\nwant %v", got, want)
	}
}

func TestEventsArriveInOrder(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		q, o := blockedQueue()
		push(q, 1, queueSize+1)
		o.expect(t, numbers(0, queueSize+1))
	})
}

func TestAnObserverThatBlockedIsToldOfDropsWithoutAFurtherEvent(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		q, o := blockedQueue()
		push(q, 1, queueSize+8)
		q.Push(Event{Kind: LeaseLost, Leases: []int64{1, 2, 3}})
		o.expect(t, numbers(0, queueSize+1), []string{"dropped 10"})
	})
}

func TestTheNoticeOfDropsStandsWhereTheGapIs(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		q, o := blockedQueue()
		push(q, 1, queueSize+4)
		for range 10 {
			o.gate <- struct{}{}
		}
		synctest.Wait()
		push(q, 5000, 5002)
		o.expect(t, numbers(0, queueSize+1), []string{"dropped 3"}, numbers(5000, 5002))
	})
}

func TestAnyNumberOfLeasesThatWereLostTogetherArriveOneByOne(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		q, o := blockedQueue()
		lost := Event{Kind: LeaseLost}
		for id := range int64(3 * queueSize) {
			lost.Leases = append(lost.Leases, id+1)
		}
		q.Push(lost)
		o.expect(t, numbers(0, 3*queueSize+1))
	})
}

func TestTheQueueStartsAgainAfterItRanEmptyAndTheObserverMayPush(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var q *Queue
		var got []Kind
		q = NewQueue(func(e Event) {
			if got = append(got, e.Kind); e.Kind == StreamMoved {
				q.Push(Event{Kind: StreamResumed})
			}
		})
		for range 2 {
			q.Push(Event{Kind: StreamMoved})
			synctest.Wait()
		}
		if want := []Kind{StreamMoved, StreamResumed, StreamMoved, StreamResumed}; !slices.Equal(got, want) {
			t.Errorf("got %v, want %v", got, want)
		}
	})
}
