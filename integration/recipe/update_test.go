package recipe_test

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/client/v3/concurrency"

	"github.com/etcdx/etcdx"
	"github.com/etcdx/etcdx/integration/internal/cluster"
	"github.com/etcdx/etcdx/recipe"
)

func increment(old []byte) ([]byte, error) {
	if old == nil {
		return []byte("1"), nil
	}
	n, err := strconv.Atoi(string(old))
	return []byte(strconv.Itoa(n + 1)), err
}

func TestUpdateTellsAMissingKeyFromAnEmptyOneAndKeepsTheLease(t *testing.T) {
	e := onShared(t)
	once := e.newOnce(e.newClient())
	key := e.name + "key"
	update := func(wantMissing bool) {
		t.Helper()
		got, err := once.Update(e.ctx, key, func(old []byte) ([]byte, error) {
			if (old == nil) != wantMissing || len(old) > 0 {
				t.Errorf("the old value is %#v", old)
			}
			return []byte{}, nil
		})
		if e.check(err); !got.Succeeded || got.Revision != e.get(key).ModRevision {
			t.Fatalf("got %+v", got)
		}
	}
	update(true)
	lease, err := e.admin.Grant(e.ctx, int64(longTTL.Seconds()))
	e.check(err)
	e.put(key, "", clientv3.WithLease(lease.ID))
	update(false)
	if kv := e.get(key); kv.Lease != int64(lease.ID) {
		t.Fatalf("the key is %v", kv)
	}
}

func TestUpdateLeavesTheKeyAloneIfChangeReturnsNil(t *testing.T) {
	e := onShared(t)
	once := e.newOnce(e.newClient())
	key := e.name + "key"
	leave := func() {
		t.Helper()
		got, err := once.Update(e.ctx, key, func([]byte) ([]byte, error) { return nil, nil })
		if err != nil || got.Succeeded || got.Revision == 0 {
			t.Fatalf("got %+v, %v", got, err)
		}
	}
	leave()
	e.wantNoKeys(key)
	revision := e.put(key, "kept")
	leave()
	if kv := e.get(key); kv.ModRevision != revision {
		t.Fatalf("the key is %v", kv)
	}
}

func TestAnUpdateThatNeverSentItsWriteIsNotMaybeApplied(t *testing.T) {
	t.Parallel()
	for name, hangs := range map[string]func(req any) bool{
		"reading":            func(req any) bool { _, ok := req.(*pb.RangeRequest); return ok },
		"creating a receipt": func(req any) bool { _, ok := req.(*pb.LeaseGrantRequest); return ok },
	} {
		t.Run(name, func(t *testing.T) {
			e := onShared(t)
			cli := e.newClient()
			ctx, cancel := context.WithCancel(e.ctx)
			defer cancel()
			cli.setHook(func(call context.Context, req any, send func() error) error {
				err := send()
				if hangs(req) && !etcdx.IsProbe(call) {
					cancel()
					return errReplyLost
				}
				return err
			})
			_, err := recipe.NewOnce(cli.Client, e.receipts()).Update(ctx, e.name+"key", increment)
			if !errors.Is(err, context.Canceled) || etcdx.MaybeApplied(err) || !strings.Contains(err.Error(), name) {
				t.Fatalf("got %v, with MaybeApplied=%t", err, etcdx.MaybeApplied(err))
			}
		})
	}
}

func TestAnErrorFromChangeEndsUpdateWithNothingWritten(t *testing.T) {
	e := onShared(t)
	refusal := errors.New("out of stock")
	_, err := e.newOnce(e.newClient()).Update(e.ctx, e.name+"key", func([]byte) ([]byte, error) { return []byte("new"), refusal })
	if !errors.Is(err, refusal) {
		t.Fatalf("got %v", err)
	}
	e.wantCount("key", 0)
}

func TestUpdateAppliesOnceThroughLostReplies(t *testing.T) {
	e := onShared(t)
	cli := e.newClient()
	once := e.newOnce(cli)
	key := e.name + "key"
	cli.onTxn(func(_ context.Context, nth int, _ *pb.TxnRequest, send func() error) error {
		if nth == 1 {
			_, _ = e.admin.Put(e.ctx, key, "10")
		}
		if err := send(); nth%3 != 1 {
			return err
		}
		return errReplyLost
	})
	_, err := once.Update(e.ctx, key, increment)
	if e.check(err); string(e.get(key).Value) != "11" {
		t.Fatalf("the key is %v", e.get(key))
	}
}

func TestUpdateTakesNoMoreRoundTripsThanSTM(t *testing.T) {
	e := onShared(t)
	cli := e.newClient()
	once := e.newOnce(cli)
	key := e.name + "key"
	var calls atomic.Int64
	cli.setHook(func(_ context.Context, req any, send func() error) error {
		r, isRange := req.(*pb.RangeRequest)
		if _, isTxn := req.(*pb.TxnRequest); isTxn || isRange && string(r.Key) == key {
			calls.Add(1)
		}
		return send()
	})
	// count runs a read-modify-write, which meets a rival's write three times.
	count := func(run func(rival func()) error) int64 {
		conflicts := 0
		calls.Store(0)
		e.check(run(func() {
			if conflicts++; conflicts <= 3 {
				_, _ = e.admin.Put(e.ctx, key, "0")
			}
		}))
		return calls.Load()
	}
	// A loaded machine can have a call sent twice.
	e.eventually(func() error {
		stm := count(func(rival func()) error {
			_, err := concurrency.NewSTM(cli.Client, func(s concurrency.STM) error {
				s.Put(key, s.Get(key))
				rival()
				return nil
			})
			return err
		})
		update := count(func(rival func()) error {
			_, err := once.Update(e.ctx, key, func(old []byte) ([]byte, error) {
				rival()
				return old, nil
			})
			return err
		})
		if update != 5 || update > stm {
			return fmt.Errorf("Update made %d calls, and STM %d", update, stm)
		}
		return nil
	})
}

func TestUpdateCountsExactlyWhileTheLeaderIsKilledTwice(t *testing.T) {
	e, c := onOwn(t, cluster.Config{Size: 3})
	key := e.name + "counter"
	var updates atomic.Int64
	ctx, stop := context.WithCancel(e.ctx)
	var running sync.WaitGroup
	defer running.Wait()
	defer stop()
	for range 4 {
		once := e.newOnce(e.newClient())
		running.Go(func() {
			for tick := time.Tick(10 * time.Millisecond); ctx.Err() == nil; <-tick {
				if _, err := once.Update(e.ctx, key, increment); err != nil {
					t.Error(err)
					return
				}
				updates.Add(1)
			}
		})
	}
	// The writers are stuck if no update comes. Their rate depends on the machine.
	awaitUpdates := func() {
		for want := updates.Load() + 8; updates.Load() < want; {
			before := updates.Load()
			e.eventually(func() error {
				if updates.Load() == before {
					return errors.New("the writers are stuck")
				}
				return nil
			})
		}
	}
	for range 2 {
		awaitUpdates()
		leader := c.Leader()
		leader.Kill()
		awaitUpdates()
		c.Restart(leader)
	}
	stop()
	running.Wait()
	c.Leader()
	if got, want := string(e.get(key).Value), fmt.Sprint(updates.Load()); got != want {
		t.Fatalf("the counter is %s after %s updates", got, want)
	}
}
