package recipe

import (
	"cmp"
	"context"
	"hash/maphash"
	"slices"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc/codes"

	"github.com/etcdx/etcdx"
)

// etcd counts the rest of the range for every page, so few pages are much faster
// than many. The first shows how many keys will fit in pageBytes.
const (
	firstPageKeys = 500
	maxPageKeys   = 30_000
	pageBytes     = 8 << 20
)

// A keySet knows which keys the reader of a ListWatch has, and in what state.
type keySet struct {
	start, end string
	seed       maphash.Seed
	sums       map[string]uint64
	pageKeys   int64 // the size of the next listing's first page
}

// A listing is etcd's keys at one revision, and how the reader's differ.
type listing struct {
	header *pb.ResponseHeader
	sums   map[string]uint64
	events []*clientv3.Event
}

func newKeySet(prefix string) *keySet {
	return &keySet{
		start: cmp.Or(prefix, "\x00"), end: clientv3.GetPrefixRangeEnd(prefix),
		seed: maphash.MakeSeed(), pageKeys: firstPageKeys,
	}
}

// sum covers the value too, because a restored cluster uses revisions again.
func (s *keySet) sum(kv *mvccpb.KeyValue) uint64 {
	return maphash.Bytes(s.seed, kv.Value) ^ maphash.Comparable(s.seed, [...]int64{kv.CreateRevision, kv.ModRevision, kv.Version, kv.Lease})
}

func (s *keySet) apply(events []*clientv3.Event) {
	for _, ev := range events {
		if ev.Type == clientv3.EventTypeDelete {
			delete(s.sums, string(ev.Kv.Key))
		} else {
			s.sums[string(ev.Kv.Key)] = s.sum(ev.Kv)
		}
	}
}

// list reads all keys at the current revision. It leaves s.sums as it is.
func (s *keySet) list(ctx context.Context, kv clientv3.KV) (*listing, error) {
	var l listing
	from, limit, mayGrow := s.start, s.pageKeys, true
	for {
		page, err := kv.Get(ctx, from, clientv3.WithRange(s.end), clientv3.WithLimit(limit), clientv3.WithRev(l.header.GetRevision()))
		switch {
		case tooLarge(err) && limit > 1:
			limit, mayGrow = limit/2, false
			continue
		case etcdx.Classify(err) == etcdx.ClassCompacted && mayGrow:
			s.pageKeys = 2 * limit // so that frequent compactions cannot starve the listing
			return nil, err
		case err != nil:
			return nil, err
		case l.header == nil:
			l.header, l.sums = page.Header, make(map[string]uint64, page.Count)
		case clusterChanged(l.header, page.Header):
			return nil, etcdx.ErrClusterChanged
		}
		size := s.addPuts(&l, page.Kvs)
		if !page.More {
			s.pageKeys = firstPageKeys
			s.addDeletes(&l)
			return &l, nil
		}
		from = string(page.Kvs[len(page.Kvs)-1].Key) + "\x00"
		if mayGrow {
			limit = max(limit, min(limit*pageBytes/int64(size+1), maxPageKeys))
		}
	}
}

// addPuts returns the size of the keys and values.
func (s *keySet) addPuts(l *listing, kvs []*mvccpb.KeyValue) (size int) {
	for _, kv := range kvs {
		key, sum := string(kv.Key), s.sum(kv)
		l.sums[key] = sum
		if old, ok := s.sums[key]; !ok || old != sum {
			l.events = append(l.events, &clientv3.Event{Type: clientv3.EventTypePut, Kv: kv})
		}
		size += len(kv.Key) + len(kv.Value)
	}
	return size
}

// addDeletes gives each delete the listing's revision, since its own is unknown.
func (s *keySet) addDeletes(l *listing) {
	var gone []string
	for key := range s.sums {
		if _, ok := l.sums[key]; !ok {
			gone = append(gone, key)
		}
	}
	slices.Sort(gone)
	for _, key := range gone {
		kv := &mvccpb.KeyValue{Key: []byte(key), ModRevision: l.header.Revision}
		l.events = append(l.events, &clientv3.Event{Type: clientv3.EventTypeDelete, Kv: kv})
	}
}

// clusterChanged compares the headers of two quorum reads, one made after the
// other.
func clusterChanged(before, after *pb.ResponseHeader) bool {
	return after.Revision < before.Revision || otherCluster(before.ClusterId, after.ClusterId)
}

// otherCluster compares two cluster IDs. grpc-proxy leaves some zero.
func otherCluster(a, b uint64) bool { return a != 0 && b != 0 && a != b }

// tooLarge reports whether a reply exceeded gRPC's limit on a message.
func tooLarge(err error) bool {
	return etcdx.Classify(err) == etcdx.ClassInvalid && etcdx.StatusOf(err).Code() == codes.ResourceExhausted
}
