package health

import (
	"testing"
	"time"
)

const ms = time.Millisecond

var start = time.Unix(1000, 0)

func at(d time.Duration) time.Time { return start.Add(d) }

// healthy returns a member whose probes have taken this long, up to the start.
func healthy(roundTrip time.Duration) *Member {
	m := NewMember(at(-time.Minute), roundTrip)
	m.RecordStatus(Result{Outcome: Answered, Header: Header{Cluster: 1, Term: 1}, Took: roundTrip}, 1, at(-time.Minute))
	for range laggingSamples {
		m.proves(-roundTrip, 0)
	}
	return &m
}

func (m *Member) proves(sent, answered time.Duration) {
	m.Record(Result{Outcome: Quorum, Sent: at(sent), Took: answered - sent}, at(answered))
}

func TestAMemberIsBehindOnlyAPeerThatHasDoneBetterSince(t *testing.T) {
	for name, tc := range map[string]struct {
		prepare func(m, peer *Member)
		now     time.Duration
		behind  bool
	}{
		"the peer proves a quorum after the timeout": {func(_, peer *Member) { peer.proves(110*ms, 111*ms) }, 111 * ms, true},
		"the peer's proof is from before it":         {func(_, peer *Member) { peer.proves(50*ms, 51*ms) }, time.Second, false},
		"all were slow, and the peer is just first":  {func(_, peer *Member) { peer.proves(110*ms, time.Second) }, time.Second, false},
		"all were slow, but that is long ago":        {func(_, peer *Member) { peer.proves(110*ms, time.Second) }, 2 * time.Second, true},
		"the peer has become troubled too": {func(_, peer *Member) {
			peer.proves(110*ms, 111*ms)
			peer.Asked = at(200 * ms)
		}, time.Second, false},
		"a transfer has stalled since the peer's proof": {func(m, peer *Member) {
			m.BulkUntil = at(time.Second)
			peer.proves(110*ms, 111*ms)
		}, 2 * time.Second, false},
		"a later call has succeeded on the member": {func(m, peer *Member) {
			peer.proves(110*ms, 111*ms)
			m.Prove(at(105*ms), 0, at(111*ms))
		}, 150 * ms, false},
	} {
		m, peer := healthy(ms), healthy(ms)
		m.Asked = start
		tc.prepare(m, peer)
		if got := Judge(m, []*Member{m, peer}, at(tc.now)).Behind; got != tc.behind {
			t.Errorf("%s: behind is %t", name, got)
		}
	}
}

func TestAMemberThatAnswersRanksAboveASilentOne(t *testing.T) {
	leaderless, stuck, silent := healthy(ms), healthy(ms), healthy(ms)
	leaderless.Record(Result{Outcome: Leaderless}, at(500*ms))
	stuck.Asked, stuck.Echoed, silent.Asked = start, at(110*ms), start
	for m, want := range map[*Member]Rating{
		leaderless: {Rank: Answering, Prospect: NoElected},
		stuck:      {Rank: Answering, Prospect: Stuck},
		silent:     {Rank: Silent, Prospect: Inconclusive},
	} {
		if got := Judge(m, nil, at(time.Second)); got.Rank != want.Rank || got.Prospect != want.Prospect {
			t.Errorf("got %+v, want %+v", got.Rating, want)
		}
	}
}

func TestOnlyAClientWithWorkToMoveProbesThePeersOfATroubledMember(t *testing.T) {
	m, peer := healthy(ms), healthy(ms)
	m.Asked = start
	for d, want := range map[Demand]bool{{}: false, {Calling: true}: true, {Occupied: true}: true} {
		if got := m.NeedsProofFrom(peer, d, at(time.Second)); got != want {
			t.Errorf("with %+v, got %t", d, got)
		}
	}
}

func TestAMemberLagsOnlyByFiguresThatAreNewerThanItsOwn(t *testing.T) {
	m, peer := healthy(500*ms), healthy(ms)
	peers := []*Member{m, peer}
	m.proves(0, 500*ms)
	if Judge(m, peers, at(500*ms)).Lagging {
		t.Error("it lags behind figures from before it became slow")
	}
	peer.proves(501*ms, 502*ms)
	if !Judge(m, peers, at(502*ms)).Lagging {
		t.Error("it does not lag behind a peer that is still quick")
	}
}

func TestChoose(t *testing.T) {
	const ours, other = 1, 2
	open, gone := Ballot{Open: true}, Ballot{Cluster: ours, Away: voteLife}
	for name, tc := range map[string]struct {
		current uint64
		ballots []Ballot
		waited  time.Duration
		want    uint64
	}{
		"a majority needs no wait":            {0, []Ballot{{Cluster: ours}, {Cluster: ours}, open}, 0, ours},
		"one of three waits":                  {0, []Ballot{{Cluster: other}, open, open}, 0, 0},
		"but not for long":                    {0, []Ballot{{Cluster: other}, open, open}, firstChoiceTimeout, other},
		"nor for endpoints that are down":     {0, []Ballot{{Cluster: other}, {}, {}}, 0, other},
		"a tie changes nothing":               {ours, []Ballot{{Cluster: other}, {Cluster: ours}}, time.Hour, ours},
		"a member that restarts still counts": {ours, []Ballot{{Cluster: other}, gone, {Cluster: ours, Away: voteLife - 1}}, time.Hour, ours},
		"members that stay away do not":       {ours, []Ballot{{Cluster: other}, gone, gone}, changeTimeout, other},
		"but they get time to come back":      {ours, []Ballot{{Cluster: other}, gone, gone}, 0, ours},
		"a majority elsewhere wins":           {ours, []Ballot{{Cluster: other}, {Cluster: other}, {Cluster: ours}}, 0, other},
	} {
		if got, _ := Choose(tc.current, tc.current, tc.ballots, tc.waited); got != tc.want {
			t.Errorf("%s: got %d, want %d", name, got, tc.want)
		}
	}
}
