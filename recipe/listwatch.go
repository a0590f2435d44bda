package recipe

import (
	"context"
	"errors"
	"fmt"
	"iter"
	"sync"
	"sync/atomic"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc/codes"

	"github.com/etcdx/etcdx"
)

// A silent watch proves nothing, so a quorum read checks that etcd is still
// there. An outage is reported 4 to 6 s after it began, and an election is not.
const (
	probeInterval = 2 * time.Second
	probeTimeout  = 4 * time.Second
)

var (
	errLoopLeft   = errors.New("the reader left the loop")
	errOutOfTouch = &codedError{codes.Unavailable, "out of touch with etcd"}
	// errBatchTooLarge is transient, because a listing can take the same keys in pages.
	errBatchTooLarge = &codedError{codes.Unavailable, "a batch of events exceeds the limit on a message"}
)

// An Update is one step of a [ListWatch]. The reader owns its events.
type Update struct {
	// Events, applied in order, make the reader's copy equal etcd's at Revision.
	Events []*clientv3.Event
	// Revision goes back only if the cluster was restored or replaced.
	Revision int64
	// Listed is set if the events come from a listing, not from history. They
	// are then the difference from the previous update, and may be none.
	Listed bool
}

// ListWatch yields the keys under prefix, and then every change to them. An
// empty prefix means all keys. The first update is a listing at one revision.
// After a compaction, an outage or etcdx.ErrClusterChanged it lists again and
// yields the difference, deletes included.
//
// An error for which etcdx.IsTransient is true means that etcd has been out of
// touch for about 5 s, so that the copy may be stale. The loop carries on, and
// the next update says that it is current again. Any other error is the last:
// no permission, say, or the end of ctx or c.
//
// It keeps each key with a hash of its revisions and value, but not the value.
// Leaving the loop frees everything, and each range starts from nothing.
func ListWatch(ctx context.Context, c *clientv3.Client, prefix string) iter.Seq2[Update, error] {
	return func(yield func(Update, error) bool) {
		f := &follower{c: c, prefix: prefix, keys: newKeySet(prefix), yield: yield}
		if err := f.run(ctx); !errors.Is(err, errLoopLeft) {
			yield(Update{}, fmt.Errorf("recipe: following %q: %w", prefix, err))
		}
	}
}

// A follower is one range over a ListWatch.
type follower struct {
	c      *clientv3.Client
	prefix string
	keys   *keySet
	yield  func(Update, error) bool

	failingSince time.Time // zero if nothing has failed since the last update
	reported     bool      // the reader was told of an outage since the last update
}

func (f *follower) run(ctx context.Context) error {
	var pause backoff
	for {
		l, err := f.list(ctx)
		if err == nil {
			err = f.watch(ctx, l)
		}
		if errors.Is(err, errLoopLeft) {
			return err
		}
		if stop := ended(ctx, f.c); stop != nil {
			return stop
		}
		if !listingMends(err) {
			return err
		}
		if f.failingSince.IsZero() {
			f.failingSince = time.Now()
		}
		if errors.Is(err, errOutOfTouch) || time.Since(f.failingSince) > probeTimeout {
			if err := f.reportOutage(err); err != nil {
				return err
			}
		}
		if err := sleep(ctx, f.c, pause.next()); err != nil {
			return err
		}
	}
}

func listingMends(err error) bool {
	class := etcdx.Classify(err)
	return retryable(err) || class == etcdx.ClassCompacted || class == etcdx.ClassFutureRevision
}

// list reports an outage and lets the listing go on, which may only be slow.
func (f *follower) list(ctx context.Context) (*listing, error) {
	ctx, cancel := context.WithCancel(ctx)
	var running sync.WaitGroup
	defer running.Wait()
	defer cancel()
	listed, lost := make(chan result[*listing], 1), make(chan error, 1)
	running.Go(func() {
		l, err := f.keys.list(ctx, f.c)
		listed <- result[*listing]{l, err}
	})
	running.Go(func() { lost <- f.probe(ctx, &position{}) })
	for {
		select {
		case res := <-listed:
			return res.value, res.err
		case err := <-lost:
			if errors.Is(err, errOutOfTouch) {
				err = f.reportOutage(err)
			}
			if err != nil {
				return nil, err
			}
		}
	}
}

// watch yields l and what follows it. An outage ends it, although the watch
// could resume: only a listing proves that the copy is current, and that the
// cluster was not restored meanwhile and has passed the same revisions again.
func (f *follower) watch(ctx context.Context, l *listing) error {
	ctx, cancel := context.WithCancelCause(ctx)
	var running sync.WaitGroup
	defer running.Wait()
	defer cancel(nil)
	at := &position{cluster: l.header.ClusterId}
	at.revision.Store(l.header.Revision)
	running.Go(func() { cancel(f.probe(ctx, at)) })

	f.keys.sums = l.sums
	if err := f.update(Update{Events: l.events, Revision: l.header.Revision, Listed: true}); err != nil {
		return err
	}
	for resp := range f.c.Watch(ctx, f.keys.start, clientv3.WithRange(f.keys.end), clientv3.WithRev(at.revision.Load()+1), clientv3.WithFragment()) {
		switch err := resp.Err(); {
		case ctx.Err() != nil:
			return context.Cause(ctx)
		case tooLarge(err):
			return errBatchTooLarge
		case err != nil:
			return err
		case len(resp.Events) == 0:
			continue
		case otherCluster(at.cluster, resp.Header.GetClusterId()):
			return etcdx.ErrClusterChanged // between the listing and the watch
		}
		f.keys.apply(resp.Events)
		// The header's revision can be ahead of the events while a watch catches up.
		revision := resp.Events[len(resp.Events)-1].Kv.ModRevision
		at.revision.Store(revision)
		if err := f.update(Update{Events: resp.Events, Revision: revision}); err != nil {
			return err
		}
	}
	if ctx.Err() != nil {
		return context.Cause(ctx)
	}
	return errWatchEnded
}

// A position is how far the reader's copy has come, and in which cluster.
type position struct {
	cluster  uint64
	revision atomic.Int64
}

// probe reads from a quorum until that fails, or finds a cluster that cannot be
// the one that the copy came from.
func (f *follower) probe(ctx context.Context, at *position) error {
	last := &pb.ResponseHeader{ClusterId: at.cluster}
	for {
		if err := sleep(ctx, f.c, probeInterval); err != nil {
			return err
		}
		last.Revision = max(last.Revision, at.revision.Load())
		probeCtx, cancel := context.WithTimeout(ctx, probeTimeout)
		resp, err := retry(probeCtx, f.c, func(ctx context.Context) (*clientv3.GetResponse, error) {
			return f.c.Get(ctx, f.keys.start, clientv3.WithCountOnly())
		})
		cancel()
		switch {
		case err != nil && ctx.Err() == nil && retryable(err):
			return outOfTouch(err)
		case err != nil:
			return err
		case clusterChanged(last, resp.Header):
			return etcdx.ErrClusterChanged
		}
		last = resp.Header
	}
}

// outOfTouch returns a transient error, whatever the class of cause.
func outOfTouch(cause error) error {
	if errors.Is(cause, errOutOfTouch) {
		return cause
	}
	return fmt.Errorf("%w: %w", errOutOfTouch, cause)
}

func (f *follower) update(u Update) error {
	f.failingSince, f.reported = time.Time{}, false
	if !f.yield(u, nil) {
		return errLoopLeft
	}
	return nil
}

func (f *follower) reportOutage(cause error) error {
	if f.reported {
		return nil
	}
	f.reported = true
	if !f.yield(Update{}, fmt.Errorf("recipe: following %q: %w", f.prefix, outOfTouch(cause))) {
		return errLoopLeft
	}
	return nil
}
