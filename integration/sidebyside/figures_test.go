package sidebyside

import (
	"fmt"
	"math"
	"testing"
	"time"
)

// A trio holds one thing for each side.
type trio[T any] struct{ ours, plain, control T }

func mapTrio[T, U any](t trio[T], f func(T) U) trio[U] {
	return trio[U]{f(t.ours), f(t.plain), f(t.control)}
}

func (t trio[T]) all() []T { return []T{t.ours, t.plain, t.control} }

// A figure is a cost, such as the failed calls of one habit.
type figure struct {
	name string
	trio[float64]
	// margin is how far etcdx may be above the worse of the two plain clients.
	margin float64
	detail string // or empty
}

func (f figure) worse() bool { return f.ours > max(f.plain, f.control)+f.margin }

func (f figure) String() string {
	return fmt.Sprintf("%s: etcdx %.4g, clientv3 %.4g and %.4g, margin %.3g%s", f.name, f.ours, f.plain, f.control, f.margin, f.detail)
}

// sumOf adds up what the same calls cost each side. Its margin is three standard errors of
// the difference between the plain clients, which only chance sets apart.
func sumOf(name string, costs []trio[float64]) figure {
	f, squares := figure{name: name}, 0.0
	for _, c := range costs {
		f.ours, f.plain, f.control = f.ours+c.ours, f.plain+c.plain, f.control+c.control
		squares += (c.plain - c.control) * (c.plain - c.control)
	}
	f.margin = 3 * math.Sqrt(squares)
	return f
}

// countOf is for a figure that is one count. Its margin is the gap between the plain clients.
func countOf(name string, counts trio[int]) figure {
	f := figure{name: name, trio: mapTrio(counts, func(n int) float64 { return float64(n) })}
	f.margin = math.Abs(f.plain - f.control)
	return f
}

// allow widens the margin by a share of clientv3's figure, and by a fixed amount.
func (f figure) allow(share, more float64) figure {
	f.margin += share*f.plain + more
	return f
}

// callFigures compares calls that the sides began together: how many failed, and their time.
func callFigures(who string, calls trio[[]*call]) []figure {
	var failures, millis []trio[float64]
	errs := make(map[string]int)
	for i := range calls.ours {
		twins := mapTrio(calls, func(all []*call) *call { return all[i] })
		if err := twins.ours.err; err != nil {
			errs[err.Error()]++
		}
		slowest := max(twins.ours.took(), twins.plain.took(), twins.control.took())
		failures = append(failures, mapTrio(twins, func(c *call) float64 {
			if c.err != nil {
				return 1
			}
			return 0
		}))
		millis = append(millis, mapTrio(twins, func(c *call) float64 {
			if c.err != nil {
				return 1000 * slowest.Seconds() // failing early is no gain
			}
			return 1000 * c.took().Seconds()
		}))
	}
	failed := sumOf(who+", failed calls", failures).allow(0, 2)
	failed.detail = fmt.Sprint("; etcdx's errors: ", errs)
	return []figure{failed, sumOf(who+", ms in calls", millis).allow(0.15, float64(len(millis)))}
}

// loginFigure allows each client one login more, since a token may run out just before the
// round ends on one side, and just after it on another.
func loginFigure(who string, sent trio[traffic], clients int) figure {
	return countOf(who+", logins", mapTrio(sent, traffic.logins)).allow(0.25, float64(clients))
}

// figures returns all that the round compares by number. busy is what the busy clients sent.
func (r *round) figures(busy trio[traffic], elapsed time.Duration) []figure {
	all := callFigures("busy clients", mapTrio(r.trio, func(w *workload) []*call { return w.calls }))
	all = append(all, loginFigure("busy clients", busy, len(r.ours.clients)))
	for i, h := range habits {
		callers := mapTrio(r.trio, func(w *workload) *caller { return w.habitual[i] })
		sent := mapTrio(callers, func(c *caller) traffic { return c.sent.take() })
		all = append(all, callFigures(h.name, mapTrio(callers, func(c *caller) []*call { return c.calls }))...)
		all = append(all, loginFigure(h.name, sent, 1))
		all = append(all, r.requestFigures(callers.ours, sent, elapsed)...)
	}
	return all
}

// requestFigures compares what the members receive from one caller.
func (r *round) requestFigures(c *caller, sent trio[traffic], elapsed time.Duration) []figure {
	// A client that makes calls checks each member every 5 s. A call that is late, or that fails,
	// may have each probed and sent a health check.
	probes := 1 + elapsed.Seconds()/5
	for _, call := range c.calls {
		if call.err != nil || call.took() >= 100*time.Millisecond {
			probes += 2 * max(1, call.took().Seconds())
		}
	}
	requests := mapTrio(sent, func(t traffic) int { return t.probes.total() + t.others.total() })
	all := []figure{countOf(c.name+", requests with probes", requests).allow(0.1, probes*float64(len(r.ours.links)))}
	if !r.plan.even() {
		return all // one member may rightly take the turns of all
	}
	for link := range r.ours.links {
		received := trio[int]{
			sent.ours.othersByAddr[r.ours.links[link].Addr()],
			sent.plain.othersByAddr[r.plain.links[link].Addr()],
			sent.control.othersByAddr[r.control.links[link].Addr()],
		}
		// A member takes over some turns of another that a busy machine has made seem slow.
		all = append(all, countOf(fmt.Sprintf("%s, calls to member %d", c.name, link), received).allow(0.6, 2))
	}
	return all
}

func TestAFigureIsWorseOnlyBeyondWhatSetsThePlainClientsApart(t *testing.T) {
	for name, c := range map[string]struct {
		costs []trio[float64]
		worse bool
	}{
		"equal":                       {[]trio[float64]{{5, 5, 5}, {7, 7, 7}}, false},
		"dearer on a quiet machine":   {[]trio[float64]{{9, 5, 5}, {9, 5, 6}}, true},
		"as much dearer, among noise": {[]trio[float64]{{9, 2, 8}, {9, 8, 3}}, false},
		"a stall that all have met":   {[]trio[float64]{{109, 105, 105}, {9, 5, 6}}, true},
	} {
		if f := sumOf(name, c.costs); f.worse() != c.worse {
			t.Errorf("%v: want worse to be %t", f, c.worse)
		}
	}
}
