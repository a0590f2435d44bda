package recipe

import (
	"cmp"
	"context"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
)

// These compare a reader's copy with etcd's keys, and return errCopyDiffers if they find a
// difference. Neither sorts or filters, for which etcd would load every value in the range.

const (
	// scanPageBytes bounds the values behind one page of a scan. etcd 3.7 answers from its
	// index, but older servers load them.
	scanPageBytes = 1 << 20
	// scanPageTimeout allows for a page of keys on a thin link.
	scanPageTimeout = 30 * time.Second
)

// spotCheck compares the number of keys, and the copy's newest key, which a restore
// would have taken first. It does so at revision, or now if that is 0, and returns the
// header of the count.
func (s *keySet) spotCheck(ctx context.Context, c *clientv3.Client, revision int64) (*pb.ResponseHeader, error) {
	ctx, cancel := sideCall(ctx, sideCallTimeout)
	defer cancel()
	counted, err := get(ctx, c, s.start, clientv3.WithRange(s.end), clientv3.WithRev(revision), clientv3.WithCountOnly())
	switch {
	case err != nil:
		return nil, err
	case counted.Count != int64(len(s.marks)):
		return nil, errCopyDiffers
	case len(s.marks) == 0:
		return counted.Header, nil
	}
	key := s.newestKey()
	newest, err := get(ctx, c, key, clientv3.WithRev(cmp.Or(revision, counted.Header.GetRevision())))
	if err != nil {
		return nil, err
	}
	if len(newest.Kvs) == 0 || s.markOf(newest.Kvs[0]) != s.marks[key] {
		return nil, errCopyDiffers
	}
	return counted.Header, nil
}

// scan compares when each of etcd's keys was last written, at revision. It follows a
// spotCheck, which has shown that the copy has no further keys.
func (s *keySet) scan(ctx context.Context, c *clientv3.Client, revision int64) error {
	if len(s.marks) <= 1 {
		return nil // spotCheck has seen all
	}
	limit := min(1+int64(len(s.marks))*scanPageBytes/s.size(), maxPageKeys)
	for from := s.start; ; {
		pageCtx, cancel := sideCall(ctx, scanPageTimeout)
		page, err := get(pageCtx, c, from, clientv3.WithRange(s.end), clientv3.WithRev(revision), clientv3.WithKeysOnly(), clientv3.WithLimit(limit))
		cancel()
		if tooLarge(err) && limit > 1 {
			limit /= 2
			continue
		}
		if err != nil {
			return err
		}
		for _, kv := range page.Kvs {
			if s.marks[string(kv.Key)].modRevision != kv.ModRevision {
				return errCopyDiffers
			}
		}
		if !page.More || len(page.Kvs) == 0 {
			return nil
		}
		from = string(page.Kvs[len(page.Kvs)-1].Key) + "\x00"
	}
}

func (s *keySet) newestKey() (newest string) {
	revision := int64(-1)
	for key, m := range s.marks {
		if m.modRevision > revision {
			newest, revision = key, m.modRevision
		}
	}
	return newest
}

// size adds up the keys and values that the copy stands for.
func (s *keySet) size() (bytes int64) {
	for _, m := range s.marks {
		bytes += int64(m.size)
	}
	return bytes
}
