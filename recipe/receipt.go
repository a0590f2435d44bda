package recipe

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"sync/atomic"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdx/etcdx"
)

// replyGrace is how long an attempt that found the receipt waits for the one
// that wrote it, whose reply has the full response.
const replyGrace = 200 * time.Millisecond

var (
	errInDoubt     = errors.New("the transaction may have been applied")
	errReceiptGone = errors.New("its receipt has expired or was deleted")
	errOvertaken   = errors.New("an abandoned commit wrote the receipt first")
)

// A receipt is a key that one commit after another overwrites.
//
// Every attempt requires the key to be unchanged since the commit began, and
// changes it. So at most one attempt applies. The key exists before the first
// is sent, so one that arrives after the key has gone applies nothing either.
type receipt struct {
	number int
	uses   int64 // tells this commit's value from earlier ones

	key   string // empty if it has to be created
	lease clientv3.LeaseID
	// These are as last seen in etcd.
	createRevision, modRevision, version int64
}

// send commits the transaction against r as it was last seen. After
// errOvertaken, or errReceiptGone without errInDoubt, no attempt has applied or
// ever will.
func (r *receipt) send(ctx context.Context, c *clientv3.Client, cmps []clientv3.Cmp, then, otherwise []clientv3.Op) (Outcome, error) {
	r.uses++
	use := strconv.FormatInt(r.uses, 10)
	ranThen, ranOtherwise := use+" then", use+" else"
	record := func(value string) []clientv3.Op {
		return []clientv3.Op{clientv3.OpPut(r.key, value, clientv3.WithLease(r.lease))}
	}
	// Only the second branch is nested. Older servers, such as 3.5.21, leave nested
	// writes out of the quota, and would take them even under a NOSPACE alarm.
	guard := []clientv3.Cmp{unchanged(r.key, r.modRevision)}
	cmps, then = slices.Concat(guard, cmps), slices.Concat(then, record(ranThen))
	nested := clientv3.OpTxn(guard, slices.Concat(otherwise, record(ranOtherwise)), []clientv3.Op{clientv3.OpGet(r.key)})

	var waiting atomic.Int32 // attempts that have no reply yet
	var mayHaveApplied atomic.Bool
	resp, err := retry(ctx, c, func(ctx context.Context) (*clientv3.TxnResponse, error) {
		waiting.Add(1)
		resp, err := c.Txn(ctx).If(cmps...).Then(then...).Else(nested).Commit()
		others := waiting.Add(-1)
		switch {
		case etcdx.MaybeApplied(err) || err == nil && applied(resp):
			mayHaveApplied.Store(true)
		case err == nil && others > 0:
			_ = sleep(ctx, c, replyGrace) // cut short if that reply comes
		}
		return resp, err
	})

	if err == nil && applied(resp) {
		r.modRevision, r.version = resp.Header.Revision, r.version+1
		if !resp.Succeeded {
			resp.Responses = resp.Responses[0].GetResponseTxn().Responses
		}
		resp.Responses = resp.Responses[:len(resp.Responses)-1]
		return Outcome{Succeeded: resp.Succeeded, Revision: resp.Header.Revision, Response: resp}, nil
	}
	if err == nil {
		switch value, ok := r.advance(resp); {
		case !ok:
			r.key, err = "", errReceiptGone
		case value == ranThen || value == ranOtherwise:
			return Outcome{Succeeded: value == ranThen, Revision: r.modRevision}, nil
		default:
			return Outcome{}, errOvertaken
		}
	}
	if mayHaveApplied.Load() {
		// A refusal of the last attempt says nothing about the earlier ones.
		err = fmt.Errorf("%w: %w", errInDoubt, err)
	}
	return Outcome{}, err
}

// applied reports whether the attempt that got resp is the one that took effect.
func applied(resp *clientv3.TxnResponse) bool {
	return resp.Succeeded || resp.Responses[0].GetResponseTxn().Succeeded
}

// advance returns the value that an attempt found in r. It reports false unless
// exactly one write has come since r was last seen, as only then does the value
// tell all that happened.
func (r *receipt) advance(resp *clientv3.TxnResponse) (string, bool) {
	kvs := resp.Responses[0].GetResponseTxn().Responses[0].GetResponseRange().Kvs
	if len(kvs) == 0 || kvs[0].CreateRevision != r.createRevision || kvs[0].Version != r.version+1 {
		return "", false
	}
	r.modRevision, r.version = kvs[0].ModRevision, kvs[0].Version
	return string(kvs[0].Value), true
}
