package bench

import (
	"slices"
	"testing"
	"time"

	"github.com/etcdx/etcdx/integration/internal/kit"
)

// The clients that a benchmark compares. The first two are plain.
const reference, control, subject = 0, 1, 2

var compared = [...]kit.Kind{reference: kit.Clientv3, control: kit.Clientv3, subject: kit.Etcdx}

// costs has what the same work cost each of the clients.
type costs [len(compared)]float64

// report gives etcdx's cost and the control's, as ratios to the reference's.
func (c costs) report(b *testing.B, name string) {
	b.ReportMetric(c[subject]/c[reference], "etcdx-"+name+"-ratio")
	b.ReportMetric(c[control]/c[reference], "control-"+name+"-ratio")
}

// A gauge is a further cost of a turn, beside the one on the clock.
type gauge struct {
	name string
	read func() time.Duration
}

// takeTurns resolves differences that are smaller than the machine's noise. Three
// clients do the same short turn of work, in an order that keeps changing, and
// one op is two turns each. Noise that outlasts an op hits them alike.
//
// It reports their costs as ratios to the first, a plain client:
//
//	etcdx-ratio          the median over ops
//	etcdx-total-ratio    of the sums, in which a rare stall or a rare far call shows
//	etcdx-<gauge>-ratio  of the sums on that gauge
//	control-...          the same for a second plain client; off 1 by the method's error
func takeTurns[T ~int64](b *testing.B, clock func() T, prepare func(kit.Kind) (turn func()), gauges ...gauge) {
	var turns []func()
	for _, k := range compared {
		turns = append(turns, prepare(k))
	}
	// Read as a ring, this has each client follow each other once. The clients
	// change places in it after every op.
	order := []int{0, 1, 2, 0, 2, 1}
	for _, turn := range turns {
		turn()
	}

	var controls, subjects []float64
	var total costs
	gauged := make([]costs, len(gauges))
	for b.Loop() {
		var cost costs
		for _, who := range order {
			for i, g := range gauges {
				gauged[i][who] -= float64(g.read())
			}
			start := clock()
			turns[who]()
			spent := float64(clock() - start)
			cost[who] += spent
			total[who] += spent
			for i, g := range gauges {
				gauged[i][who] += float64(g.read())
			}
		}
		for i := range order {
			order[i] = (order[i] + 1) % len(turns)
		}
		controls = append(controls, cost[control]/cost[reference])
		subjects = append(subjects, cost[subject]/cost[reference])
	}
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(median(subjects), "etcdx-ratio")
	b.ReportMetric(median(controls), "control-ratio")
	total.report(b, "total")
	for i, g := range gauges {
		gauged[i].report(b, g.name)
	}
}

func stopwatch() func() time.Duration {
	start := time.Now()
	return func() time.Duration { return time.Since(start) }
}

func median(values []float64) float64 {
	slices.Sort(values)
	return (values[(len(values)-1)/2] + values[len(values)/2]) / 2
}
