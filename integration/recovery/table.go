package main

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"
)

// A row is all runs of one fault, for one kind of client.
type row struct {
	fault   fault
	kind    kind
	results []result
}

// summary returns the median and the worst of the clients' times, and the sum of
// the leases in both. Of two middle times, the median is the longer.
func (r *row) summary() (median, worst result) {
	var calls, watches []time.Duration
	for _, res := range r.results {
		calls, watches = append(calls, res.calls), append(watches, res.watch)
		worst.leases += res.leases
		worst.lost += res.lost
		worst.outage = max(worst.outage, res.outage)
		worst.disturbed = worst.disturbed || res.disturbed
	}
	slices.Sort(calls)
	slices.Sort(watches)
	worst.calls, worst.watch = slices.Max(calls), slices.Max(watches)
	median = worst
	median.calls, median.watch = calls[len(calls)/2], watches[len(watches)/2]
	return median, worst
}

func table(rows []*row) string {
	lines := []string{
		"| Member | Client | Calls work, median | worst | Next event, median | worst | Leases lost | Longest outage |",
		"| --- | --- | ---: | ---: | ---: | ---: | ---: | ---: |",
	}
	for _, r := range rows {
		median, worst := r.summary()
		lines = append(lines, fmt.Sprintf("| %s | %s | %s | %s | %s | %s | %d of %d | %s |", r.fault.name, r.kind.name,
			seconds(median.calls), seconds(worst.calls), seconds(median.watch), seconds(worst.watch), worst.lost, worst.leases, seconds(worst.outage)))
	}
	return strings.Join(lines, "\n") + fmt.Sprintf(`

Runs of each fault: %d. An outage lasts until the other two members commit a write, and the other times count from then.
Calls have a deadline of %v, and work once no later one fails. Leases have a TTL of %ds.
"never" is no event within %v, or calls that still fail after %v.
`, *runs, callTimeout, *leaseTTL, *limit, *limit-steady)
}

// misses returns an error for each row in which etcdx missed a target.
func misses(rows []*row) error {
	var errs []error
	for _, r := range rows {
		if _, worst := r.summary(); r.kind.judged && (max(worst.calls, worst.watch) > target || worst.lost > 0) {
			errs = append(errs, fmt.Errorf("%s missed a target (%v, no lease lost) with the %s: %v", r.kind.name, target, r.fault.name, worst))
		}
	}
	return errors.Join(errs...)
}

func (r result) String() string {
	s := fmt.Sprintf("calls %s, watch %s, %d of %d leases lost, outage %s", seconds(r.calls), seconds(r.watch), r.lost, r.leases, seconds(r.outage))
	if r.disturbed {
		s += " (calls to the healthy members failed too: try a lower -parallel)"
	}
	return s
}

func seconds(d time.Duration) string {
	if d == never {
		return "never"
	}
	return fmt.Sprintf("%.2f s", d.Seconds())
}
