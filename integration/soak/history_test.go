package soak

import (
	"fmt"
	"maps"
	"math"
	"slices"

	"github.com/anishathalye/porcupine"
	clientv3 "go.etcd.io/etcd/client/v3"
)

// An event is one change to the store. A deletion has the value "".
type event struct {
	revision   int64
	key, value string
	deleted    bool
}

func eventOf(ev *clientv3.Event) event {
	return event{ev.Kv.ModRevision, string(ev.Kv.Key), string(ev.Kv.Value), ev.Type == clientv3.EventTypeDelete}
}

// register is the model of one key. Its state is the value.
var register = porcupine.Model{
	Init: func() any { return "" },
	Step: func(state, input, _ any) (bool, any) {
		value, c := state.(string), input.(*call)
		return c.outcome == inDoubt || c.found == value, c.applyTo(value)
	},
}

// checkLinearizable leaves out the calls that failed for certain. A write in
// doubt never returns, so it may take effect at any later time, or after all
// that was seen.
func checkLinearizable(calls []*call) (problems []error) {
	byKey := make(map[string][]porcupine.Operation)
	for _, c := range calls {
		op := porcupine.Operation{Input: c, Call: int64(c.began), Return: int64(c.ended)}
		if c.outcome == inDoubt {
			op.Return = math.MaxInt64
		}
		if c.outcome != failed {
			byKey[c.key] = append(byKey[c.key], op)
		}
	}
	for _, key := range slices.Sorted(maps.Keys(byKey)) {
		switch ops := byKey[key]; porcupine.CheckOperationsTimeout(register, ops, patience) {
		case porcupine.Illegal:
			problems = append(problems, fmt.Errorf("the %d calls on %s are not linearizable", len(ops), key))
		case porcupine.Unknown:
			return append(problems, fmt.Errorf("the %d calls on %s could not be checked in %v", len(ops), key, patience))
		}
	}
	return problems
}

func revisionsByValue(history []event) map[string][]int64 {
	revisions := make(map[string][]int64)
	for _, ev := range history {
		if ev.value != "" {
			revisions[ev.value] = append(revisions[ev.value], ev.revision)
		}
	}
	return revisions
}

// checkWrites finds each Put and Txn in the history by its value.
func checkWrites(calls []*call, history []event) (problems []error) {
	written := revisionsByValue(history)
	for _, c := range calls {
		switch revisions := written[c.value]; {
		case c.value == "":
		case len(revisions) > 1:
			problems = append(problems, fmt.Errorf("%v was applied more than once, at revisions %v", c, revisions))
		case c.outcome == failed && len(revisions) > 0:
			problems = append(problems, fmt.Errorf("%v was applied, at revision %d", c, revisions[0]))
		case c.outcome == answered && !slices.Contains(revisions, c.revision):
			problems = append(problems, fmt.Errorf("%v is not in the history at that revision", c))
		}
	}
	return problems
}

// checkDeletes has each deletion in the history accounted for by a call of its
// own, since a Delete leaves no value to know it by.
func checkDeletes(calls []*call, history []event) (problems []error) {
	acknowledged := make(map[event]*call)
	doubts := make(map[string]int)
	for _, c := range calls {
		switch {
		case c.verb != del:
		case c.outcome == inDoubt:
			doubts[c.key]++
		case c.outcome == answered && c.found != "":
			acknowledged[event{revision: c.revision, key: c.key, deleted: true}] = c
		}
	}
	for _, ev := range history {
		switch {
		case !ev.deleted:
		case acknowledged[ev] != nil:
			delete(acknowledged, ev)
		case doubts[ev.key] > 0:
			doubts[ev.key]--
		default:
			problems = append(problems, fmt.Errorf("%s was deleted at revision %d by a Delete that was repeated, or said not to be applied", ev.key, ev.revision))
		}
	}
	for _, c := range acknowledged {
		problems = append(problems, fmt.Errorf("%v is not in the history at that revision", c))
	}
	return problems
}
