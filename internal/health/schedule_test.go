package health

import (
	"errors"
	"testing"
	"time"
)

func TestAStreamOnATroubledMemberHasAnIdleClientKeepAskingThePeers(t *testing.T) {
	r, members := newRig(t, ms, ms)
	m, peer := members[0], members[1]
	r.client.Calling, r.activity[m].Occupied = false, true
	r.hang(m)
	r.probe(peer, ReadQuorum, Result{Outcome: Failed})
	r.wait(time.Second)
	r.expect("asking the peer again", peer.Verdict().Probe == ReadQuorum, true)
}

func TestAMemberWithNoLeaderGetsOneReadThatWaitsForOne(t *testing.T) {
	r, members := newRig(t, ms)
	m := members[0]
	r.probe(m, ReadQuorum, Result{Outcome: Leaderless})
	r.expect("awaiting", m.Verdict().AwaitLeader, true)
	m.ProbeSent(AwaitLeader, r.now)
	r.probe(m, ReadQuorum, Result{Outcome: Leaderless})
	r.expect("awaiting twice", m.Verdict().AwaitLeader, false)
	m.ProbeEnded(AwaitLeader, Result{Outcome: Quorum, Sent: r.now}, r.now)
	r.wait(0)
	r.expectState(m, Degraded)
}

func TestACallThatSucceedsEndsTheWaitForALeader(t *testing.T) {
	r, members := newRig(t, ms)
	r.probe(members[0], ReadQuorum, Result{Outcome: Leaderless})
	r.activity[members[0]].ProvedAt = r.now.Add(ms)
	r.wait(2 * ms)
	r.expectState(members[0], Degraded)
}

func TestARefusalJustAfterAProofIsCheckedBeforeItIsBelieved(t *testing.T) {
	r, members := newRig(t, ms)
	r.proves(members[0], ms)
	members[0].CallRefused(errors.New("no leader"), r.now)
	r.wait(0)
	r.expectState(members[0], Doubted)
}

func TestAProbeIsRepeatedOnlyOnAConnectionThatAnswers(t *testing.T) {
	r, members := newRig(t, ms)
	r.hang(members[0])
	r.expect("repeating on a silent one", members[0].Verdict().RepeatProbe, false)
	r.echoes(members[0])
	r.expect("repeating on a stuck one", members[0].Verdict().RepeatProbe, true)
}

func TestADistantMemberBehindANearProxyGetsTimeForItsFirstQuorumRead(t *testing.T) {
	now := time.Unix(1000, 0)
	m := NewMember(now, ms)
	m.ProbeSent(AskStatus, now)
	m.ProbeEnded(AskStatus, Result{Outcome: Answered, Sent: now, Took: 2 * time.Second}, now.Add(2*time.Second))
	if timeout := m.ProbeSent(ReadQuorum, now.Add(2*time.Second)); timeout < 2*time.Second {
		t.Errorf("it has %v", timeout)
	}
}

func TestAProbeThatWaitedForAnElectionDoesNotPutOffFailover(t *testing.T) {
	for term, leaves := range map[uint64]bool{1: false, 2: true} {
		r, members := newRig(t, ms, ms)
		r.hang(members[0])
		r.probe(members[1], ReadQuorum, Result{Outcome: Quorum, Header: Header{Cluster: 1, Member: 2, Term: term}, Took: time.Second})
		r.wait(10 * ms)
		r.expect("leaving", r.needsCopy(members[0]), leaves)
	}
}

func TestAReadWaitsLongerForItsCopyWhenThePeersAreSlowToo(t *testing.T) {
	r, members := newRig(t, ms, ms)
	r.hang(members[0])
	r.proves(members[1], 40*ms)
	r.wait(20 * ms)
	r.expect("copying at first", r.needsCopy(members[0]), false)
	r.wait(20 * ms)
	r.expect("copying in the end", r.needsCopy(members[0]), true)
}

func TestASecondConnectionIsTriedOnlyWhereItCouldDoBetter(t *testing.T) {
	stuck := func(r *rig, m *Member) {
		r.hang(m)
		r.wait(spareAfter)
		r.activity[m].LastByte = r.now
		r.echoes(m)
	}
	for name, tc := range map[string]struct {
		members int
		fault   func(*rig, *Member)
		want    bool
	}{
		"a connection that may be half-open": {2, func(r *rig, m *Member) { r.hang(m); r.wait(spareAfter) }, true},
		"but not yet":                        {2, (*rig).hang, false},
		"a proxy that fails": {2, func(r *rig, m *Member) {
			r.probe(m, ReadQuorum, Result{Outcome: Failed})
			r.wait(spareAfter)
		}, true},
		"a stuck member behind the only address": {1, stuck, true},
		"a stuck member beside another":          {2, stuck, false},
	} {
		t.Run(name, func(t *testing.T) {
			r, members := newRig(t, []time.Duration{ms, ms}[:tc.members]...)
			tc.fault(r, members[0])
			r.expect("trying", members[0].Verdict().TrySpare, tc.want)
		})
	}
}

func TestAMemberThatWasOnlyPausedKeepsItsConnection(t *testing.T) {
	r, members := newRig(t, ms, ms)
	old, spare := members[0], members[1]
	r.hang(old)
	r.proves(spare, ms)
	r.expect("switching at once", spare.Replaces(old), false)
	r.wait(minTimeout)
	r.expect("switching once the old one has had its chance", spare.Replaces(old), true)
}

func TestAStatusThatIsMissingIsAskedForAgainLessAndLessOften(t *testing.T) {
	r, members := newRig(t, ms)
	m := members[0]
	r.client.Calling, r.activity[m].Occupied = false, true
	for _, gap := range []time.Duration{time.Second, 2 * time.Second, 4 * time.Second} {
		r.probe(m, AskStatus, Result{Outcome: Answered, StatusMissing: true})
		r.wait(gap - ms)
		r.expect("asking early", m.Verdict().Probe == AskStatus, false)
		r.wait(ms)
		r.expect("asking in time", m.Verdict().Probe == AskStatus, true)
	}
	r.probe(m, AskStatus, Result{Outcome: Answered})
	r.wait(time.Hour)
	r.expect("asking once it is known", m.Verdict().Probe == AskStatus, false)
}
