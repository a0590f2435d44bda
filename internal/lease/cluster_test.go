package lease

import (
	"errors"
	"slices"
	"testing"
	"time"

	"github.com/etcdx/etcdx/internal/errclass"
)

func (s *leaseScript) grant(ttl int64) {
	if _, err := s.Grant(s.t.Context(), ttl); err != nil {
		s.t.Fatal(err)
	}
}

func TestALeaseEndsWithItsClusterAndNewOnesGoOn(t *testing.T) {
	const changed = 5 * time.Second
	scriptLeases(t, func(r scriptedRenewal) scriptedAnswer {
		if r.at < changed {
			return scriptedAnswer{ttl: int64(r.id)}
		}
		return scriptedAnswer{ttl: int64(r.id), cluster: 2}
	}, func(s *leaseScript) {
		s.cluster.Store(1)
		s.grant(60)
		s.grant(61)
		held := s.hold(s.t.Context(), 60)
		s.runFor(changed)
		s.cluster.Store(2)
		s.grant(5)
		fresh := s.hold(s.t.Context(), 5)
		s.expectClosed(held, changed, changed, errclass.ErrClusterChanged)

		s.runFor(time.Second)
		s.expectClosed(s.hold(s.t.Context(), 61), s.now(), s.now(), errclass.ErrClusterChanged)
		if _, err := s.KeepAliveOnce(s.t.Context(), 60); !errors.Is(err, errclass.ErrClusterChanged) {
			s.t.Errorf("KeepAliveOnce got %v", err)
		}
		s.runFor(time.Minute)
		s.expectHeld(fresh)
		if slices.ContainsFunc(s.renewalsSeen(), func(r scriptedRenewal) bool { return r.at >= changed && r.id != 5 }) {
			s.t.Errorf("a lease was renewed in another cluster: %v", s.renewalsSeen())
		}
	})
}

func TestAnotherClustersAcknowledgementRenewsNothing(t *testing.T) {
	scriptLeases(t, firstThen(scriptedAnswer{ttl: 6}, scriptedAnswer{ttl: 6, cluster: 2}), func(s *leaseScript) {
		s.expectClosed(s.hold(s.t.Context(), 1), time.Second, 2*time.Second, errclass.ErrClusterChanged)
	})
}
