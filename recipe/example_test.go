package recipe_test

import (
	"context"
	"errors"
	"log"
	"strconv"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"

	"github.com/etcdx/etcdx"
	"github.com/etcdx/etcdx/recipe"
)

// The examples take these as given. The client is from etcdx.New.
var (
	ctx  context.Context
	cli  *clientv3.Client
	reg  *recipe.Registration
	once *recipe.Once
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

func ExampleListWatchKey() {
	for update, err := range recipe.ListWatchKey(ctx, cli, "config/level") {
		if err != nil {
			log.Print(err)
		}
		for _, ev := range update.Events {
			log.Printf("%v %q", ev.Type, ev.Kv.Value)
		}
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

func ExampleRegistration_Set() {
	if errors.Is(reg.Err(), recipe.ErrKeyTaken) {
		if err := reg.Set(ctx, "10.0.0.1:8080"); err != nil {
			log.Print(err)
		}
	}
}

func ExampleNewResolver() {
	conn, err := grpc.NewClient("etcd:///services/api",
		grpc.WithResolvers(recipe.NewResolver(cli)),
		grpc.WithDefaultServiceConfig(`{"loadBalancingPolicy":"round_robin"}`),
		grpc.WithTransportCredentials(insecure.NewCredentials()))
	if err != nil {
		log.Print(err)
		return
	}
	defer func() { _ = conn.Close() }()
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

func ExampleLeaders() {
	for leader, err := range recipe.Leaders(ctx, cli, "elections/scheduler") {
		switch {
		case err != nil:
			log.Print(err)
		case leader == nil:
			log.Print("nobody leads")
		default:
			log.Printf("%s leads", leader.Value)
		}
	}
}

func ExampleLock() {
	wait, cancel := context.WithTimeout(ctx, 3*time.Second)
	defer cancel()
	term, err := recipe.Lock(wait, cli, "locks/backup", 10*time.Second)
	if err != nil {
		log.Print(err)
		return
	}
	defer func() {
		ctx, cancel := context.WithTimeout(context.Background(), 5*time.Second)
		defer cancel()
		_ = term.Resign(ctx)
	}()

	backUp(term.Context(), term.Revision())
}

func ExampleTryLock() {
	term, err := recipe.TryLock(ctx, cli, "locks/backup", 10*time.Second)
	if errors.Is(err, recipe.ErrLocked) {
		return // another program is making the backup
	}
	if err != nil {
		log.Print(err)
		return
	}
	defer func() { _ = term.Resign(ctx) }()

	if _, err := cli.Put(term.Context(), "status/backup", "running", clientv3.WithLease(term.Lease())); err != nil {
		log.Print(err)
		return
	}
	backUp(term.Context(), term.Revision())
}

// backUp stands for work on a system that checks a fencing token.
func backUp(context.Context, int64) {}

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

func ExampleOnce_Update() {
	_, err := once.Update(ctx, "visits", func(old []byte) ([]byte, error) {
		if old == nil {
			return []byte("1"), nil
		}
		n, err := strconv.Atoi(string(old))
		return []byte(strconv.Itoa(n + 1)), err
	})
	if err != nil {
		log.Print(err)
	}
}
