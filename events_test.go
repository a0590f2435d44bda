package etcdx

import (
	"slices"
	"testing"
	"testing/synctest"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdx/etcdx/internal/etcdtest"
	"github.com/etcdx/etcdx/internal/event"
)

func TestAnyNumberOfLeasesThatWereLostTogetherArriveOneByOne(t *testing.T) {
	etcdtest.OnFakeClock(t, func(t *testing.T) {
		var lost, got []clientv3.LeaseID
		for id := range clientv3.LeaseID(5000) {
			lost = append(lost, id+1)
		}
		c := clientOf(clientv3.NewCtxClient(t.Context()))
		c.observer = func(e Event) { got = append(got, e.Lease) }
		c.Publish(event.StreamInterrupted, "", "", ErrLeaseUncertain) // which only goes to the log
		c.ReportLoss(nil, ErrLeaseUncertain, lost)
		synctest.Wait()
		if !slices.Equal(got, lost) {
			t.Errorf("%d leases were lost, and the observer got %d events", len(lost), len(got))
		}
	})
}
