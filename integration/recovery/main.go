// Command recovery measures how clients get over the loss of one member of three,
// and prints Markdown tables. It exits with status 1 if etcdx misses a target,
// and 2 if it could not measure.
//
//	go run ./integration/recovery
//
// Each run starts a cluster, attaches both kinds of client to it, and then kills,
// freezes or isolates one member for good, or hangs its disk, or locks its backend.
// Times count from the first write that the other two members commit. A hung disk
// needs strace, and is left out without it. ETCD_BIN chooses another etcd.
package main

import (
	"errors"
	"flag"
	"fmt"
	"log"
	"os"
	"regexp"
	"slices"
	"sync"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdx/etcdx"
)

var (
	runs     = flag.Int("runs", 10, "runs of each fault")
	parallel = flag.Int("parallel", 3, "clusters side by side; each takes about 0.4 of a core")
	limit    = flag.Duration("limit", 7*time.Second, "how long a client is observed once the cluster can serve")
	only     = flag.String("only", "", "run only the faults that match this `regexp`, such as 'frozen leader'")
	leaseTTL = flag.Int64("ttl", 5, "TTL of the leases in `seconds`")
	secure   = flag.Bool("secure", false, "turn on TLS and auth")
)

// A kind is a way to build a client.
type kind struct {
	name   string
	new    func(clientv3.Config) (*clientv3.Client, error)
	judged bool // against the targets
}

var kinds = []kind{
	{name: "clientv3", new: clientv3.New},
	{name: "etcdx", judged: true, new: func(cfg clientv3.Config) (*clientv3.Client, error) { return etcdx.New(cfg) }},
}

func main() {
	flag.Parse()
	log.SetFlags(0)

	rows, err := measure()
	if err != nil {
		log.Print(err)
		os.Exit(2)
	}
	fmt.Print(table(rows), "\n", hurriedTable(rows))
	if missed := misses(rows); missed != nil {
		log.Print(missed)
		os.Exit(1)
	}
}

// shortestLimit is long enough to see a target met, and a lease lost.
func shortestLimit() time.Duration {
	return max(stuckTargets.calls+steady, time.Duration(*leaseTTL+1)*time.Second)
}

// measure returns a row for each chosen fault and each kind of client.
func measure() ([]*row, error) {
	chosen, err := regexp.Compile(*only)
	if err != nil {
		return nil, fmt.Errorf("-only: %w", err)
	}
	if *runs < 1 || *parallel < 1 || *limit < shortestLimit() {
		return nil, fmt.Errorf("-runs and -parallel must be at least 1, and -limit at least %v", shortestLimit())
	}
	if *leaseTTL < 2 {
		return nil, errors.New("-ttl must be at least 2, the least that etcd grants")
	}

	var (
		rows    []*row
		running sync.WaitGroup
		slots   = make(chan struct{}, *parallel)

		mu       sync.Mutex
		failures []error
	)
	for _, f := range faults {
		if !chosen.MatchString(f.name) {
			continue
		}
		var own []*row
		for _, k := range kinds {
			own = append(own, &row{fault: f, kind: k})
		}
		rows = append(rows, own...)
		for i := range *runs {
			slots <- struct{}{}
			running.Go(func() {
				defer func() { <-slots }()
				results, err := runUntilValid(f, float64(i)/float64(*runs))
				mu.Lock()
				defer mu.Unlock()
				if errors.Is(err, errors.ErrUnsupported) {
					log.Printf("%s, run %d: left out: %v", f.name, i+1, err)
					return
				}
				if err != nil {
					failures = append(failures, fmt.Errorf("%s, run %d: %w", f.name, i+1, err))
					return
				}
				for k, r := range results {
					own[k].results = append(own[k].results, r)
					if kinds[k].judged {
						log.Printf("%s, run %d: %s: %v", f.name, i+1, kinds[k].name, r)
					}
				}
			})
		}
	}
	running.Wait()
	if len(rows) == 0 {
		return nil, fmt.Errorf("no fault matches %q", *only)
	}
	rows = slices.DeleteFunc(rows, func(r *row) bool { return len(r.results) == 0 })
	return rows, errors.Join(failures...)
}

// runUntilValid repeats a run whose stage shifted before the fault, as it can on
// a crowded machine. Nothing that happens after a fault is ever discarded.
func runUntilValid(f fault, phase float64) ([]result, error) {
	const attempts = 3
	for attempt := 1; ; attempt++ {
		results, err := run(f, phase)
		if !errors.Is(err, errShifted) || attempt == attempts {
			return results, err
		}
		log.Printf("%s: starting again: %v", f.name, err)
	}
}
