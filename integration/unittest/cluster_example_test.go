package unittest

import (
	"cmp"
	"context"
	"strconv"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdx/etcdx"
	"github.com/etcdx/etcdx/etcdxtest"
	"github.com/etcdx/etcdx/recipe"
)

// A counter is the service under test. It counts each visit once.
type counter struct{ once *recipe.Once }

func newCounter(t *testing.T, cli *clientv3.Client) counter {
	once := recipe.NewOnce(cli, "receipts/")
	t.Cleanup(func() { _ = once.Close() })
	return counter{once}
}

func (c counter) Add(ctx context.Context) (visits int, err error) {
	ctx, cancel := context.WithTimeout(ctx, time.Minute)
	defer cancel()
	_, err = c.once.Update(ctx, "visits", func(old []byte) ([]byte, error) {
		before, err := strconv.Atoi(cmp.Or(string(old), "0"))
		visits = before + 1
		return []byte(strconv.Itoa(visits)), err
	})
	return visits, err
}

func TestVisitsAreCountedThroughAFrozenLeader(t *testing.T) {
	c := etcdxtest.NewCluster(t, 3)
	cli := c.Client()
	c.Leader().Freeze()

	visits := newCounter(t, cli) // your service
	for want := 1; want <= 10; want++ {
		if got, err := visits.Add(t.Context()); err != nil || got != want {
			t.Fatal(got, err)
		}
	}
}

func TestAHolderThatIsCutOffStopsFirst(t *testing.T) {
	c := etcdxtest.NewCluster(t, 1)
	link := c.NewLink()
	cli, err := etcdx.New(link.Config())
	if err != nil {
		t.Fatal(err)
	}
	defer func() { _ = cli.Close() }()
	holder, err := recipe.Lock(t.Context(), cli, "job", 5*time.Second)
	if err != nil {
		t.Fatal(err)
	}

	link.Cut()
	if _, err := recipe.Lock(t.Context(), c.Client(), "job", 5*time.Second); err != nil {
		t.Fatal(err)
	}
	if holder.Context().Err() == nil {
		t.Error("the first holder has not stopped")
	}
}
