package balancer

import (
	"testing"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
)

const ms = time.Millisecond

func TestTheAverageRisesQuicklyAndFallsSlowly(t *testing.T) {
	var p pace
	for _, step := range []struct{ took, want time.Duration }{{100 * ms, 100 * ms}, {500 * ms, 200 * ms}, {40 * ms, 190 * ms}} {
		if p.add(step.took, time.Now()); p.averageTime() != step.want {
			t.Errorf("after a call of %v it is %v, want %v", step.took, p.averageTime(), step.want)
		}
	}
}

func TestAConnectionIsJudgedByItsBestCallOfTheLastHalfMinute(t *testing.T) {
	var p pace
	start := time.Now()
	p.add(ms, start)
	for range minCalls {
		p.add(100*ms, start.Add(time.Second))
	}
	if p.clearlySlower(ms, start.Add(bestLife-ms)) {
		t.Error("a few slow calls have made it slow")
	}
	for range minCalls {
		p.add(100*ms, start.Add(bestLife))
	}
	if !p.clearlySlower(ms, start.Add(bestLife)) {
		t.Error("a quick call of long ago still counts")
	}
	if p.clearlySlower(ms, start.Add(2*bestLife)) {
		t.Error("it is passed over with no recent call to go by")
	}
}

func TestACallThatTheMemberFailsCountsAsSlow(t *testing.T) {
	for err, want := range map[error]time.Duration{rpctypes.ErrGRPCTimeout: failureTime, rpctypes.ErrGRPCLeaseNotFound: 0} {
		withRig(t, []string{"a"}, func(r *rig) {
			r.connect("a")
			conn, call := r.b.endpoints[0].main.conn, NewCall(r.t.Context())
			call.Steer(Route{Kind: Write}, time.Now())
			call.picked(conn, time.Now())
			call.failedOn(conn, err)
			if got := conn.paces[writes].averageTime(); got != want {
				r.t.Errorf("after %q the average is %v", err, got)
			}
		})
	}
}

func TestTheUsualTimeFallsWithTimeAndWithQuickCalls(t *testing.T) {
	var u usualTime
	start := time.Now()
	u.add(1600*ms, start)
	if got := u.at(start.Add(2 * time.Second)); got != 400*ms {
		t.Errorf("two seconds later it is %v", got)
	}
	if u.add(ms, start); u.at(start) != 1400*ms {
		t.Errorf("after a quick call it is %v", u.at(start))
	}
}
