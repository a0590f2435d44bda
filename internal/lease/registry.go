package lease

import (
	"context"
	"maps"
	"slices"
	"sync"
	"time"
)

// closeWait is how long Close gives streams to end cleanly. A frozen member must not
// hold it up.
const closeWait = 500 * time.Millisecond

// A Registry is what all the lease clients of one client share. The zero value is
// ready to use.
type Registry struct {
	ledger ledger

	mu       sync.Mutex
	renewers map[*renewer]struct{} // that have not stopped
	ending   map[*crew]struct{}
}

// A crew is the goroutines of one supervisor, which outlast it while its streams drain.
type crew struct {
	sync.WaitGroup
	ctx    context.Context // ends once they have returned, or to make them
	cancel context.CancelFunc
}

// newCrew returns a crew whose context has ctx's values.
func newCrew(ctx context.Context) *crew {
	c := new(crew)
	c.ctx, c.cancel = context.WithCancel(context.WithoutCancel(ctx))
	return c
}

func (g *Registry) locked(f func()) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.renewers == nil {
		g.renewers, g.ending = make(map[*renewer]struct{}), make(map[*crew]struct{})
	}
	f()
}

func (g *Registry) add(r *renewer)    { g.locked(func() { g.renewers[r] = struct{}{} }) }
func (g *Registry) remove(r *renewer) { g.locked(func() { delete(g.renewers, r) }) }

func (g *Registry) active() (renewers []*renewer) {
	g.locked(func() { renewers = slices.Collect(maps.Keys(g.renewers)) })
	return renewers
}

// dismiss takes the crew of a supervisor that has stopped, and has Close wait for it.
func (g *Registry) dismiss(c *crew) {
	g.locked(func() { g.ending[c] = struct{}{} })
	go func() {
		c.Wait()
		g.locked(func() { delete(g.ending, c) })
		c.cancel()
	}()
}

// awaitEnding waits for the streams that are ending, and cancels those that are slow to.
func (g *Registry) awaitEnding() {
	var crews []*crew
	g.locked(func() { crews = slices.Collect(maps.Keys(g.ending)) })
	limit := time.AfterFunc(closeWait, func() {
		for _, c := range crews {
			c.cancel()
		}
	})
	defer limit.Stop()
	for _, c := range crews {
		<-c.ctx.Done()
	}
}
