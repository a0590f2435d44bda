package main

import (
	"cmp"
	"fmt"
	"strings"
	"time"

	"github.com/etcdx/etcdx/integration/internal/load"
)

// hurriedLoad has calls that end before etcdx would find them late, so only their missed
// deadlines show the fault.
var hurriedLoad = load.Config{Interval: 40 * time.Millisecond, Timeout: 50 * time.Millisecond, Writes: true, Prefix: "hurried/"}

// mostHurriedFailures is how many such calls etcdx may lose after the outage, in the median
// run, beyond those that a client of the healthy members loses to a busy machine.
const mostHurriedFailures = 8

// A hurriedResult is how the calls of a hurriedLoad fared in one run.
type hurriedResult struct {
	reads, writes tally
	// afterOutage has those that began once the cluster could serve. No client can save the others.
	afterOutage tally
	// noise is afterOutage for a plain client of the two healthy members.
	noise tally
}

func tallyHurried(calls, control load.Calls, serving time.Time) hurriedResult {
	afterOutage := func(calls load.Calls) tally {
		all, during := tallyOf(calls), tallyOf(calls.BeganBefore(serving))
		return tally{all.failed - during.failed, all.all - during.all}
	}
	return hurriedResult{tallyOf(calls.Reads()), tallyOf(calls.Writes()), afterOutage(calls), afterOutage(control)}
}

// hurriedSummary returns the median and the worst of each tally.
func (r *row) hurriedSummary() (median, worst hurriedResult) {
	over := func(pick func(hurriedResult) tally) (median, worst tally) {
		var tallies []tally
		for _, res := range r.results {
			tallies = append(tallies, pick(res.hurried))
		}
		return medianAndMax(tallies, func(a, b tally) int { return cmp.Compare(a.failed, b.failed) })
	}
	median.reads, worst.reads = over(func(h hurriedResult) tally { return h.reads })
	median.writes, worst.writes = over(func(h hurriedResult) tally { return h.writes })
	median.afterOutage, worst.afterOutage = over(func(h hurriedResult) tally { return h.afterOutage })
	median.noise, worst.noise = over(func(h hurriedResult) tally { return h.noise })
	return median, worst
}

func hurriedTable(rows []*row) string {
	lines := []string{
		fmt.Sprintf("| Member, with %v deadlines | Client | Reads failed | Writes failed | Calls failed after the outage | Noise |", hurriedLoad.Timeout),
		"| --- | --- | ---: | ---: | ---: | ---: |",
	}
	for _, r := range rows {
		median, worst := r.hurriedSummary()
		lines = append(lines, fmt.Sprintf("| %s | %s | %d / %v | %d / %v | %d / %v | %d / %d |", r.fault.name, r.kind.name,
			median.reads.failed, worst.reads, median.writes.failed, worst.writes,
			median.afterOutage.failed, worst.afterOutage, median.noise.failed, worst.noise.failed))
	}
	return strings.Join(lines, "\n") + fmt.Sprintf(`

In the same runs, a further client makes %d calls a second, half of them writes. They are counted as above.
Noise is how many such calls a plain client of the two healthy members lost after the outage.
`, time.Second/hurriedLoad.Interval)
}
