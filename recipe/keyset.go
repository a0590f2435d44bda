package recipe

import (
	"cmp"
	"context"
	"errors"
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

var errKeysLeftOut = errors.New("the server's pages have fewer keys than it counted")

// A span is a range of keys as etcd takes it.
type span struct {
	start, end string // end is empty for one key
}

func prefixSpan(prefix string) span {
	return span{cmp.Or(prefix, "\x00"), clientv3.GetPrefixRangeEnd(prefix)}
}

// cheapPart returns a range within s that is cheap to count. It is a range even for one
// key, because grpc-proxy can answer a read of one key from its cache.
func (s span) cheapPart() span {
	if s.end == "" {
		return span{s.start, s.start + "\x00"}
	}
	if s == prefixSpan("") {
		return prefixSpan("etcdx") // kine on PostgreSQL refuses a zero byte
	}
	return prefixSpan(s.start + "etcdx")
}

// A keySet knows which keys the reader of a ListWatch has, and in what state.
type keySet struct {
	span
	seed     maphash.Seed
	marks    map[string]mark // nil before the first listing
	pageKeys int64           // the size of the next listing's first page
}

// A mark stands for one state of a key.
type mark struct {
	modRevision int64
	// sum covers the value too, because a restored cluster uses revisions again.
	sum  uint64
	size int // of the key and the value
}

// A listing is etcd's keys at one revision, and how the reader's differ.
type listing struct {
	header *pb.ResponseHeader
	count  int64 // as the first page gave it
	marks  map[string]mark
	events []*clientv3.Event
}

func newKeySet(s span) *keySet {
	return &keySet{span: s, seed: maphash.MakeSeed(), pageKeys: firstPageKeys}
}

func (s *keySet) markOf(kv *mvccpb.KeyValue) mark {
	sum := maphash.Bytes(s.seed, kv.Value) ^ maphash.Comparable(s.seed, [...]int64{kv.CreateRevision, kv.Version, kv.Lease})
	return mark{modRevision: kv.ModRevision, sum: sum, size: len(kv.Key) + len(kv.Value)}
}

func (s *keySet) apply(events []*clientv3.Event) {
	for _, ev := range events {
		if ev.Type == clientv3.EventTypeDelete {
			delete(s.marks, string(ev.Kv.Key))
		} else {
			s.marks[string(ev.Kv.Key)] = s.markOf(ev.Kv)
		}
	}
}

// list reads all keys at the current revision. It leaves s.marks as it is.
func (s *keySet) list(ctx context.Context, kv clientv3.KV) (*listing, error) {
	l, err := s.readPages(ctx, kv)
	if err == nil && !l.complete() {
		// kine takes "\x00" for "no end" only in the first page, so make that the only one.
		s.pageKeys = 2 * l.count
		l, err = s.readPages(ctx, kv)
	}
	if err != nil {
		return nil, err
	}
	if !l.complete() {
		return nil, errKeysLeftOut
	}
	s.pageKeys = firstPageKeys
	s.addDeletes(l)
	return l, nil
}

func (l *listing) complete() bool { return int64(len(l.marks)) >= l.count }

func (s *keySet) readPages(ctx context.Context, kv clientv3.KV) (*listing, error) {
	var l listing
	from, limit, mayGrow := s.start, s.pageKeys, true
	if s.end == "" {
		limit = 1 // kine refuses any more for one key
	}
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
			l.header, l.count = cmp.Or(page.Header, new(pb.ResponseHeader)), page.Count
			l.marks = make(map[string]mark, page.Count)
		case clusterChanged(l.header, page.Header):
			return nil, etcdx.ErrClusterChanged
		}
		size := s.addPuts(&l, page.Kvs)
		if !page.More || len(page.Kvs) == 0 {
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
		key, m := string(kv.Key), s.markOf(kv)
		l.marks[key] = m
		if old, ok := s.marks[key]; !ok || old != m {
			l.events = append(l.events, &clientv3.Event{Type: clientv3.EventTypePut, Kv: kv})
		}
		size += m.size
	}
	return size
}

// addDeletes gives each delete the listing's revision, since its own is unknown.
func (s *keySet) addDeletes(l *listing) {
	var gone []string
	for key := range s.marks {
		if _, ok := l.marks[key]; !ok {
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
	return after.GetRevision() < before.Revision || otherCluster(before.ClusterId, after.GetClusterId())
}

// otherCluster compares two cluster IDs. grpc-proxy leaves some zero.
func otherCluster(a, b uint64) bool { return a != 0 && b != 0 && a != b }

// tooLarge reports whether a reply exceeded gRPC's limit on a message.
func tooLarge(err error) bool {
	return etcdx.Classify(err) == etcdx.ClassInvalid && etcdx.StatusOf(err).Code() == codes.ResourceExhausted
}
