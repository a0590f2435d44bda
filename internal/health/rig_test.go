package health

import (
	"testing"
	"time"
)

const ms = time.Millisecond

// A rig is a client that makes calls to members of cluster 1, and a clock.
type rig struct {
	t        *testing.T
	now      time.Time
	client   Client
	members  []*Member
	activity map[*Member]*Activity
}

// newRig returns members that have been healthy for a while, with these round trips.
func newRig(t *testing.T, roundTrips ...time.Duration) (*rig, []*Member) {
	r := &rig{t: t, now: time.Unix(1000, 0), activity: make(map[*Member]*Activity)}
	r.client = Client{Interval: time.Second, Calling: true, Endpoints: len(roundTrips), Vote: Vote{cluster: 1, home: 1, named: true}}
	for i, roundTrip := range roundTrips {
		m := NewMember(r.now, roundTrip)
		r.members, r.activity[m] = append(r.members, m), &Activity{Serving: true, ProbeLeft: true}
		r.probe(m, AskStatus, Result{Outcome: Answered, Header: Header{Cluster: 1, Member: uint64(i + 1), Term: 1}, Took: roundTrip})
		for range laggingSamples {
			r.proves(m, roundTrip)
		}
	}
	r.wait(time.Minute)
	return r, r.members
}

// wait lets time pass, and then has a review.
func (r *rig) wait(d time.Duration) {
	r.now = r.now.Add(d)
	for _, m := range r.members {
		m.Observed(*r.activity[m], r.now)
	}
	Review(r.members, r.client, r.now)
}

// probe has a probe sent now, and answered after result.Took.
func (r *rig) probe(m *Member, q Question, result Result) {
	result.Sent = r.now
	m.ProbeSent(q, r.now)
	r.now = r.now.Add(result.Took)
	m.ProbeEnded(q, result, r.now)
	r.wait(0)
}

func (r *rig) proves(m *Member, took time.Duration) {
	r.probe(m, ReadQuorum, Result{Outcome: Quorum, Took: took})
}

// hang has a probe sent that is never answered, and waits until it is overdue.
func (r *rig) hang(m *Member) { r.wait(m.ProbeSent(ReadQuorum, r.now) + ms) }

func (r *rig) echoes(m *Member) {
	m.ProbeEnded(Echo, Result{Outcome: Answered}, r.now)
	r.wait(0)
}

func (r *rig) makeGateway(m *Member) {
	m.Responded(Header{Cluster: 1, Member: 99, Term: 1}, r.now)
}

// needsCopy reports whether a cheap read that m got a second ago would be copied.
func (r *rig) needsCopy(m *Member) bool { return m.NeedsCopy(r.now.Add(-time.Second), 0) }

func (r *rig) expectState(m *Member, want State) {
	r.t.Helper()
	if got := m.Verdict().State; got != want {
		r.t.Errorf("the state is %d, want %d", got, want)
	}
}

func (r *rig) expect(what string, got, want bool) {
	r.t.Helper()
	if got != want {
		r.t.Errorf("%s is %t", what, got)
	}
}
