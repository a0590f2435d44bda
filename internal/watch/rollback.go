package watch

import (
	"fmt"
	"time"

	"github.com/etcdx/etcdx/internal/errclass"
	"github.com/etcdx/etcdx/internal/event"
	"github.com/etcdx/etcdx/internal/stream"
)

// rollbackReadings is how many quorum reads in a row must show a rollback.
const rollbackReadings = 2

// A historyCheck looks for a rollback below what one watch has reached.
type historyCheck struct {
	reached int64
	// since is a time, on the group's clock, by which the watch had reached that.
	since time.Duration
	below uint8 // readings in a row, sent since then, that showed less
}

// checkHistory ends the watches whose history has been rolled back. A lagging
// member shows old revisions too, so the only proof is a linearizable read that
// was sent after the watch had seen a newer one.
func (g *group) checkHistory(c stream.Cluster, now time.Time) {
	fresh := c.Linearizable && c.Revision > 0 && c.ReadAt.After(g.lastReading)
	if fresh {
		g.lastReading = c.ReadAt
	}
	sent, elapsed, found := c.ReadAt.Sub(g.began), now.Sub(g.began), false
	for w := range g.set.watches {
		switch h := &w.history; {
		case !w.begun:
		case fresh && sent > h.since && c.Revision < h.reached:
			h.below++
			found = found || h.below == rollbackReadings
		case h.reached != w.next-1:
			*h = historyCheck{reached: w.next - 1, since: elapsed}
		case fresh:
			h.below = 0
		}
	}
	if found {
		why := fmt.Sprintf("revision %d is below what the watch had reached", c.Revision)
		g.rolledBack(func(w *watch) bool { return w.history.below == rollbackReadings }, why)
	}
}

// rolledBack ends the watches that match. The others go on in the new history.
func (g *group) rolledBack(match func(*watch) bool, why string) {
	err := fmt.Errorf("%w: its history was rolled back: %s; list again and start a new watch", errclass.ErrClusterChanged, why)
	g.Report(nil, event.ClusterChanged, err)
	g.set.endIf(match, err)
	g.mark = nil
}
