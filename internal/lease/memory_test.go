package lease

import (
	"context"
	"runtime"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
)

// heapInUse returns the size of the live heap, without what the script has recorded.
func (s *leaseScript) heapInUse() int {
	s.mu.Lock()
	s.seen, s.streams, s.notifies, s.events = nil, nil, nil, nil
	s.mu.Unlock()
	s.server.Take()
	runtime.GC()
	runtime.GC() // which empties gRPC's pools of buffers
	var stats runtime.MemStats
	runtime.ReadMemStats(&stats)
	return int(stats.HeapAlloc)
}

// Each round leaves behind what could pile up: acknowledgements that no read has
// confirmed, terms, and leases that came and went beside one that stays.
func TestTheHeapDoesNotGrow(t *testing.T) {
	term := func(at time.Duration) uint64 { return uint64(1 + at/time.Second/10) }
	for name, read := range map[string]func(time.Duration) scriptedAnswer{
		"with a new term every 10 s": func(at time.Duration) scriptedAnswer { return scriptedAnswer{term: term(at)} },
		"while reads hang":           func(time.Duration) scriptedAnswer { return scriptedAnswer{after: never} },
	} {
		t.Run(name, func(t *testing.T) {
			const stays = 1e6 // its ID and TTL
			scriptLeases(t, func(r scriptedRenewal) scriptedAnswer {
				if r.id == stays {
					return scriptedAnswer{ttl: stays, term: term(r.at)}
				}
				return scriptedAnswer{ttl: 3, term: term(r.at)}
			}, func(s *leaseScript) {
				s.read = read
				s.grant(stays)
				h := s.hold(s.t.Context(), stays)
				var id clientv3.LeaseID
				churn := func(rounds int) {
					for range rounds {
						ctx, cancel := context.WithCancel(s.t.Context())
						for range 20 {
							id++
							s.hold(ctx, id)
						}
						s.runFor(2 * time.Second)
						cancel()
					}
					s.runFor(0)
				}
				churn(100)
				before := s.heapInUse()
				churn(250)
				if grown := s.heapInUse() - before; grown > 300<<10 { // which is 60 bytes for each lease
					s.t.Errorf("the heap grew by %d kB", grown>>10)
				}
				s.expectHeld(h)
			})
		})
	}
}
