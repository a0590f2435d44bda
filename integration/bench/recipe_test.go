package bench

import (
	"context"
	"fmt"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdx/etcdx/integration/internal/kit"
	"github.com/etcdx/etcdx/recipe"
)

// compareRecipe is takeTurns for a recipe on etcdx, against the same work by
// hand on clientv3.
func compareRecipe(b *testing.B, connect func(kit.Kind) *clientv3.Client, byHand, byRecipe func(*clientv3.Client) (turn func())) {
	start, prepared := time.Now(), 0
	takeTurns(b, func() time.Duration { return time.Since(start) }, func(k kit.Kind) func() {
		if prepared++; prepared == 3 { // after the reference and the control
			return byRecipe(connect(k))
		}
		return byHand(connect(k))
	})
}

// BenchmarkListWatchTimeRatio compares the first update of a ListWatch with a
// paged read that keeps its pages and does nothing else.
func BenchmarkListWatchTimeRatio(b *testing.B) {
	const prefix, keys, batch = "list/", 100_000, 100
	c := startServer(b)
	share(b, 4, keys/batch, func(i int) error {
		var ops []clientv3.Op
		for j := range batch {
			ops = append(ops, clientv3.OpPut(fmt.Sprintf("%s%06d", prefix, i*batch+j), value))
		}
		_, err := c.Admin().Txn(b.Context()).Then(ops...).Commit()
		return err
	})
	for _, pageKeys := range []int64{1000, 10_000} {
		b.Run(fmt.Sprint("page=", pageKeys), func(b *testing.B) {
			check := func(got int, err error) {
				if err != nil || got != keys {
					b.Fatalf("read %d keys: %v", got, err)
				}
			}
			compareRecipe(b, func(k kit.Kind) *clientv3.Client { return connect(b, k, c.For(b)) },
				func(cli *clientv3.Client) func() {
					return func() { check(readPages(b.Context(), cli, prefix, pageKeys)) }
				},
				func(cli *clientv3.Client) func() {
					return func() {
						for update, err := range recipe.ListWatch(b.Context(), cli, prefix) {
							check(len(update.Events), err)
							break
						}
					}
				})
		})
	}
}

func readPages(ctx context.Context, kv clientv3.KV, prefix string, pageKeys int64) (keys int, err error) {
	var pages []*clientv3.GetResponse
	for from, revision := prefix, int64(0); ; revision = pages[0].Header.Revision {
		page, err := kv.Get(ctx, from, clientv3.WithRange(clientv3.GetPrefixRangeEnd(prefix)), clientv3.WithLimit(pageKeys), clientv3.WithRev(revision))
		if err != nil {
			return 0, err
		}
		if pages, keys = append(pages, page), keys+len(page.Kvs); !page.More {
			return keys, nil
		}
		from = string(page.Kvs[len(page.Kvs)-1].Key) + "\x00"
	}
}

// BenchmarkOnceTimeRatio compares a commit with the same plain Txn.
func BenchmarkOnceTimeRatio(b *testing.B) {
	c := startServer(b)
	for _, callers := range []int{1, manyCallers} {
		b.Run(fmt.Sprint("callers=", callers), func(b *testing.B) {
			turn := func(cli *clientv3.Client, call func(context.Context, clientv3.KV) error) func() {
				return func() { load{callers, call}.run(b, cli, *turnCalls*callers) }
			}
			compareRecipe(b, func(k kit.Kind) *clientv3.Client { return connect(b, k, c.For(b)) },
				func(cli *clientv3.Client) func() { return turn(cli, txn) },
				func(cli *clientv3.Client) func() {
					once := recipe.NewOnce(cli, "receipts/")
					b.Cleanup(func() { _ = once.Close() })
					return turn(cli, func(ctx context.Context, _ clientv3.KV) error {
						exists := clientv3.Compare(clientv3.Version(key), ">", 0)
						_, err := once.Commit(ctx, []clientv3.Cmp{exists}, []clientv3.Op{clientv3.OpPut(key, value)}, nil)
						return err
					})
				})
		})
	}
}
