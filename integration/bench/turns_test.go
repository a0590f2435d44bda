package bench

import (
	"slices"
	"testing"

	"github.com/etcdx/etcdx/integration/internal/kit"
)

// takeTurns resolves differences that are smaller than the machine's noise. Three
// clients do the same short turn of work, in an order that keeps changing, and
// one op is two turns each. Noise that outlasts an op hits them alike.
//
// It reports their costs as ratios to the first, a plain client:
//
//	etcdx-ratio        the median over ops
//	etcdx-total-ratio  of the sums, which a rare stall would show in
//	control-ratio      the median for a second plain client; off 1 by the method's error
func takeTurns[T ~int64](b *testing.B, clock func() T, prepare func(kit.Kind) (turn func())) {
	const reference, control, subject = 0, 1, 2
	turns := []func(){reference: prepare(kit.Clientv3), control: prepare(kit.Clientv3), subject: prepare(kit.Etcdx)}
	// Read as a ring, this has each client follow each other once. The clients
	// change places in it after every op.
	order := []int{0, 1, 2, 0, 2, 1}
	for _, turn := range turns {
		turn()
	}

	var controls, subjects []float64
	var referenceTotal, subjectTotal float64
	for b.Loop() {
		var cost [3]float64
		for _, who := range order {
			start := clock()
			turns[who]()
			cost[who] += float64(clock() - start)
		}
		for i := range order {
			order[i] = (order[i] + 1) % len(turns)
		}
		controls = append(controls, cost[control]/cost[reference])
		subjects = append(subjects, cost[subject]/cost[reference])
		referenceTotal += cost[reference]
		subjectTotal += cost[subject]
	}
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(median(subjects), "etcdx-ratio")
	b.ReportMetric(subjectTotal/referenceTotal, "etcdx-total-ratio")
	b.ReportMetric(median(controls), "control-ratio")
}

func median(values []float64) float64 {
	slices.Sort(values)
	return (values[(len(values)-1)/2] + values[len(values)/2]) / 2
}
