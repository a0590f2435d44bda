package recipe

import (
	"cmp"
	"context"
	"errors"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
)

// An audit is a check of a copy whose watch may fail in silence, as grpc-proxy's can: it
// may go dead, or skip events. These bound what audits cost the server.
const (
	minAuditGap       = 4 * time.Second
	auditGapPerReader = 100 * time.Millisecond // on the same client
	scanGapPerByte    = 10 * time.Microsecond  // of the copy: 10 s for 1 MB
)

// A proof is what is known of whether a reader's copy is etcd's. There are two grounds
// for doubt. An outage may have hidden a restore, after which the store passed the same
// revisions again. And a watch that is not served by a member may have missed events.
type proof struct {
	at time.Time // when the copy was last listed, or found to match

	// term is the raft term from before any outage that has not been checked. A restore
	// restarts the members, and so as a rule changes it.
	term uint64
	// restarted is set if the latest outage came with another term, which calls for scans.
	restarted bool
	// backlogEnd is the store's revision after the latest outage. An event up to there may
	// have been queued since before a restore, so it sets tookBacklog for one more check.
	backlogEnd  int64
	tookBacklog bool

	auditedAt       time.Time // when an audit was last due, or the copy listed
	nextScan        time.Time // audits before this make only a spot check
	scannedRevision int64     // the copy was listed or scanned at this revision

	failed bool // a check got no answer, and no heartbeat has succeeded since
	behind bool // a check found changes, and no update has come since
}

func (f *follower) proveByListing(header *pb.ResponseHeader) {
	now := time.Now()
	f.proof = proof{at: now, auditedAt: now, term: header.RaftTerm}
	f.noteScan(header.Revision)
}

func (f *follower) noteScan(revision int64) {
	f.proof.scannedRevision = revision
	f.proof.nextScan = time.Now().Add(time.Duration(f.keys.size()) * scanGapPerByte)
}

// hadOutage reports whether there has been one since the copy was last proved.
func (f *follower) hadOutage() bool { return f.monitor.latest.Load().lastOutage.After(f.proof.at) }

func (f *follower) inDoubt() bool { return f.hadOutage() || f.proof.tookBacklog }

// claimAudit reports whether an audit is due, and if so counts the gap to the next from now.
func (f *follower) claimAudit() bool {
	gap := max(minAuditGap, time.Duration(f.monitor.readers.Load())*auditGapPerReader)
	if f.seen.Revision <= f.proof.scannedRevision || time.Since(f.proof.auditedAt) < gap {
		return false
	}
	f.proof.auditedAt = time.Now()
	return !f.route.Direct()
}

// checkBefore returns an error if an event at revision does not follow from the copy.
func (f *follower) checkBefore(ctx context.Context, revision int64) error {
	if f.checkDueBefore(revision) {
		if err := f.check(ctx, revision-1); err != nil {
			return err
		}
	}
	if revision <= f.proof.backlogEnd {
		f.proof.tookBacklog = true
	}
	return nil
}

func (f *follower) checkDueBefore(revision int64) bool {
	switch p := f.proof; {
	case p.failed:
		return false // or else each event would wait for a check that hangs
	case p.behind:
		return true // this event may not be all that the copy lacks
	case p.tookBacklog && revision > p.backlogEnd:
		return true
	default:
		return f.hadOutage() || f.claimAudit()
	}
}

// checkAtRest compares the copy with etcd's present keys, if that is due. After a
// difference, the watch has until the next heartbeat to bring the changes.
func (f *follower) checkAtRest(ctx context.Context) error {
	f.proof.failed = false
	switch {
	case f.proof.behind:
		return errCopyDiffers
	case !f.inDoubt() && !f.claimAudit():
		f.proof.term = cmp.Or(f.beat.header.GetRaftTerm(), f.proof.term)
		return nil
	}
	err := f.check(ctx, 0)
	if errors.Is(err, errCopyDiffers) {
		f.proof.behind, f.beat = true, f.monitor.latest.Load()
		return nil
	}
	return err
}

// check compares the copy with etcd's keys at revision, or now if that is 0. It returns
// errCopyDiffers if they differ. If etcd does not say, the doubt stays and the watch goes on.
func (f *follower) check(ctx context.Context, revision int64) error {
	afterOutage, inDoubt := f.hadOutage(), f.inDoubt()
	var result error
	if err := f.await(ctx, func(ctx context.Context) { result = f.compare(ctx, revision, afterOutage) }); err != nil {
		return err
	}
	switch {
	case result == nil:
		f.proof.at, f.proof.tookBacklog = time.Now(), false
		return nil
	case errors.Is(result, errCopyDiffers), historyLost(result):
		return result
	case inDoubt && !retryable(result) && !denied(result):
		return errCannotCompare
	default:
		f.proof.failed = true
		return nil
	}
}

// compare makes a spot check, and a scan too if there is a reason for one.
func (f *follower) compare(ctx context.Context, revision int64, afterOutage bool) error {
	p := &f.proof
	header, err := f.keys.spotCheck(ctx, f.c, revision)
	if err != nil {
		return err
	}
	if afterOutage {
		p.restarted, p.backlogEnd = header.GetRaftTerm() != p.term, header.GetRevision()
	}
	revision = cmp.Or(revision, header.GetRevision())
	mayBeRestored := p.restarted && (afterOutage || p.tookBacklog)
	scanDue := revision > p.scannedRevision && time.Now().After(p.nextScan)
	// A restore can also end in the same term, and the watch then skips the revisions that it
	// had passed with no event. That is rare, and worth a scan only if it takes one page.
	mayHaveSkipped := afterOutage && revision > f.revision && f.keys.size() <= scanPageBytes
	if mayBeRestored || mayHaveSkipped || scanDue && !f.route.Direct() {
		if err := f.keys.scan(ctx, f.c, revision); err != nil {
			return err
		}
		f.noteScan(revision)
	}
	p.term = header.GetRaftTerm()
	return nil
}
