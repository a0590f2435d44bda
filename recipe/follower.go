package recipe

import (
	"context"
	"errors"
	"fmt"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc/codes"

	"github.com/etcdx/etcdx"
)

// maxScans bounds the comparisons that leave a copy in doubt. A listing costs etcd no more
// than the next one would.
const maxScans = 2

var (
	errLoopLeft   = errors.New("the reader left the loop")
	errOutOfTouch = &codedError{codes.Unavailable, "out of touch with etcd"}
	// These two are transient, because a listing mends them.
	errBatchTooLarge = &codedError{codes.Unavailable, "a batch of events exceeds the limit on a message"}
	errCopyInDoubt   = &codedError{codes.Unavailable, "after an outage, history does not explain etcd's keys"}
)

// A follower is one range over a ListWatch. It runs on the reader's goroutine.
type follower struct {
	c     *clientv3.Client
	keys  *keySet
	yield func(Update, error) bool

	monitor *monitor
	probe   *probe
	beat    *beat // the last that was taken from the monitor

	revision int64              // of the last update
	seen     *pb.ResponseHeader // the copy's cluster, and the highest revision seen there
	seenAt   time.Time

	// An outage may have hidden a restore, after which the store passed the same
	// revisions again. The copy is in doubt until it has been compared with etcd's.
	provenAt     time.Time // when the copy was last listed or compared
	quietThrough int64     // a revision up to which a comparison found no change
	scans        int       // comparisons since then that left the doubt
	behind       bool      // a comparison found changes, and no update has come since

	failingSince time.Time // zero if nothing has failed since the last update
	reported     bool      // the reader was told of an outage since the last update
}

func (f *follower) run(ctx context.Context) error {
	f.probe = f.keys.probe(ctx)
	m, leave := joinMonitor(f.c, f.probe)
	defer leave()
	f.monitor, f.beat = m, m.latest.Load()

	var pause pacer
	for {
		err := f.listAndWatch(ctx)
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
		if time.Since(f.failingSince) > probeTimeout {
			if err := f.reportOutage(err); err != nil {
				return err
			}
		}
		if err := pause.wait(ctx, f.c); err != nil {
			return err
		}
	}
}

func listingMends(err error) bool {
	class := etcdx.Classify(err)
	return retryable(err) || class == etcdx.ClassCompacted || class == etcdx.ClassFutureRevision
}

// listAndWatch yields one listing and what follows it, and returns why that ended.
func (f *follower) listAndWatch(ctx context.Context) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	l, err := await(f, cancel, func() (*listing, error) { return f.keys.list(ctx, f.c) })
	if err != nil {
		return err
	}
	f.keys.marks, f.provenAt, f.quietThrough, f.scans = l.marks, time.Now(), 0, 0
	f.see(l.header.ClusterId, l.header.Revision)
	if err := f.update(Update{Events: l.events, Revision: l.header.Revision, Listed: true}); err != nil {
		return err
	}

	changes, err := await(f, cancel, func() (clientv3.WatchChan, error) {
		return watchAfter(ctx, f.c, f.keys.start, f.revision, clientv3.WithRange(f.keys.end)), nil
	})
	matches := func(revision int64) (bool, error) {
		return await(f, cancel, func() (bool, error) { return f.keys.matches(ctx, f.c, revision), ctx.Err() })
	}
	for err == nil {
		select {
		case resp, open := <-changes:
			err = f.onResponse(&resp, open, matches)
		case <-f.beat.replaced:
			err = f.onBeat(matches)
		case <-ctx.Done():
			err = ctx.Err()
		}
	}
	return err
}

// await returns the result of call, and meanwhile tells the reader of an outage.
// The call goes on through that, since it may only be slow. cancel must end it.
func await[T any](f *follower, cancel context.CancelFunc, call func() (T, error)) (T, error) {
	var value, none T
	var callErr error
	done := make(chan struct{})
	go func() {
		defer close(done)
		value, callErr = call()
	}()
	for {
		select {
		case <-done:
			return value, callErr
		case <-f.beat.replaced:
			if err := f.takeBeat(); err != nil {
				cancel()
				<-done
				return none, err
			}
		}
	}
}

// A matcher reports whether the copy is etcd's at a revision, or now if that is 0.
type matcher func(revision int64) (bool, error)

// inDoubt reports whether there has been an outage since the copy was last proved.
func (f *follower) inDoubt() bool { return f.monitor.latest.Load().lastOutage.After(f.provenAt) }

func (f *follower) onResponse(resp *clientv3.WatchResponse, open bool, matches matcher) error {
	err := watchError(resp, open)
	switch {
	case tooLarge(err):
		return errBatchTooLarge
	case err != nil || len(resp.Events) == 0:
		return err
	case otherCluster(f.seen.ClusterId, resp.Header.GetClusterId()):
		return etcdx.ErrClusterChanged // between the listing and the watch
	}
	if err := f.checkContinuity(resp.Events[0].Kv.ModRevision, matches); err != nil {
		return err
	}
	f.keys.apply(resp.Events)
	// The header's revision can be ahead of the events while a watch catches up.
	revision := resp.Events[len(resp.Events)-1].Kv.ModRevision
	f.see(f.seen.ClusterId, max(f.seen.Revision, revision))
	return f.update(Update{Events: resp.Events, Revision: revision})
}

// checkContinuity returns an error unless an event at revision follows from the copy.
func (f *follower) checkContinuity(revision int64, matches matcher) error {
	if revision <= f.quietThrough {
		return errCopyInDoubt
	}
	if !f.inDoubt() {
		return nil
	}
	same, err := matches(revision - 1)
	if err != nil {
		return err
	}
	if !same {
		return errCopyInDoubt
	}
	// An older event may have been queued since before the outage, with more behind it.
	if b := f.monitor.latest.Load(); b.outage == nil && revision > b.header.GetRevision() {
		f.provenAt, f.scans = time.Now(), 0
		return nil
	}
	f.scans++
	if f.scans > maxScans {
		return errCopyInDoubt
	}
	return nil
}

func (f *follower) onBeat(matches matcher) error {
	if err := f.takeBeat(); err != nil {
		return err
	}
	if f.beat.header != nil && f.beat.sent.After(f.seenAt) {
		if clusterChanged(f.seen, f.beat.header) {
			return etcdx.ErrClusterChanged
		}
		f.see(f.seen.ClusterId, f.beat.header.Revision)
	}
	if f.beat.outage == nil && f.inDoubt() {
		return f.compare(matches)
	}
	return nil
}

// compare ends the doubt after an outage if the copy is current.
func (f *follower) compare(matches matcher) error {
	if f.behind {
		return errCopyInDoubt // the watch has had a beat's time to bring the changes
	}
	revision := f.beat.header.GetRevision()
	same, err := matches(0)
	if err != nil {
		return err
	}
	if !same {
		f.behind, f.beat = true, f.monitor.latest.Load()
		return nil
	}
	f.provenAt, f.quietThrough, f.scans = time.Now(), revision, 0
	if !f.reported {
		return nil
	}
	return f.update(Update{Revision: f.revision})
}

// takeBeat passes on to the reader what the monitor's latest beat means for it.
func (f *follower) takeBeat() error {
	f.beat = f.monitor.latest.Load()
	switch {
	case f.beat.denied != nil && f.beat.probe == f.probe:
		return f.beat.denied
	case f.beat.outage != nil && f.inDoubt():
		return f.reportOutage(f.beat.outage)
	default:
		return nil
	}
}

func (f *follower) see(cluster uint64, revision int64) {
	f.seen, f.seenAt = &pb.ResponseHeader{ClusterId: cluster, Revision: revision}, time.Now()
}

func (f *follower) update(u Update) error {
	f.revision, f.behind = u.Revision, false
	f.failingSince, f.reported = time.Time{}, false
	if !f.yield(u, nil) {
		return errLoopLeft
	}
	return nil
}

// reportOutage yields a transient error, whatever the class of cause.
func (f *follower) reportOutage(cause error) error {
	if f.reported {
		return nil
	}
	f.reported = true
	if !f.yield(Update{}, fmt.Errorf("%w: %w", errOutOfTouch, cause)) {
		return errLoopLeft
	}
	return nil
}
