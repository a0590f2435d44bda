package recipe

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"sync/atomic"
	"time"

	"go.etcd.io/etcd/api/v3/mvccpb"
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
// An attempt writes only if the key is unchanged since the commit began, and then
// changes it too. So at most one applies. The key exists before the first is
// sent, so one that arrives after the key has gone applies nothing either.
type receipt struct {
	number int
	uses   int64 // tells this commit's value from earlier ones

	key    string // empty if it has to be created
	lapses int64  // the Once's count when the key was created or checked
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
	// Naming the lease would have etcd check the user's permission on every receipt.
	record := func(value string) []clientv3.Op {
		return []clientv3.Op{clientv3.OpPut(r.key, value, clientv3.WithIgnoreLease())}
	}
	guard, read := []clientv3.Cmp{unchanged(r.key, r.modRevision)}, []clientv3.Op{clientv3.OpGet(r.key)}

	// The second branch also runs when the guard fails, so writes in it need a
	// guard of their own. Nesting is kept to that case: it is slow, and older
	// servers, such as 3.5.21, leave nested writes out of the quota.
	s := submission{c: c, nested: slices.ContainsFunc(otherwise, func(op clientv3.Op) bool { return !op.IsGet() })}
	if s.nested {
		otherwise = []clientv3.Op{clientv3.OpTxn(guard, slices.Concat(otherwise, record(ranOtherwise)), read)}
	} else {
		otherwise = slices.Concat(otherwise, read)
	}
	got, err := s.send(ctx, slices.Concat(guard, cmps), slices.Concat(then, record(ranThen)), otherwise)
	if err != nil {
		return Outcome{}, s.failure(err)
	}
	outcome := Outcome{Succeeded: got.resp.Succeeded, Revision: got.resp.Header.Revision, Response: got.resp}

	if got.found != nil && got.found.ModRevision == r.modRevision {
		// The comparisons failed, and nothing was written. That is the outcome,
		// once no other attempt can come late and find them true.
		if !s.mayHaveApplied.Load() {
			return outcome, nil
		}
		if got, err = s.send(ctx, guard, record(ranOtherwise), read); err != nil {
			return Outcome{}, s.failure(err)
		}
	}

	if got.wrote {
		r.modRevision, r.version = got.resp.Header.Revision, r.version+1
		return outcome, nil
	}
	// The value says which branch ran only if nothing else has been written since.
	if !r.writtenOnceSince(got.found) {
		r.key = ""
		return Outcome{}, s.failure(errReceiptGone)
	}
	r.modRevision, r.version = got.found.ModRevision, got.found.Version
	switch value := string(got.found.Value); {
	case value == ranOtherwise && !s.nested:
		return outcome, nil
	case value == ranThen || value == ranOtherwise:
		return Outcome{Succeeded: value == ranThen, Revision: r.modRevision}, nil
	default:
		return Outcome{}, errOvertaken
	}
}

// writtenOnceSince reports whether found is r's key, exactly one write later.
func (r *receipt) writtenOnceSince(found *mvccpb.KeyValue) bool {
	return found != nil && found.CreateRevision == r.createRevision && found.Version == r.version+1
}

// A submission is all the attempts to get one transaction to etcd.
type submission struct {
	c      *clientv3.Client
	nested bool // the second branch is one nested transaction

	waiting        atomic.Int32 // attempts that have no reply yet
	mayHaveApplied atomic.Bool
}

// A reply is the answer to an attempt, whose last operation either wrote the
// receipt or read it.
type reply struct {
	resp  *clientv3.TxnResponse // flat, and without that operation
	wrote bool
	found *mvccpb.KeyValue // nil if it wrote, or there is no receipt
}

func (s *submission) send(ctx context.Context, cmps []clientv3.Cmp, then, otherwise []clientv3.Op) (reply, error) {
	return write(ctx, s.c, sizeOf(cmps, then, otherwise), func(ctx context.Context) (got reply, err error) {
		s.waiting.Add(1)
		resp, err := s.c.Txn(ctx).If(cmps...).Then(then...).Else(otherwise...).Commit()
		others := s.waiting.Add(-1)
		if err == nil {
			got, err = s.parse(resp)
		}
		switch {
		case got.wrote || etcdx.MaybeApplied(err):
			s.mayHaveApplied.Store(true)
		case err == nil && others > 0:
			_ = sleep(ctx, s.c, replyGrace) // cut short if that reply comes
		}
		return got, err
	})
}

func (s *submission) parse(resp *clientv3.TxnResponse) (reply, error) {
	if s.nested && !resp.Succeeded && len(resp.Responses) > 0 {
		resp.Responses = resp.Responses[0].GetResponseTxn().GetResponses()
	}
	at, err := keyStateOf(resp)
	if err != nil {
		return reply{}, err
	}
	last := len(resp.Responses) - 1
	got := reply{resp: resp, wrote: resp.Responses[last].GetResponsePut() != nil, found: at.kv}
	resp.Responses = resp.Responses[:last]
	return got, nil
}

// sizeOf adds up the keys and values in a transaction.
func sizeOf(cmps []clientv3.Cmp, then, otherwise []clientv3.Op) (size int) {
	for i := range cmps {
		size += len(cmps[i].KeyBytes()) + len(cmps[i].ValueBytes())
	}
	for _, ops := range [][]clientv3.Op{then, otherwise} {
		for _, op := range ops {
			size += len(op.KeyBytes()) + len(op.ValueBytes()) + sizeOf(op.Txn())
		}
	}
	return size
}

// failure marks err as in doubt if any attempt may have applied, even though etcd
// refused the last.
func (s *submission) failure(err error) error {
	if s.mayHaveApplied.Load() {
		return fmt.Errorf("%w: %w", errInDoubt, err)
	}
	return err
}
