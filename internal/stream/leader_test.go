package stream

import (
	"testing"
	"time"
)

func TestTheWaitForALeaderCountsFromWhenAStreamLastWorked(t *testing.T) {
	now := time.Now()
	for name, tc := range map[string]struct {
		worked time.Time
		want   time.Duration
	}{
		"never":        {time.Time{}, leaderTimeout},
		"a second ago": {now.Add(-time.Second), leaderTimeout - time.Second},
		"long ago":     {now.Add(-time.Hour), lastRound},
	} {
		var w LeaderWait
		w.Refused(tc.worked, now)
		w.Refused(time.Time{}, now.Add(time.Millisecond)) // which must not prolong it
		if end := now.Add(tc.want); w.Over(end.Add(-1)) || !w.Over(end) {
			t.Errorf("%s: the wait is %v, want %v", name, w.Deadline().Sub(now), tc.want)
		}
		if w.Reset(); w.Over(now.Add(time.Hour)) {
			t.Errorf("%s: the wait ran out after a leader was found", name)
		}
	}
}
