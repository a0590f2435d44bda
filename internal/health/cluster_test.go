package health

import (
	"testing"
	"time"
)

func TestWhichClusterTheBallotsChoose(t *testing.T) {
	const ours, other = 1, 2
	var (
		fresh, settled, astray = Vote{}, Vote{cluster: ours, home: ours}, Vote{cluster: other, home: ours}

		us, them, down = Ballot{Cluster: ours}, Ballot{Cluster: other}, Ballot{}
		open, gone     = Ballot{Open: true}, Ballot{Cluster: ours, Away: voteLife}
		restarting     = Ballot{Cluster: ours, Away: voteLife - 1}
		working        = Ballot{Cluster: ours, quorum: true}
	)
	for name, tc := range map[string]struct {
		vote    Vote
		ballots []Ballot
		waited  time.Duration
		want    uint64
	}{
		"a majority needs no wait":            {fresh, []Ballot{us, us, open}, 0, ours},
		"one of three waits":                  {fresh, []Ballot{them, open, open}, 0, 0},
		"but not for long":                    {fresh, []Ballot{them, open, open}, firstChoiceTimeout, other},
		"nor for endpoints that are down":     {fresh, []Ballot{them, down, down}, 0, other},
		"a tie changes nothing":               {settled, []Ballot{them, us}, time.Hour, ours},
		"a member that restarts still counts": {settled, []Ballot{them, gone, restarting}, time.Hour, ours},
		"members that stay away do not":       {settled, []Ballot{them, gone, gone}, changeTimeout, other},
		"but they get time to come back":      {settled, []Ballot{them, gone, gone}, 0, ours},
		"a majority elsewhere wins":           {settled, []Ballot{them, them, us}, 0, other},
		"a tie goes to the first cluster":     {astray, []Ballot{them, working, gone}, 0, ours},
		"unless that has no quorum":           {astray, []Ballot{them, us, gone}, time.Hour, other},
	} {
		start := time.Unix(1000, 0)
		vote := tc.vote.Count(tc.ballots, false, start).Count(tc.ballots, false, start.Add(tc.waited))
		if got := vote.Cluster(); got != tc.want {
			t.Errorf("%s: got %d, want %d", name, got, tc.want)
		}
	}
}

func TestATieDoesNotGoBackToAClusterThatAMajorityHasOverruled(t *testing.T) {
	now, stray, real := time.Unix(1000, 0), Ballot{Cluster: 1, quorum: true}, Ballot{Cluster: 2}
	vote := Vote{}.Count([]Ballot{stray, {}, {}}, false, now)
	vote = vote.Count([]Ballot{stray, real, real}, false, now)
	if got := vote.Count([]Ballot{stray, real, {}}, false, now).Cluster(); got != real.Cluster {
		t.Errorf("the client is in cluster %d", got)
	}
}

func TestACallThatCannotWaitEndsTheFirstVote(t *testing.T) {
	ballots := []Ballot{{Cluster: 1}, {Open: true}, {Open: true}}
	if got := (Vote{}).Count(ballots, true, time.Unix(1000, 0)).Cluster(); got != 1 {
		t.Errorf("the client is in cluster %d", got)
	}
}

func TestOneStrayBehindAGatewayDoesNotMakeTheConnectionAStray(t *testing.T) {
	r, members := newRig(t, ms, ms)
	m := members[0]
	for range confirmations - 1 {
		m.Responded(Header{Cluster: 2}, r.now)
	}
	r.wait(0)
	r.expectState(m, Doubted)
	m.Responded(Header{Cluster: 1, Member: 1, Term: 1}, r.now)
	m.Responded(Header{Cluster: 2}, r.now)
	r.wait(0)
	r.expectState(m, Doubted)
	for range confirmations {
		m.Responded(Header{Cluster: 2}, r.now)
	}
	r.wait(0)
	r.expectState(m, Stray)
}

func TestAClientWhoseProbesAreAllSwallowedUsesItsMembersInTheEnd(t *testing.T) {
	r, _ := newRig(t)
	m := NewMember(r.now, ms)
	r.client.Endpoints, r.client.Vote = 2, Vote{}
	r.members, r.activity[m] = []*Member{m}, &Activity{Serving: true, ProbeLeft: true}
	m.ProbeSent(AskStatus, r.now)
	r.wait(time.Second)
	r.expectState(m, Unidentified)
	r.wait(blindAfter)
	r.expect("admitted", m.Verdict().State.Admitted(), true)
}
