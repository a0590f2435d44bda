package health

import (
	"errors"
	"testing"
	"time"
)

func TestEachFaultHasItsState(t *testing.T) {
	answers := func(o Outcome) func(*rig, *Member) {
		return func(r *rig, m *Member) { r.probe(m, ReadQuorum, Result{Outcome: o}) }
	}
	for name, tc := range map[string]struct {
		fault func(*rig, *Member)
		want  State
	}{
		"none":               {func(*rig, *Member) {}, Sound},
		"probes are refused": {answers(Unsupported), Sound},
		"a call is late":     {func(r *rig, m *Member) { m.CallLate(LateCall{}, r.now) }, Doubted},
		"but overtaken":      {func(r *rig, m *Member) { m.CallLate(LateCall{Overtaken: true}, r.now) }, Sound},
		"a call is missed":   {func(r *rig, m *Member) { m.CallMissed(r.now.Add(-5*ms), r.now) }, Doubted},
		"a call fails":       {func(r *rig, m *Member) { m.CallFailed(r.now) }, Doubted},
		"a call is refused":  {func(r *rig, m *Member) { m.CallRefused(errors.New("no leader"), r.now) }, NoLeader},
		"no leader":          {answers(Leaderless), NoLeader},
		"a proxy fails":      {answers(Failed), Failing},
		"a learner":          {answers(NotVoter), Learner},
		"frozen":             {(*rig).hang, Silent},
		"its disk hangs":     {func(r *rig, m *Member) { r.hang(m); r.echoes(m) }, Stuck},
		"so behind a gateway": {func(r *rig, m *Member) {
			r.makeGateway(m)
			r.hang(m)
			r.echoes(m)
		}, Failing},
		"it is closing": {func(r *rig, m *Member) { m.Closing(r.now) }, Failing},
	} {
		t.Run(name, func(t *testing.T) {
			r, members := newRig(t, ms)
			tc.fault(r, members[0])
			r.wait(0)
			r.expectState(members[0], tc.want)
		})
	}
}

func TestWorkLeavesAMemberOnlyForAPeerThatHasDoneBetterSince(t *testing.T) {
	for name, tc := range map[string]struct {
		then   func(r *rig, m, peer *Member)
		leaves bool
	}{
		"the peer has not been asked":               {func(r *rig, _, _ *Member) { r.wait(time.Second) }, false},
		"the peer proves a quorum":                  {func(r *rig, _, peer *Member) { r.proves(peer, ms); r.wait(ms) }, true},
		"all were slow, and the peer is just first": {func(r *rig, _, peer *Member) { r.proves(peer, time.Second) }, false},
		"all were slow, but that is long ago": {func(r *rig, _, peer *Member) {
			r.proves(peer, time.Second)
			r.wait(time.Second)
			r.wait(time.Second)
		}, true},
		"the peer has become troubled too": {func(r *rig, _, peer *Member) { r.proves(peer, ms); r.hang(peer) }, false},
		"a large message is arriving": {func(r *rig, m, peer *Member) {
			r.activity[m].MidMessage, r.activity[m].StallsAt = true, r.now.Add(time.Second)
			r.proves(peer, ms)
			r.wait(10 * ms)
		}, false},
		"the probe's answer may be queued behind events": {func(r *rig, m, peer *Member) {
			r.activity[m].Received, r.activity[m].StallsAt = 1<<20, r.now.Add(time.Second)
			r.proves(peer, ms)
			r.wait(10 * ms)
		}, false},
		"a later call has succeeded on the member": {func(r *rig, m, peer *Member) {
			r.proves(peer, ms)
			r.activity[m].ProvedAt = r.now
			r.wait(10 * ms)
		}, false},
		"it is silent for long, and the peer has no leader": {func(r *rig, _, peer *Member) {
			r.wait(goneAfter)
			r.probe(peer, ReadQuorum, Result{Outcome: Leaderless})
		}, true},
	} {
		t.Run(name, func(t *testing.T) {
			r, members := newRig(t, ms, ms)
			r.hang(members[0])
			tc.then(r, members[0], members[1])
			r.expect("leaving", r.needsCopy(members[0]), tc.leaves)
		})
	}
}

func TestAMemberIsNotBlamedForTimeInWhichTheClientHeldItsProbeUp(t *testing.T) {
	for name, holdUp := range map[string]func(*Activity){
		"the process was paused":          func(a *Activity) { a.Paused = true },
		"an interceptor has kept it back": func(a *Activity) { a.ProbeLeft = false },
	} {
		t.Run(name, func(t *testing.T) {
			r, members := newRig(t, ms)
			members[0].ProbeSent(ReadQuorum, r.now)
			holdUp(r.activity[members[0]])
			r.wait(time.Minute)
			r.expectState(members[0], Sound)
		})
	}
}

func TestStreamsWaitLongerToMoveWhenThePeersAreSlowToo(t *testing.T) {
	for peerTook, moves := range map[time.Duration]bool{ms: true, 40 * ms: false} {
		r, members := newRig(t, ms, ms)
		r.hang(members[0])
		r.proves(members[1], peerTook)
		r.wait(MoveGrace + 10*ms)
		r.expect("moving", members[0].Verdict().MoveStreams, moves)
		r.wait(100 * ms)
		r.expect("moving in the end", members[0].Verdict().MoveStreams, true)
	}
}

func TestAMemberThatWorkHasHadToLeaveNeedsThreeGoodProbes(t *testing.T) {
	r, members := newRig(t, ms, ms)
	m := members[0]
	r.hang(m)
	r.proves(members[1], ms)
	r.wait(time.Second)
	for _, want := range []State{Degraded, Degraded, Sound} {
		r.proves(m, ms)
		r.expectState(m, want)
	}
}

func TestAMemberLagsOnlyByFiguresThatAreNewerThanItsOwn(t *testing.T) {
	r, members := newRig(t, ms, 500*ms)
	peer, m := members[0], members[1]
	r.activity[m].Occupied = true
	r.proves(m, 500*ms)
	r.wait(time.Second)
	r.expect("moving on old figures", m.Verdict().MoveStreams, false)
	r.expect("asking the peer", peer.Verdict().Probe == ReadQuorum, true)
	r.proves(peer, ms)
	r.wait(time.Second)
	r.expect("moving on new figures", m.Verdict().MoveStreams, true)
}

func TestAQuickCallShowsThatAMemberIsNoLongerSlow(t *testing.T) {
	r, members := newRig(t, ms, 500*ms)
	r.expectState(members[1], Degraded)
	r.activity[members[1]].ProvedAt, r.activity[members[1]].ProofTook = r.now, ms
	r.wait(ms)
	r.expectState(members[1], Sound)
}

func TestACostlyReadIsCopiedOnlyOnAGatewayThatHasLatelyLostAProbe(t *testing.T) {
	r, members := newRig(t, ms)
	m := members[0]
	r.makeGateway(m)
	overtakenScanIsCopied := func() bool {
		sent := r.now
		r.wait(time.Second)
		r.proves(m, ms)
		return m.NeedsCopy(sent, MoveGrace)
	}
	r.expect("copying with no loss", overtakenScanIsCopied(), false)
	r.hang(m)
	m.ProbeEnded(ReadQuorum, Result{Outcome: Quorum, Sent: r.now}, r.now) // a copy's answer
	r.expect("copying after a loss", overtakenScanIsCopied(), true)
	r.wait(lossyFor)
	r.expect("copying long after it", overtakenScanIsCopied(), false)
}

func TestOnlyAClientWithWorkToMoveProbesThePeersOfATroubledMember(t *testing.T) {
	for _, tc := range []struct{ calling, occupied bool }{{false, false}, {true, false}, {false, true}} {
		r, members := newRig(t, ms, ms)
		r.client.Calling, r.activity[members[0]].Occupied = tc.calling, tc.occupied
		r.hang(members[0])
		r.expect("probing", members[1].Verdict().Probe == ReadQuorum, tc.calling || tc.occupied)
	}
}

func TestClientsWithStreamsProbeOnTheSameTicksOfTheClock(t *testing.T) {
	var due []time.Time
	for _, offset := range []time.Duration{10 * ms, 200 * ms} {
		r, members := newRig(t, ms)
		r.activity[members[0]].Occupied = true
		r.wait(offset)
		r.proves(members[0], ms)
		due = append(due, members[0].Verdict().NextReview)
	}
	if due[0].IsZero() || !due[0].Equal(due[1]) {
		t.Errorf("the next probes are due at %v", due)
	}
}

func TestABusyClusterIsNotProbedHarder(t *testing.T) {
	r, members := newRig(t, ms)
	r.proves(members[0], 400*ms)
	if timeout := members[0].ProbeSent(ReadQuorum, r.now); timeout != Timeout(400*ms) {
		t.Errorf("just after a slow answer, a probe has %v", timeout)
	}
}

func TestWritesThatWereAnsweredDoNotPutOffTheEndOfCallsToADeadMember(t *testing.T) {
	r, members := newRig(t, ms)
	m, activity := members[0], r.activity[members[0]]
	m.CallLate(LateCall{}, r.now)
	activity.ProvedAt = r.now.Add(ms) // a later call ends the doubt before a probe is sent
	r.wait(2 * ms)
	activity.Written = 1 << 30

	sent := r.now
	m.CallLate(LateCall{Written: activity.Written}, r.now)
	r.hang(m)
	r.wait(DeadAfter)
	r.expect("the call is lost", m.Lost(sent), true)
}

func TestASlowProbeExcusesTheNextUnlessWritesAreLateToo(t *testing.T) {
	for writeIsLate, want := range map[bool]State{false: Failing, true: Stuck} {
		r, members := newRig(t, ms)
		m := members[0]
		r.proves(m, 2*time.Second)
		r.wait(5 * time.Second)
		if writeIsLate {
			m.LeaderSuspected(r.now)
		}
		r.hang(m)
		r.echoes(m)
		r.expectState(m, want)
	}
}
