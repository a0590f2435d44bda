package recipe_test

import (
	"context"
	"log"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdx/etcdx"
	"github.com/etcdx/etcdx/recipe"
)

// The examples take these as given. The client is from etcdx.New.
var (
	ctx context.Context
	cli *clientv3.Client
)

func ExampleListWatch() {
	config := make(map[string]string)
	for update, err := range recipe.ListWatch(ctx, cli, "config/") {
		if err != nil {
			log.Print(err) // the loop ends by itself, unless etcdx.IsTransient(err)
			continue
		}
		for _, ev := range update.Events {
			if ev.Type == clientv3.EventTypeDelete {
				delete(config, string(ev.Kv.Key))
			} else {
				config[string(ev.Kv.Key)] = string(ev.Kv.Value)
			}
		}
		log.Printf("%d settings at revision %d", len(config), update.Revision)
	}
}

func ExampleRegister() {
	reg, err := recipe.Register(ctx, cli, "services/api/node1", "10.0.0.1:8080", 10*time.Second)
	if err != nil {
		log.Print(err)
		return
	}
	defer func() { _ = reg.Close() }()

	for open := true; open; _, open = <-reg.Changed() {
		if err := reg.Err(); err != nil {
			log.Print("may not be registered: ", err)
		}
	}
}

func ExampleCampaign() {
	term, err := recipe.Campaign(ctx, cli, "elections/scheduler", "node1", 10*time.Second)
	if err != nil {
		log.Print(err)
		return
	}
	defer func() {
		ctx, cancel := context.WithTimeout(context.Background(), 5*time.Second)
		defer cancel()
		_ = term.Resign(ctx) // or else the next leader waits for the TTL
	}()

	resp, err := cli.Txn(term.Context()).If(term.Fence()).Then(clientv3.OpPut("jobs/1", "node2")).Commit()
	if err != nil || !resp.Succeeded {
		log.Print("the job may not be assigned: ", err)
		return
	}
	<-term.Context().Done()
	log.Print("no longer the leader: ", context.Cause(term.Context()))
}

func ExampleOnce() {
	once := recipe.NewOnce(cli, "receipts/") // one for the whole program
	defer func() { _ = once.Close() }()

	outcome, err := once.Commit(ctx,
		[]clientv3.Cmp{clientv3.Compare(clientv3.Value("stock"), "=", "5")},
		[]clientv3.Op{clientv3.OpPut("stock", "4")},
		nil)
	switch {
	case etcdx.MaybeApplied(err):
		log.Print("taken once or not at all: ", err)
	case err != nil:
		log.Print("not taken: ", err)
	case outcome.Succeeded:
		log.Print("taken at revision ", outcome.Revision)
	default:
		log.Print("someone else changed the stock")
	}
}
