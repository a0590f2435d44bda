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

var (
	errLoopLeft   = errors.New("the reader left the loop")
	errOutOfTouch = &codedError{codes.Unavailable, "out of touch with etcd"}
	errNoStream   = errors.New("the watch cannot get a stream, or log in for one")

	// These call for a listing, and are transient because that mends them.
	errBatchTooLarge = &codedError{codes.Unavailable, "a batch of events exceeds the limit on a message"}
	errCopyDiffers   = &codedError{codes.Unavailable, "the watch's events do not explain etcd's keys"}
	errCannotCompare = &codedError{codes.Unavailable, "after an outage, the server refused to compare its keys"}
)

// A follower is one range over a ListWatch. It runs on the reader's goroutine.
type follower struct {
	c     *clientv3.Client
	keys  *keySet
	yield func(Update, error) bool

	monitor *monitor
	beat    *heartbeat // the last that was taken from the monitor
	route   route      // of the latest watch, or nil
	proof   proof

	resumable bool               // a new watch can carry on from the copy, with no listing
	revision  int64              // of the last update
	updatedAt time.Time          // when that was yielded
	seen      *pb.ResponseHeader // the copy's cluster, and the highest revision seen there
	seenAt    time.Time

	failingSince time.Time // zero unless listings or watches keep failing
	reported     bool      // the reader was told of an outage since the last update
}

func (f *follower) run(ctx context.Context) error {
	m, leave := joinMonitor(ctx, f.c, f.keys.cheapPart())
	defer leave()
	f.monitor, f.beat = m, m.latest.Load()

	var pause pacer
	for {
		err := f.listOrResume(ctx)
		if err == nil {
			err = f.watch(ctx)
		}
		if last := f.lastError(ctx, err); last != nil {
			return last
		}
		if historyLost(err) {
			f.resumable = false
		}
		if err := f.noteFailure(err); err != nil {
			return err
		}
		if err := pause.wait(ctx, f.c); err != nil {
			return err
		}
	}
}

// noteFailure tells the reader of an outage once listings or watches have kept failing.
func (f *follower) noteFailure(cause error) error {
	if f.failingSince.IsZero() {
		f.failingSince = time.Now()
	}
	if time.Since(f.failingSince) > sideCallTimeout {
		return f.reportOutage(cause)
	}
	return nil
}

// lastError returns the error with which the loop ends after err, or nil if it goes on.
func (f *follower) lastError(ctx context.Context, err error) error {
	switch stop, class := ended(ctx, f.c), etcdx.Classify(err); {
	case errors.Is(err, errLoopLeft):
		return err
	case stop != nil:
		return stop
	case errors.Is(err, errWatchClosed) && contextEnded(f.c):
		return errClientClosed // Close ends the watches before the connection
	case retryable(err), historyLost(err):
		return nil
	case f.keys.marks == nil: // the first listing fails as a Get would
		return err
	case forbidden(err), class == etcdx.ClassInvalid, class == etcdx.ClassClosed:
		return err
	case errors.Is(err, errWatchClosed), errors.Is(err, errKeysLeftOut):
		return err
	default:
		return nil
	}
}

// historyLost reports whether err means that only a listing can bring the copy up to date.
func historyLost(err error) bool {
	switch etcdx.Classify(err) {
	case etcdx.ClassCompacted, etcdx.ClassFutureRevision, etcdx.ClassClusterChanged:
		return true
	default:
		return errors.Is(err, errBatchTooLarge) || errors.Is(err, errCopyDiffers) || errors.Is(err, errCannotCompare)
	}
}

// listOrResume prepares the copy for a watch from f.revision.
func (f *follower) listOrResume(ctx context.Context) error {
	if f.resumable {
		// A new watch knows nothing of a restore before it. And grpc-proxy must not be
		// asked to watch from a revision that is compacted.
		return f.check(ctx, f.revision)
	}
	var l *listing
	var listErr error
	if err := f.await(ctx, func(ctx context.Context) { l, listErr = f.keys.list(ctx, f.c) }); err != nil {
		return err
	}
	if listErr != nil {
		return listErr
	}
	f.keys.marks, f.resumable = l.marks, true
	f.proveByListing(l.header)
	f.see(l.header.ClusterId, l.header.Revision)
	return f.update(Update{Events: l.events, Revision: l.header.Revision, Listed: true})
}

// watch yields what follows f.revision, and returns why that ended.
func (f *follower) watch(ctx context.Context) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	var changes clientv3.WatchChan
	watching, route := withRoute(ctx)
	f.route = route
	err := f.await(ctx, func(opening context.Context) {
		defer context.AfterFunc(opening, cancel)()
		changes = watchAfter(watching, f.c, f.keys.start, f.revision, clientv3.WithRange(f.keys.end))
	})
	// A watch counts as working once it has lasted until a later heartbeat.
	f.beat = f.monitor.latest.Load()
	for err == nil {
		select {
		case resp, open := <-changes:
			err = f.onResponse(ctx, &resp, open)
		case <-f.beat.replaced:
			err = f.onHeartbeat(ctx)
		case <-ctx.Done():
			err = ctx.Err()
		}
	}
	return err
}

// await runs call, and meanwhile tells the reader of an outage. The call goes on through
// that, since it may only be slow. await fails, and ends it, if the reader leaves.
func (f *follower) await(ctx context.Context, call func(context.Context)) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	done := make(chan struct{})
	go func() {
		defer close(done)
		call(ctx)
	}()
	for {
		select {
		case <-done:
			return nil
		case <-f.beat.replaced:
			if err := f.takeHeartbeat(); err != nil {
				cancel()
				<-done
				return err
			}
		}
	}
}

func (f *follower) onResponse(ctx context.Context, resp *clientv3.WatchResponse, open bool) error {
	err := watchError(resp, open)
	switch {
	case tooLarge(err):
		return errBatchTooLarge
	case err != nil || len(resp.Events) == 0:
		return err
	case otherCluster(f.seen.ClusterId, resp.Header.GetClusterId()):
		return etcdx.ErrClusterChanged // between the listing and the watch
	}
	if err := f.checkBefore(ctx, resp.Events[0].Kv.ModRevision); err != nil {
		return err
	}
	f.keys.apply(resp.Events)
	// The header's revision can be ahead of the events while a watch catches up.
	revision := resp.Events[len(resp.Events)-1].Kv.ModRevision
	f.see(f.seen.ClusterId, max(f.seen.Revision, revision))
	return f.update(Update{Events: resp.Events, Revision: revision})
}

func (f *follower) onHeartbeat(ctx context.Context) error {
	if err := f.takeHeartbeat(); err != nil || f.beat.outage != nil {
		return err
	}
	served := !f.route.Waiting()
	if served {
		f.failingSince = time.Time{}
	}
	if f.beat.header != nil && f.beat.sent.After(f.seenAt) {
		if clusterChanged(f.seen, f.beat.header) {
			return etcdx.ErrClusterChanged
		}
		f.see(f.seen.ClusterId, f.beat.header.Revision)
	}
	if err := f.checkAtRest(ctx); err != nil {
		return err
	}
	if current := served && !f.inDoubt() && !f.proof.behind; current && f.reported {
		return f.update(Update{Revision: f.revision})
	}
	return nil
}

// takeHeartbeat tells the reader of an outage, unless its watch has shown life since
// the failed read was sent. A read that succeeds needs no login, and so says nothing
// for a watch that has no stream.
func (f *follower) takeHeartbeat() error {
	f.beat = f.monitor.latest.Load()
	switch {
	case f.beat.outage != nil && !f.updatedAt.After(f.beat.sent):
		return f.reportOutage(f.beat.outage)
	case f.route != nil && f.route.Waiting():
		return f.noteFailure(errNoStream)
	default:
		return nil
	}
}

func (f *follower) see(cluster uint64, revision int64) {
	f.seen, f.seenAt = &pb.ResponseHeader{ClusterId: cluster, Revision: revision}, time.Now()
}

func (f *follower) update(u Update) error {
	f.revision, f.updatedAt, f.proof.behind = u.Revision, time.Now(), false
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
