package balancer

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/etcdx/etcdx/internal/health"
)

// tick is how often the monitor looks at the calls in flight, while new ones keep
// coming. None counts as late sooner, and it spares each call a timer.
const tick = 100 * time.Millisecond

// monitor runs the policy whenever something has happened or is due. In a client
// with nothing open, it sleeps.
func (g *group) monitor() {
	timer := time.AfterFunc(tick, g.notify)
	defer timer.Stop()
	for {
		select {
		case <-g.wake:
		case <-g.ctx.Done():
			return
		}
		if next := g.step(); next.IsZero() {
			timer.Stop()
		} else {
			timer.Reset(time.Until(next))
		}
	}
}

// step runs the policy once, and returns when to do so again, or zero.
func (g *group) step() time.Time {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.ctx.Err() != nil {
		return time.Time{}
	}
	now := time.Now()
	conns := g.collect()
	seen := g.observe(conns, now)
	seen.WantProof = g.wantProof.Swap(false) || seen.Held

	plan := g.policy.Step(now, seen.Demand)
	g.noQuorum.Store(plan.NoQuorum)
	g.follow(conns, plan)
	for _, c := range conns {
		g.runProbes(c)
	}
	for _, e := range slices.Clone(g.all) {
		g.maintain(e)
	}

	p, _ := g.newPicker()
	same := slices.Equal(p.own, g.picker.own) && slices.Equal(p.pending, g.picker.pending) &&
		p.cluster == g.picker.cluster && p.spreading == g.picker.spreading && fmt.Sprint(p.err) == fmt.Sprint(g.picker.err)
	if !same || seen.released || seen.Held && (g.outdated || now.Sub(g.published) >= tick) {
		g.publish()
	}
	return earliest(plan.Next, seen.next)
}

// collect tells the policy which endpoints and connections there are, and returns
// the connections.
func (g *group) collect() []*Conn {
	g.draining = slices.DeleteFunc(g.draining, func(c *Conn) bool { return c.meter.closed.Load() })
	g.policy.Endpoints, g.policy.Draining = nil, nil
	conns := slices.Clone(g.draining)
	for _, c := range g.draining {
		g.policy.Draining = append(g.policy.Draining, c.health)
	}
	for _, e := range g.all {
		g.policy.Endpoints = append(g.policy.Endpoints, &e.health)
		for _, l := range []*link{e.link, e.spare} {
			if l != nil && l.conn != nil {
				conns = append(conns, l.conn)
			}
		}
	}
	return conns
}

// An observation is what the calls in flight say about the whole client.
type observation struct {
	health.Demand
	released bool      // a held call has waited for as long as it will
	next     time.Time // when to look at the calls again
}

// observe brings each connection's Usage up to date.
func (g *group) observe(conns []*Conn, now time.Time) (seen observation) {
	p := g.pool
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, c := range conns {
		c.health.Usage = health.Usage{
			Streams: len(c.streams) > 0, Proved: c.proved.load(), Doubted: c.doubted.load(),
			WriteLatency: c.writeLatency(now), Traffic: c.meter.traffic(),
		}
	}
	seen.Calls = p.begun || p.first != nil
	p.armed, p.begun = p.begun, false
	for f := p.first; f != nil; f = f.next {
		if c := f.call.Conn(); c != nil && c.endpoint.group == g && !f.call.Blocked() {
			u, sent := &c.health.Usage, f.sent()
			if u.OldestCall = earliest(u.OldestCall, sent); sent.After(u.Proved) {
				u.OldestUnproved = earliest(u.OldestUnproved, sent)
			}
			continue
		}
		p.armed = true // to see where it goes
		seen.Held = seen.Held || f.call.Blocked() && g.picker.err == nil
		if at := f.call.releaseAt.load(); at.After(now) {
			seen.next = earliest(seen.next, at)
		} else if !at.IsZero() {
			f.call.releaseAt.clear()
			seen.released = true
		}
	}
	if p.armed {
		seen.next = earliest(seen.next, now.Add(tick))
	}
	return seen
}

// follow passes the policy's advice on to the calls and streams.
func (g *group) follow(conns []*Conn, plan health.Plan) {
	p, cluster := g.pool, g.policy.Cluster
	was := p.cluster.Swap(cluster)
	if was != cluster && was != 0 {
		g.mu.Defer(func() { p.cfg.ClusterChanged(was, cluster) })
	}

	p.mu.Lock()
	defer p.mu.Unlock()
	for _, c := range conns {
		c.cluster.Store(c.health.Cluster())
		c.gateway.Store(c.health.Gateway())
		advice := &c.health.Advice
		if was != cluster {
			g.tellStreams(c, Stream.ClusterChosen)
		}
		if badFor := advice.MoveStreams; badFor > 0 {
			g.tellStreams(c, func(s Stream) { s.Move(badFor) })
		}
		if plan.Leaderless {
			g.tellStreams(c, Stream.NoLeader)
		}
		if advice.MoveReads.IsZero() && advice.MoveLightReads.IsZero() && advice.Abandon.IsZero() {
			continue
		}
		for f := p.first; f != nil; f = f.next {
			if f.call.Conn() == c {
				f.follow(c, advice)
			}
		}
	}
}

func (f *Flight) follow(c *Conn, advice *health.Advice) {
	sent, kind := f.sent(), f.call.route.Kind
	moves := (kind == Read || kind == LightRead) && !sent.After(advice.MoveReads) || kind == LightRead && sent.Before(advice.MoveLightReads)
	if moves && !f.moved {
		f.moved = true
		f.handler.Move(c)
	}
	if f.since.IsZero() {
		sent = f.call.began.load() // the time for which it was held counts
	}
	if !sent.After(advice.Abandon) {
		f.handler.Abandon()
	}
}

func (g *group) tellStreams(c *Conn, tell func(Stream)) {
	streams := slices.Collect(maps.Keys(c.streams))
	g.mu.Defer(func() {
		for _, s := range streams {
			tell(s)
		}
	})
}

func (g *group) runProbes(c *Conn) {
	for _, p := range c.health.Cancel {
		if cancel := c.probes[p]; cancel != nil {
			cancel()
		}
	}
	for _, p := range c.health.Start {
		ctx, cancel := context.WithCancel(g.ctx)
		c.probes[p] = cancel
		go func() {
			defer cancel()
			g.probe(ctx, c, p)
		}()
	}
}

func (g *group) probe(ctx context.Context, c *Conn, p *health.Probe) {
	began := time.Now()
	result := g.pool.cfg.Probe(ctx, c, p.Kind, func() {
		g.mu.Lock()
		defer g.mu.Unlock()
		c.health.Traffic = c.meter.traffic()
		if c.health.Sent(p, time.Now()) {
			g.notify()
		}
	})

	g.mu.Lock()
	defer g.mu.Unlock()
	delete(c.probes, p)
	if result.Outcome == health.Quorum {
		c.proved.advance(began)
	}
	c.health.Traffic = c.meter.traffic()
	c.health.Done(p, result, time.Now())
	g.outdated = true
	g.notify()
}

// maintain carries out the advice for one endpoint, and reports its state.
func (g *group) maintain(e *endpoint) {
	switch e.health.Action {
	case health.OpenSpare:
		if l, err := g.newLink(e); err == nil {
			e.spare = l
		}
	case health.CloseSpare:
		g.closeSpare(e)
	case health.PromoteSpare:
		g.shutDown(e.link)
		e.link, e.spare = e.spare, nil
		g.notify()
	}
	if e.health.Removed {
		if c := e.health.Conn; !c.Streams && c.OldestCall.IsZero() {
			g.remove(e)
		}
		return
	}
	if was := e.reported; was != e.health.Status.State {
		ep := g.describe(e)
		e.reported = ep.Status.State
		g.mu.Defer(func() { g.pool.cfg.MemberChanged(ep, was) })
		g.broadcast()
	}
}

// earliest returns the earlier time, where zero means never.
func earliest(a, b time.Time) time.Time {
	if b.IsZero() || !a.IsZero() && a.Before(b) {
		return a
	}
	return b
}
