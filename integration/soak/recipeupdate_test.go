package soak

import (
	"context"
	"fmt"
	"math/rand/v2"
	"slices"
	"strconv"
	"sync"
	"time"

	"github.com/etcdx/etcdx/recipe"
)

// A tally has the value that each Update of one shared counter says that it wrote.
type tally struct {
	mu     sync.Mutex
	values []int
}

// increment adds to a counter that all clients share.
func (s *recipes) increment(ctx context.Context, cli *client, random *rand.Rand) {
	once := recipe.NewOnce(cli.Client, s.prefix+"receipts/")
	defer func() { _ = once.Close() }()
	for pause(ctx, between(random, 10*time.Millisecond, 100*time.Millisecond)) {
		var value int
		updateCtx, cancel := context.WithTimeout(s.r.t.Context(), patience/2)
		_, err := once.Update(updateCtx, s.prefix+"tally", func(old []byte) ([]byte, error) {
			value, _ = strconv.Atoi(string(old)) // zero for a missing key
			value++
			return []byte(strconv.Itoa(value)), nil
		})
		cancel()
		if err != nil {
			s.fail(cli, "%v", err)
			return
		}
		s.tally.mu.Lock()
		s.tally.values = append(s.tally.values, value)
		s.tally.mu.Unlock()
	}
}

// check wants the values 1, 2, 3 and so on. A lost update repeats one, and an
// update that was applied twice leaves one out.
func (t *tally) check() []error {
	slices.Sort(t.values)
	for i, value := range t.values {
		if value != i+1 {
			return []error{fmt.Errorf("update %d of the shared counter wrote %d", i+1, value)}
		}
	}
	return nil
}
