package recipe

import (
	"bytes"
	"cmp"
	"context"
	"iter"

	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"
)

// Leaders yields the key that is first in line in the election or lock at prefix:
// at the start, and whenever that key or its value changes. It yields nil while
// there is none. The user needs permission only to read, and owns what is yielded.
//
// Errors are as from [ListWatch], and the key that comes with one is nil. After a
// transient error the leader is yielded again, changed or not. Leaders that came
// and went are skipped only if that history is lost.
func Leaders(ctx context.Context, c *clientv3.Client, prefix string) iter.Seq2[*mvccpb.KeyValue, error] {
	return func(yield func(*mvccpb.KeyValue, error) bool) {
		if prefix == "" {
			yield(nil, emptyKeyError("the election's prefix"))
			return
		}
		l := &line{prefix: prefix + "/", keys: make(map[string]*mvccpb.KeyValue), yield: yield}
		for u, err := range ListWatch(ctx, c, l.prefix) {
			if !l.follow(u, err) {
				return
			}
		}
	}
}

// A line is the queue as one range over Leaders knows it. Its methods report whether the reader wants more.
type line struct {
	prefix string // with its slash
	keys   map[string]*mvccpb.KeyValue
	yield  func(*mvccpb.KeyValue, error) bool

	told   bool             // the last thing yielded was leader, and not an error
	leader *mvccpb.KeyValue // one of keys' values, past or present
}

func (l *line) follow(u Update, err error) bool {
	if err != nil {
		l.told = false
		return l.yield(nil, err)
	}
	for i, ev := range u.Events {
		// History can hold several revisions, each with a leader of its own.
		nextRevision := i > 0 && ev.Kv.ModRevision != u.Events[i-1].Kv.ModRevision
		if nextRevision && !u.Listed && !l.tell() {
			return false
		}
		if ev.Type == clientv3.EventTypeDelete {
			delete(l.keys, string(ev.Kv.Key))
		} else if isCandidate(l.prefix, ev.Kv) {
			l.keys[string(ev.Kv.Key)] = ev.Kv
		}
	}
	return l.tell()
}

// tell yields the first in line, unless that was the last thing yielded.
func (l *line) tell() bool {
	var first *mvccpb.KeyValue
	for _, kv := range l.keys {
		if first == nil || isAhead(kv, first) {
			first = kv
		}
	}
	if l.told && first == l.leader {
		return true
	}
	l.told, l.leader = true, first
	if first == nil {
		return l.yield(nil, nil)
	}
	return l.yield(&mvccpb.KeyValue{
		Key: bytes.Clone(first.Key), Value: bytes.Clone(first.Value), Lease: first.Lease,
		CreateRevision: first.CreateRevision, ModRevision: first.ModRevision, Version: first.Version,
	}, nil)
}

func isAhead(a, b *mvccpb.KeyValue) bool {
	return cmp.Or(cmp.Compare(a.CreateRevision, b.CreateRevision), bytes.Compare(a.Key, b.Key)) < 0
}
