package health

import (
	"testing"
	"time"
)

// A script steps a Policy on a clock of its own. Each connection answers its
// probes at once, unless it is silent.
type script struct {
	*Policy
	now      time.Time
	clusters []uint64
	silent   map[*Conn]bool
	// traffic, if set, runs before each Step.
	traffic func()
	// moves counts the advice to move each connection's streams or reads.
	moves map[*Conn]int
}

func newScript(clusters ...uint64) *script {
	s := &script{Policy: New(time.Second), now: time.Unix(0, 0), clusters: clusters, silent: map[*Conn]bool{}, moves: map[*Conn]int{}}
	for range clusters {
		s.Endpoints = append(s.Endpoints, &Endpoint{Conn: NewConn(s.now, 0)})
	}
	return s
}

func (s *script) step() {
	if s.traffic != nil {
		s.traffic()
	}
	s.Step(s.now, Demand{})
	for i, e := range s.Endpoints {
		c := e.Conn
		if c == nil {
			continue
		}
		if c.MoveStreams > 0 || !c.MoveReads.IsZero() {
			s.moves[c]++
		}
		for _, p := range c.Start {
			if c.Sent(p, s.now); s.silent[c] {
				continue
			}
			r := Result{Outcome: Answered, Cluster: s.clusters[i]}
			if p.Kind == ReadQuorum {
				r.Outcome, c.Proved = Quorum, s.now
			}
			c.LastByte = s.now
			c.Done(p, r, s.now)
		}
	}
}

func (s *script) run(d time.Duration) {
	for end := s.now.Add(d); s.now.Before(end); s.now = s.now.Add(10 * time.Millisecond) {
		s.step()
	}
}

// silenceFirst gives the first connection a stream, and runs until it owes an answer.
func (s *script) silenceFirst() *Conn {
	c := s.Endpoints[0].Conn
	c.Streams = true
	s.run(time.Second)
	for s.silent[c] = true; c.asked.IsZero(); {
		s.run(10 * time.Millisecond)
	}
	return c
}

func TestAPauseOfThisProcessIsNoFaultOfAMember(t *testing.T) {
	for _, paused := range []bool{false, true} {
		s := newScript(1, 1, 1)
		c := s.silenceFirst()
		c.OldestCall = s.now
		if paused {
			s.now = s.now.Add(time.Minute) // and it wakes before it has read the answer
			s.run(50 * time.Millisecond)
		} else {
			s.run(time.Minute)
		}
		blamed := s.Endpoints[0].Status.State != Healthy || s.moves[c] > 0 || !c.Abandon.IsZero()
		if blamed == paused {
			t.Errorf("paused: %t, but the member is %v, with %d moves", paused, s.Endpoints[0].Status.State, s.moves[c])
		}
	}
}

func TestAConnectionThatCarriesDataIsSlowNotDead(t *testing.T) {
	for _, gap := range []time.Duration{100 * time.Millisecond, 2 * time.Second} {
		s := newScript(1, 1, 1)
		c := s.silenceFirst()
		c.OldestCall = s.now
		s.traffic = func() {
			if s.now.Sub(c.LastByte) >= gap {
				c.Traffic = Traffic{Received: c.Received + 1400, LastByte: s.now, Partial: true, Gap: gap}
			}
		}
		s.run(5 * time.Minute)
		if e := s.Endpoints[0]; s.moves[c] > 0 || !c.Abandon.IsZero() || e.Status.State != Healthy || e.trying {
			t.Errorf("with data every %v: %d moves, and the member is %v", gap, s.moves[c], e.Status.State)
		}
		s.traffic = nil
		if s.run(10 * time.Second); s.moves[c] == 0 {
			t.Errorf("nothing moved after data that came every %v had stopped", gap)
		}
	}
}

func TestTheClientFollowsOnlyAMajority(t *testing.T) {
	s := newScript(1, 1, 1)
	s.run(time.Second)
	reconnect := func(i int, cluster uint64) {
		s.clusters[i], s.Endpoints[i].Conn = cluster, NewConn(s.now, 0)
		s.run(10 * time.Second)
	}
	s.Lost(s.Endpoints[1], s.now)
	s.Lost(s.Endpoints[2], s.now)
	if reconnect(0, 2); s.Cluster != 1 || s.Endpoints[0].Conn.Standing != Stray {
		t.Errorf("with only a stray up, the client is in cluster %d", s.Cluster)
	}
	if reconnect(1, 3); s.Cluster != 1 {
		t.Errorf("with two strays that disagree, the client is in cluster %d", s.Cluster)
	}
	if reconnect(1, 2); s.Cluster != 2 {
		t.Errorf("with a majority in cluster 2, the client is in cluster %d", s.Cluster)
	}
}

func TestAFewAnswersFromAStrayBehindAGatewayChangeNothing(t *testing.T) {
	s := newScript(1)
	s.Endpoints[0].Conn.Streams = true
	s.run(time.Second)
	for range 10 {
		for s.clusters[0] = 2; s.Endpoints[0].Conn.newCount < 3; {
			s.run(10 * time.Millisecond)
		}
		s.clusters[0] = 1
		if s.run(time.Second); s.Cluster != 1 {
			t.Fatalf("the client is in cluster %d", s.Cluster)
		}
	}
	s.clusters[0] = 2
	if s.run(10 * time.Second); s.Cluster != 2 {
		t.Error("the client did not follow a lasting change")
	}
}
