package recipe

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"
)

// queueWindow is how many of the newest keys a candidate reads at first. It needs more
// only if they all belong to nested elections.
const queueWindow = 8

// A candidate queues for a term, again and again if it loses its place.
type candidate struct {
	c             *clientv3.Client
	prefix, value string
	ttl           time.Duration
	withdrawWait  time.Duration
	impatient     bool // it leaves if anyone is ahead
}

// run waits until ctx ends for a term, which lasts no longer than life.
func (cand candidate) run(ctx, life context.Context) (*Term, error) {
	var pause pacer
	var earlier error
	for {
		t, err := cand.queueOnce(ctx, life)
		if err == nil {
			return t, nil
		}
		mayPass := retryable(err) || lostHold(err)
		if errors.Is(err, ErrLocked) || !mayPass && ended(ctx, cand.c) == nil {
			return nil, err
		}
		if pause.wait(ctx, cand.c) != nil {
			return nil, whyStopped(ctx, cand.c, err, earlier)
		}
		earlier = err
	}
}

// queueOnce takes one place in the queue, on a new lease, and gives it up unless it wins.
func (cand candidate) queueOnce(ctx, life context.Context) (*Term, error) {
	l, err := grant(ctx, cand.c, cand.ttl)
	if err != nil {
		return nil, err
	}
	t := &Term{c: cand.c, prefix: cand.prefix + "/", key: fmt.Sprintf("%s/%x", cand.prefix, l.id), lease: l}
	life, t.end = context.WithCancelCause(life)
	stopWaiting := context.AfterFunc(ctx, func() { t.end(context.Cause(ctx)) })
	err = cand.awaitTurn(ctx, life, t)
	stopWaiting()
	switch {
	case ctx.Err() != nil:
		err = cmp.Or(err, ctx.Err())
	case t.ctx != nil && !errors.Is(err, ErrLocked):
		err = cmp.Or(context.Cause(t.ctx), err)
	}
	if err == nil {
		return t, nil
	}
	t.end(err)
	cand.withdraw(ctx, l, err)
	return nil, err
}

// withdraw waits a while for the lease to go, and leaves the rest to the background.
func (cand candidate) withdraw(ctx context.Context, l *lease, why error) {
	l.startRevoke()
	if !errors.Is(why, ErrLocked) {
		_ = l.awaitRevokedFor(cand.withdrawWait)
		return
	}
	// etcd has just answered, and a key that lingered would fail the caller's next try.
	ctx, cancel := context.WithTimeout(ctx, closeWait)
	defer cancel()
	_ = l.awaitRevoked(ctx)
}

// awaitTurn writes t's key, and returns nil once that is the first in line.
func (cand candidate) awaitTurn(ctx, life context.Context, t *Term) (err error) {
	t.ctx, _, err = t.lease.keepAlive(life) // t.end releases it
	if err != nil {
		return fmt.Errorf("renewing lease %x: %w", t.lease.id, cmp.Or(ctx.Err(), err))
	}
	ctx, cancel := until(ctx, t.ctx)
	defer cancel()
	ahead, err := t.join(ctx, cand.value)
	if err != nil {
		return fmt.Errorf("joining the queue: %w", err)
	}
	if ahead.kv != nil && cand.impatient {
		return fmt.Errorf("%w, with the key %q", ErrLocked, ahead.kv.Key)
	}
	go func(revision int64) {
		t.end(fmt.Errorf("recipe: holding %q: %w", t.key, t.guardKey(revision)))
	}(ahead.revision)

	var pause pacer
	for ahead.kv != nil {
		key := string(ahead.kv.Key)
		if err = awaitChange(ctx, t.c, key, ahead.revision); errors.Is(err, errKeyChanged) {
			err = nil
		} else {
			err = pause.wait(ctx, t.c) // the watch has failed, and a read takes its place
		}
		if err == nil {
			ahead, err = t.nextAhead(ctx, queueWindow)
		}
		if err != nil {
			return fmt.Errorf("waiting behind %q: %w", key, err)
		}
	}
	return nil
}

// join writes t's key, and returns the candidate just ahead, as nextAhead does.
func (t *Term) join(ctx context.Context, value string) (keyState, error) {
	resp, err := putAndRead(ctx, t.c, t.key, value, t.lease, 0, t.newestKeys(0, queueWindow))
	if err != nil {
		return keyState{}, err
	}
	own, err := keyStateOf(resp)
	if err != nil {
		return keyState{}, err
	}
	t.revision = own.kv.CreateRevision
	const queue, ownKey = 1, 2         // the put comes first
	if len(resp.Responses) <= ownKey { // an earlier attempt wrote the key, so this one read no queue
		return t.nextAhead(ctx, queueWindow)
	}
	return t.aheadIn(ctx, resp.Responses[queue].GetResponseRange(), own.revision)
}

// newestKeys reads the queue from its back. Zero means no bound, for either argument.
func (t *Term) newestKeys(maxCreateRevision, limit int64) clientv3.Op {
	return clientv3.OpGet(t.prefix, clientv3.WithPrefix(), clientv3.WithKeysOnly(), clientv3.WithLimit(limit),
		clientv3.WithMaxCreateRev(maxCreateRevision), clientv3.WithSort(clientv3.SortByCreateRevision, clientv3.SortDescend))
}

// nextAhead reads the candidate just ahead, at a revision at which t's own key
// is there. It fails if that key is not.
func (t *Term) nextAhead(ctx context.Context, limit int64) (keyState, error) {
	resp, err := persist(ctx, t.c, func(ctx context.Context) (*clientv3.TxnResponse, error) {
		return t.c.Txn(ctx).If(t.Fence()).Then(t.newestKeys(t.revision-1, limit)).Commit()
	})
	switch {
	case err != nil:
		return keyState{}, err
	case !resp.Succeeded:
		return keyState{}, errKeyChanged
	case len(resp.Responses) == 0:
		return keyState{}, errBadReply
	default:
		return t.aheadIn(ctx, resp.Responses[0].GetResponseRange(), resp.Header.GetRevision())
	}
}

// aheadIn finds the candidate just ahead in a reply to newestKeys, or else reads on.
func (t *Term) aheadIn(ctx context.Context, newest *pb.RangeResponse, revision int64) (keyState, error) {
	for _, kv := range newest.GetKvs() {
		if kv.CreateRevision < t.revision && isCandidate(t.prefix, kv) {
			return keyState{kv, revision}, nil
		}
	}
	if newest.GetMore() {
		return t.nextAhead(ctx, 0)
	}
	return keyState{revision: revision}, nil
}

// isCandidate reports whether a key under prefix, which has its slash, is in that
// prefix's queue. A key with a further slash is in the queue of a nested election.
func isCandidate(prefix string, kv *mvccpb.KeyValue) bool {
	return !bytes.Contains(bytes.TrimPrefix(kv.Key, []byte(prefix)), []byte("/"))
}
