package main

import (
	"cmp"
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

// summary returns the median and the worst of the clients' times and failed calls,
// and the sum of the leases in both. Of two middle values, the median is the worse.
func (r *row) summary() (median, worst result) {
	var calls, watches []time.Duration
	var reads, writes []tally
	for _, res := range r.results {
		calls, watches = append(calls, res.calls), append(watches, res.watch)
		reads, writes = append(reads, res.reads), append(writes, res.writes)
		worst.leases += res.leases
		worst.lost += res.lost
		worst.slowest, worst.lag = max(worst.slowest, res.slowest), max(worst.lag, res.lag)
		worst.outage = max(worst.outage, res.outage)
		worst.disturbed = worst.disturbed || res.disturbed
	}
	median = worst
	byFailures := func(a, b tally) int { return cmp.Compare(a.failed, b.failed) }
	median.calls, worst.calls = medianAndMax(calls, cmp.Compare)
	median.watch, worst.watch = medianAndMax(watches, cmp.Compare)
	median.reads, worst.reads = medianAndMax(reads, byFailures)
	median.writes, worst.writes = medianAndMax(writes, byFailures)
	return median, worst
}

func medianAndMax[T any](values []T, compare func(a, b T) int) (median, largest T) {
	slices.SortFunc(values, compare)
	return values[len(values)/2], values[len(values)-1]
}

func table(rows []*row) string {
	lines := []string{
		"| Member | Client | Calls work | Next event | Leases lost | Reads failed | Writes failed | Slowest call | after the outage | Longest outage |",
		"| --- | --- | ---: | ---: | ---: | ---: | ---: | ---: | ---: | ---: |",
	}
	for _, r := range rows {
		median, worst := r.summary()
		lines = append(lines, fmt.Sprintf("| %s | %s | %s / %s | %s / %s | %d of %d | %d / %v | %d / %v | %s | %s | %s |",
			r.fault.name, r.kind.name, seconds(median.calls), seconds(worst.calls), seconds(median.watch), seconds(worst.watch),
			worst.lost, worst.leases, median.reads.failed, worst.reads, median.writes.failed, worst.writes,
			seconds(worst.slowest), seconds(worst.lag), seconds(worst.outage)))
	}
	return strings.Join(lines, "\n") + fmt.Sprintf(`

Runs of each fault: %d. A pair is the median run and the worst. Leases have a TTL of %ds.
An outage lasts until the other two members commit a write. "Calls work" and "Next event" count from then.
Calls work once no later one fails, with a deadline of %v. "never" is no event within %v, or calls that still fail after %v.
Failed calls are counted from the fault until %v after it, and the slowest call is the slowest that succeeded.
For a leader they are %d calls a second, half of them writes, with a deadline of %v.
For a follower they are %d reads a second, and %d writes a second from another client, with a deadline of %v.
A leader with a locked backend renews no lease once a write waits, so no client can keep one.
`, *runs, *leaseTTL, steadyCalls.Timeout, *limit, *limit-steady, loadWindow,
		time.Second/leaderLoad.Interval, leaderLoad.Timeout,
		time.Second/followerLoad.Interval, time.Second/steadyCalls.Interval/2, followerLoad.Timeout)
}

// misses returns an error for each target that etcdx missed.
func misses(rows []*row) error {
	var errs []error
	for _, r := range rows {
		if !r.kind.judged {
			continue
		}
		median, worst := r.summary()
		hurried, _ := r.hurriedSummary()
		check := func(met bool, target string) {
			if !met {
				errs = append(errs, fmt.Errorf("%s: %s missed a target: %s", r.fault.name, r.kind.name, target))
			}
		}
		check(worst.calls <= r.fault.targets.calls, fmt.Sprint("calls work within ", r.fault.targets.calls))
		check(worst.watch <= r.fault.targets.watch, fmt.Sprint("the next event comes within ", r.fault.targets.watch))
		check(worst.lost == 0 || r.fault.noRenewals, "no lease is lost")
		check(worst.reads.failed == 0, "no read fails")
		check(worst.writes.failed <= mostFailedWrites, fmt.Sprintf("at most %d writes fail", mostFailedWrites))
		check(median.writes.failed <= usualFailedWrites, fmt.Sprintf("at most %d writes fail in the median run", usualFailedWrites))
		if hurried.noise.failed > mostHurriedFailures {
			errs = append(errs, fmt.Errorf("%s: the machine is too busy to judge %v deadlines: try a lower -parallel", r.fault.name, hurriedLoad.Timeout))
		}
		check(hurried.afterOutage.failed <= hurried.noise.failed+mostHurriedFailures,
			fmt.Sprintf("at most %d calls with %v deadlines fail after the outage", mostHurriedFailures, hurriedLoad.Timeout))
		check(worst.lag <= longestLag, fmt.Sprintf("no call takes more than %v after the outage", longestLag))
	}
	return errors.Join(errs...)
}

func (t tally) String() string { return fmt.Sprintf("%d of %d", t.failed, t.all) }

func (r result) String() string {
	s := fmt.Sprintf("calls %s, watch %s, %d of %d leases lost, %v reads and %v writes failed, slowest %s, outage %s",
		seconds(r.calls), seconds(r.watch), r.lost, r.leases, r.reads, r.writes, seconds(r.slowest), seconds(r.outage))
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
