package recipe_test

import (
	"iter"
	"testing"

	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdx/etcdx"
	"github.com/etcdx/etcdx/integration/internal/cluster"
	"github.com/etcdx/etcdx/recipe"
)

const nobody = "<nobody>"

// An onlooker pulls from Leaders, which stands still between pulls.
type onlooker struct {
	e    *env
	pull func() (*mvccpb.KeyValue, error, bool)
}

func (e *env) observe(cli *client) onlooker {
	pull, stop := iter.Pull2(recipe.Leaders(e.ctx, cli.Client, e.name))
	e.Cleanup(stop)
	return onlooker{e, pull}
}

// want takes the values of the next leaders.
func (o onlooker) want(values ...string) {
	o.e.Helper()
	for _, want := range values {
		kv, err, _ := o.pull()
		o.e.check(err)
		got := nobody
		if kv != nil {
			got = string(kv.Value)
			clear(kv.Key) // it is the reader's
			kv.CreateRevision = 1 << 60
		}
		if got != want {
			o.e.Fatalf("the leader is %s, want %s", got, want)
		}
	}
}

func TestLeadersYieldsEachChangeAndNothingElse(t *testing.T) {
	e := onShared(t)
	e.put(e.name+"-neighbor/1", "a candidate elsewhere")
	o := e.observe(e.newClient())
	o.want(nobody)

	// The watch opens with the next pull, so all this comes as one batch.
	e.put(e.name+"/c", "first")
	e.put(e.name+"/b", "second")
	e.put(e.name+"/a", "third")
	e.put(e.name+"/c", "proclaimed")
	e.delete(e.name + "/c")
	o.want("first", "proclaimed", "second")

	e.put(e.name+"/d", "fourth")
	e.delete(e.name+"/", clientv3.WithPrefix())
	o.want(nobody)
	e.lead(e.newClient(), longTTL)
	o.want("leader")
}

func TestLeadersCarriesOnThroughACompactionAndAnOutage(t *testing.T) {
	e, _ := onOwn(t, cluster.Config{})
	e.put(e.name+"/c", "first")
	cli := e.newClient()
	o := e.observe(cli)
	o.want("first")
	e.put(e.name+"/b", "second")
	e.put(e.name+"/a", "third")
	e.delete(e.name + "/c")
	e.compact()
	o.want("second")

	cli.cutOff()
	if _, err, _ := o.pull(); !etcdx.IsTransient(err) {
		t.Fatalf("got %v, want a transient error", err)
	}
	cli.reconnect()
	o.want("second")
	e.delete(e.name + "/b")
	o.want("third")
}

func TestAnElectionIgnoresTheCandidatesOfOneNestedInIt(t *testing.T) {
	e := onShared(t)
	cli := e.newClient()
	e.lock(cli, e.name+"/nested", longTTL)
	o := e.observe(cli)
	o.want(nobody)
	first := e.lead(cli, longTTL)
	o.want("leader")

	// More of them than a candidate's first read takes stand between it and the leader.
	e.fill(e.name+"/nested/", 100, "nested")
	second := e.campaign(e.ctx, cli, "second", longTTL)
	e.awaitKeys(e.name, 103)
	e.wantNoWin(second, windDown)
	e.check(first.Resign(e.ctx))
	e.awaitWin(second)
	o.want("second")
}
