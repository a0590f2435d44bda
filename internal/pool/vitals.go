package pool

import "time"

// Condition is what is known of a member.
type Condition int

// The conditions. Those from Silent on are bad.
const (
	Unchecked Condition = iota
	Healthy
	// Proxy is a probe's word for a healthy member without a health service.
	Proxy
	Silent
	Leaderless
	Learner
	NotServing
	// Unreachable is reported for a member that cannot be connected to.
	Unreachable
)

func (c Condition) bad() bool { return c >= Silent }

func (c Condition) String() string {
	return [...]string{"unchecked", "healthy", "a proxy", "silent", "without a leader", "a learner", "not serving", "unreachable"}[c]
}

const (
	// A member is silent once a probe has gone unanswered for two of its recent
	// round trips, within these limits.
	minPatience = time.Second
	maxPatience = 4 * time.Second
	// probationProbes is how many good probes in a row a bad member needs
	// before it is preferred again, so that one that comes and goes stays out.
	probationProbes = 3
	// learnerFactor stretches the interval for a learner, which counts each
	// probe as a failed request and changes only when it is promoted.
	learnerFactor = 15
)

// vitals is the health of one connection. It knows neither network nor clock.
type vitals struct {
	condition Condition
	badSince  time.Time
	probation int // good probes still needed

	asked     time.Time // since when probes have gone unanswered, or zero
	checked   time.Time // when the latest probe ended
	answered  time.Time // when the latest probe that got an answer began
	roundTrip time.Duration
}

// probeDue returns when the member needs a probe, given when it last worked.
func (v *vitals) probeDue(worked time.Time, interval time.Duration) time.Time {
	last := v.checked
	switch {
	case v.condition == Learner:
		interval *= learnerFactor
	case !v.condition.bad() && v.probation == 0 && worked.After(last):
		last = worked
	}
	return last.Add(interval)
}

func (v *vitals) probing(now time.Time) {
	if v.asked.IsZero() {
		v.asked = now
	}
}

// probed takes the result of a probe that began at sent.
func (v *vitals) probed(result Condition, sent, now time.Time) {
	v.checked = now
	if result == Silent {
		return // silence is judged by its length alone
	}
	v.asked, v.answered = time.Time{}, sent
	v.roundTrip = min(max(now.Sub(sent), v.roundTrip/2), maxPatience/2)
	if result.bad() {
		v.fail(result, now)
		return
	}
	v.condition = Healthy
	v.probation = max(v.probation-1, 0)
}

func (v *vitals) fail(c Condition, now time.Time) {
	if v.condition != c {
		v.badSince = now
	}
	v.condition, v.probation = c, probationProbes
}

// silentAt returns when the member will count as silent, given when it was
// last heard from, or zero if it owes no answer. A member that is busy with
// other replies is not silent.
func (v *vitals) silentAt(heard time.Time) time.Time {
	if v.asked.IsZero() {
		return time.Time{}
	}
	if heard.Before(v.asked) {
		heard = v.asked
	}
	return heard.Add(max(2*v.roundTrip, minPatience))
}

// outshines reports whether v answered a probe well that began after other went
// bad. On a slow link, or in a client that was paused, that does not happen:
// the older probe's answer comes first.
func (v *vitals) outshines(other *vitals) bool {
	return v.condition == Healthy && !v.answered.Before(other.badSince)
}

// A chase is a run of moves in which each new member soon fell silent too. Then
// the streams are likely the cause: a large message on a thin link holds up the
// probe's answer, and each move starts it over.
type chase struct {
	moves int
	last  time.Time
}

// continuedBy returns c if a silence that began at since is part of it.
func (c chase) continuedBy(since time.Time, interval time.Duration) chase {
	if since.Sub(c.last) > 2*interval+maxPatience {
		return chase{}
	}
	return c
}

// delay returns how much longer to wait before the next move. It doubles, so
// that any message gets through in the end.
func (c chase) delay() time.Duration {
	if c.moves < 2 {
		return 0
	}
	return time.Second << min(c.moves-1, 10)
}
