package soak

import (
	"context"
	"fmt"
	"math/rand/v2"
	"sync"
	"time"

	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdx/etcdx"
)

// longestCall is the longest deadline that a call gets.
const longestCall = 2 * time.Second

type verb string

const (
	get  verb = "Get"
	put  verb = "Put"
	del  verb = "Delete"
	swap verb = "Txn" // compare and swap
)

type outcome int

const (
	answered outcome = iota
	failed           // a read, or a write for which MaybeApplied said no
	inDoubt          // a write for which MaybeApplied said yes
)

// A call is one request and what came of it. An absent key has the value "".
type call struct {
	verb   verb
	key    string
	value  string // what a Put or Txn writes; no two calls share one
	expect string // what a Txn compares with

	began, ended time.Duration
	outcome      outcome
	err          error
	found        string // the key's value just before the call took effect
	revision     int64
}

func (c *call) String() string {
	request := fmt.Sprintf("%s %s %q at %.3fs", c.verb, c.key, c.value, c.began.Seconds())
	if c.err != nil {
		return fmt.Sprintf("%s (MaybeApplied=%t for %q)", request, c.outcome == inDoubt, c.err)
	}
	return fmt.Sprintf("%s (found %q, revision %d)", request, c.found, c.revision)
}

// write makes random calls until ctx ends.
func (r *round) write(ctx context.Context, cli *client, random *rand.Rand) {
	verbs := []verb{get, put, put, del, swap, swap}
	for pause(ctx, between(random, 5*time.Millisecond, 40*time.Millisecond)) {
		c := r.ledger.next(verbs[random.IntN(len(verbs))])
		callCtx, cancel := context.WithTimeout(ctx, between(random, 400*time.Millisecond, longestCall))
		c.began = time.Since(r.start)
		c.err = c.send(callCtx, cli)
		c.ended = time.Since(r.start)
		cancel()
		switch {
		case c.err == nil:
			c.outcome = answered
		case c.verb != get && etcdx.MaybeApplied(c.err):
			c.outcome = inDoubt
		default:
			c.outcome = failed
		}
		r.ledger.record(c)
	}
}

// send has every call report the value that it found, so that no state goes unseen.
func (c *call) send(ctx context.Context, kv clientv3.KV) error {
	switch c.verb {
	case get:
		resp, err := kv.Get(ctx, c.key)
		if err != nil {
			return err
		}
		c.found, c.revision = valueOf(resp.Kvs...), resp.Header.Revision
	case put:
		resp, err := kv.Put(ctx, c.key, c.value, clientv3.WithPrevKV())
		if err != nil {
			return err
		}
		c.found, c.revision = valueOf(resp.PrevKv), resp.Header.Revision
	case del:
		resp, err := kv.Delete(ctx, c.key, clientv3.WithPrevKV())
		if err != nil {
			return err
		}
		c.found, c.revision = valueOf(resp.PrevKvs...), resp.Header.Revision
	case swap:
		same := clientv3.Compare(clientv3.Value(c.key), "=", c.expect)
		if c.expect == "" {
			same = clientv3.Compare(clientv3.Version(c.key), "=", 0)
		}
		// Both branches write, so that a repeat shows in the history.
		resp, err := kv.Txn(ctx).If(same).
			Then(clientv3.OpGet(c.key), clientv3.OpPut(c.key, c.value)).
			Else(clientv3.OpGet(c.key), clientv3.OpPut(c.key+"/missed", c.value)).
			Commit()
		if err != nil {
			return err
		}
		c.found, c.revision = valueOf(resp.Responses[0].GetResponseRange().Kvs...), resp.Header.Revision
	}
	return nil
}

func valueOf(kvs ...*mvccpb.KeyValue) string {
	if len(kvs) == 0 {
		return ""
	}
	return string(kvs[0].GetValue())
}

// All writers share one key, and move to a new one at either of these limits.
// The search for a linearization doubles with each write in doubt on a key.
const (
	callsPerKey  = 200
	doubtsPerKey = 2
)

// A ledger hands out calls, and keeps those that were made.
type ledger struct {
	prefix string

	mu     sync.Mutex
	calls  []*call
	issued int
	key    string
	uses   int
	doubts int
	latest string // a guess at the key's value, so that some swaps succeed
}

func newLedger(prefix string) *ledger { return &ledger{prefix: prefix, key: prefix + "k0"} }

func (l *ledger) next(v verb) *call {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.uses >= callsPerKey || l.doubts >= doubtsPerKey {
		l.key, l.uses, l.doubts, l.latest = fmt.Sprintf("%sk%d", l.prefix, l.issued), 0, 0, ""
	}
	l.issued++
	l.uses++
	c := &call{verb: v, key: l.key, expect: l.latest}
	if v == put || v == swap {
		c.value = fmt.Sprintf("v%d", l.issued)
	}
	return c
}

func (l *ledger) record(c *call) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.calls = append(l.calls, c)
	switch {
	case c.key != l.key:
	case c.outcome == inDoubt:
		l.doubts++
	case c.outcome == answered:
		l.latest = c.applyTo(c.found)
	}
}

// applyTo returns the value that c leaves in a key that held before.
func (c *call) applyTo(before string) string {
	if c.verb == get || c.verb == swap && before != c.expect {
		return before
	}
	return c.value
}
