package pool

import (
	"context"
	"slices"
	"time"
)

const (
	// moveGrace lets an answer that is already on its way clear a member
	// before its streams are moved.
	moveGrace = 100 * time.Millisecond
	// pauseSlack is how late the monitor's timer may fire before the silence
	// of others is put down to this process.
	pauseSlack = 250 * time.Millisecond
	// darkAfter is how long a member is silent before a second connection is
	// tried.
	darkAfter = 3 * time.Second
	// leaderlessAfter, with the last round of attempts that follows, makes
	// about the 3 s that etcd itself waits before it ends a stream.
	leaderlessAfter = 2500 * time.Millisecond
	// probeLimit ends a probe that was lost on a connection that works.
	probeLimit = 30 * time.Second
)

// noteCall keeps all members in use for the next interval.
func (b *members) noteCall(now time.Time) {
	if b.interval > 0 && now.Sub(b.lastCall.load()) > b.interval/4 {
		b.lastCall.store(now)
		b.kick()
	}
}

// monitor probes the members that are in use. With none in use, it sleeps.
func (b *members) monitor() {
	var next time.Time
	for {
		var due <-chan time.Time
		if !next.IsZero() {
			due = time.After(time.Until(next))
		}
		select {
		case <-due:
		case <-b.wake:
		case <-b.ctx.Done():
			return
		}
		now := time.Now()
		paused := !next.IsZero() && now.Sub(next) > pauseSlack
		r := round{members: b, now: now, tethers: b.pool.tethersByMember()}
		next = r.run(paused)
	}
}

// A round is one look at all members.
type round struct {
	*members
	now     time.Time
	tethers map[*Member][]*tether
	next    time.Time // when to look again
}

// reached reports whether t has come, and otherwise asks for a round at t.
func (r *round) reached(t time.Time) bool {
	if !t.After(r.now) {
		return true
	}
	if r.next.IsZero() || t.Before(r.next) {
		r.next = t
	}
	return false
}

func (r *round) run(paused bool) time.Time {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.ctx.Err() != nil {
		return time.Time{}
	}
	connected := slices.DeleteFunc(slices.Clone(r.list), func(m *Member) bool { return !m.dial.Connected })

	for _, m := range slices.Clone(r.removed) {
		if len(r.tethers[m]) == 0 {
			r.retire(m)
		}
	}
	watched := slices.Concat(connected, r.removed)

	// trouble is when a member with streams last went bad. They need a healthy
	// member to go to, so then all members are in use.
	var trouble time.Time
	for _, m := range watched {
		r.listen(m, paused)
		if v := &m.vitals; v.condition.bad() && len(r.tethers[m]) > 0 && v.badSince.After(trouble) {
			trouble = v.badSince
		}
	}
	calling := r.now.Sub(r.lastCall.load()) < r.interval
	for _, m := range watched {
		if calling || !trouble.IsZero() || len(r.tethers[m]) > 0 {
			r.probeIfDue(m, trouble)
		}
		r.moveStreams(m, connected)
	}
	for _, m := range connected {
		r.replaceIfDark(m)
	}
	r.endLeaderless(watched)
	return r.next
}

// listen finds out whether m has gone silent.
func (r *round) listen(m *Member, paused bool) {
	v := &m.vitals
	if v.asked.IsZero() {
		return
	}
	if paused && v.condition != Silent {
		v.asked = r.now
	}
	switch silent := r.reached(v.silentAt(m.heard.load())); {
	case silent && v.condition != Silent:
		v.fail(Silent, r.now)
		r.report(m, Silent)
		r.publish()
	case !silent && v.condition == Silent:
		v.condition = Unchecked // it answers calls, if not yet the probe
		r.publish()
	}
}

func (r *round) probeIfDue(m *Member, trouble time.Time) {
	if m.endProbe != nil {
		return
	}
	v := &m.vitals
	needsNews := !v.condition.bad() && v.asked.IsZero() && v.answered.Before(trouble)
	if needsNews || r.reached(v.probeDue(m.worked.load(), r.interval)) {
		r.probe(m)
	}
}

func (r *round) probe(m *Member) {
	b, sent := r.members, r.now
	live, endProbe := context.WithCancel(b.ctx)
	m.endProbe = endProbe
	m.vitals.probing(sent)
	r.reached(m.vitals.silentAt(m.heard.load()))
	go func() {
		defer endProbe()
		ctx, cancel := context.WithTimeout(live, probeLimit)
		defer cancel()
		result := b.pool.cfg.Probe(NewCall(ctx, Route{Only: m}))

		b.mu.Lock()
		defer b.mu.Unlock()
		if live.Err() == nil { // else the result is about a connection that is gone
			m.endProbe = nil
			b.probed(m, result, sent, time.Now())
		}
	}()
}

func (b *members) probed(m *Member, result Condition, sent, now time.Time) {
	v := &m.vitals
	before := *v
	v.probed(result, sent, now)
	if result == Healthy || result == Proxy {
		m.proxy.Store(result == Proxy)
		m.worked.store(now)
		if took := max(now.Sub(sent), 1); b.nearest == 0 || took < b.nearest {
			b.nearest = took
		}
	}
	if v.condition.bad() || v.condition == Healthy && v.probation == 0 {
		b.report(m, v.condition)
	}
	if v.condition != before.condition || v.probation != before.probation {
		b.publish()
		return
	}
	b.signal()
	b.kick()
}

func (r *round) moveStreams(m *Member, connected []*Member) {
	v := &m.vitals
	if !v.condition.bad() || len(r.tethers[m]) == 0 {
		return
	}
	var chased chase
	if v.condition == Silent {
		chased = r.chase.continuedBy(v.badSince, r.interval)
	}
	if !r.reached(v.badSince.Add(moveGrace + chased.delay())) {
		return
	}
	i := slices.IndexFunc(connected, func(other *Member) bool { return other.vitals.outshines(v) })
	switch {
	case i < 0:
	case v.condition == Silent:
		r.cut(m)
		if !m.movedFor.Equal(v.badSince) {
			m.movedFor, r.chase = v.badSince, chase{moves: chased.moves + 1, last: r.now}
		}
	case !v.answered.Before(connected[i].vitals.answered):
		r.cut(m)
	case m.endProbe == nil:
		// After an election it may have a leader again too, so ask once more.
		r.probe(m)
	}
}

func (r *round) cut(m *Member) {
	for _, t := range r.tethers[m] {
		r.mu.Defer(func() { t.cut(ErrMoved) })
	}
}

// replaceIfDark swaps a silent connection for a new one to the same endpoint,
// once that has answered and the old one still has not. A member that is only
// frozen or slow keeps its connection, and the calls on it.
func (r *round) replaceIfDark(m *Member) {
	spare := m.spare
	switch {
	case m.vitals.condition != Silent:
		r.retire(spare)
		m.spare = nil
	case spare == nil:
		if r.reached(m.vitals.badSince.Add(darkAfter)) {
			if spare, err := r.connect(m.addrs); err == nil {
				spare.isSpare = true
				m.spare = spare
			}
		}
	case !spare.dial.Connected:
	case spare.vitals.condition == Unchecked:
		r.probeIfDue(spare, time.Time{})
	case r.reached(spare.vitals.checked.Add(minPatience)):
		m.spare, spare.isSpare, spare.reported = nil, false, m.reported
		for i := range r.list {
			if r.list[i] == m {
				r.list[i] = spare
			}
		}
		r.report(spare, spare.vitals.condition)
		r.cut(m)
		r.retire(m)
		r.publish()
	}
}

// endLeaderless ends the streams that need a leader when there has been none
// for a while. etcd does that too, but not for a stream on a silent member.
func (r *round) endLeaderless(connected []*Member) {
	hope := slices.ContainsFunc(connected, func(m *Member) bool { return !m.vitals.condition.bad() })
	told := slices.ContainsFunc(connected, func(m *Member) bool { return m.vitals.condition == Leaderless })
	// With no streams there may be no probes, so what is known goes stale.
	if hope || !told || len(r.tethers) == 0 {
		r.leaderless = time.Time{}
		return
	}
	if r.leaderless.IsZero() {
		r.leaderless = r.now
	}
	if !r.reached(r.leaderless.Add(leaderlessAfter)) {
		return
	}
	r.leaderless = time.Time{}
	for _, m := range connected {
		for _, t := range r.tethers[m] {
			if t.call.NeedsLeader {
				r.mu.Defer(func() { t.cut(ErrLeaderless) })
			}
		}
	}
}
