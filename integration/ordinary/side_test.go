package ordinary

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc/metadata"

	"github.com/etcdx/etcdx/integration/internal/kit"
	"github.com/etcdx/etcdx/recipe"
)

const (
	// tick is the pause between a job's requests. It is long so that many cells can run at once.
	tick = 2 * time.Second
	// ttl is that of every lease.
	ttl        = ttlSeconds * time.Second
	ttlSeconds = 10
	// callTimeout is a call's deadline.
	callTimeout = 10 * time.Second

	timeOfDay = "15:04:05.000"
)

// errWrong marks a wrong result, which nothing excuses.
var errWrong = errors.New("wrong result")

// A job is one thing that a program does with etcd, written for each client.
type job struct {
	name string
	// lasting is set if the job should never return, and reports its own progress. Any
	// other job is a call, which is made again at each tick.
	lasting bool
	// leased is set if the job cannot go on without a lease.
	leased          bool
	clientv3, etcdx work
}

type work func(context.Context, *run) error

var jobs = slices.Concat(calls, readers, holders)

// A side is one client at work on all the jobs.
type side struct {
	cli *clientv3.Client
	// admin writes what the readers follow, and checks what the holders believe.
	admin *clientv3.Client
	// prefix holds all of the side's keys.
	prefix  string
	once    *recipe.Once // nil for clientv3
	workers map[string]*worker
	// resting is set while the side makes no calls, and only its lasting jobs run.
	resting atomic.Bool
}

// startSide sets a client to work until the test ends.
func startSide(t *testing.T, cli, admin *clientv3.Client, prefix string, isEtcdx bool) *side {
	t.Helper()
	s := &side{cli: cli, admin: admin, prefix: prefix, workers: make(map[string]*worker)}
	if isEtcdx {
		s.once = recipe.NewOnce(cli, prefix+"receipts/")
	}
	kit.Check(t, kit.ErrOf(admin.Put(kit.Bounded(t), prefix+queue+"/ahead", "")))
	kit.Check(t, kit.ErrOf(admin.Put(kit.Bounded(t), prefix+server, address(1))))

	var running sync.WaitGroup
	running.Go(func() { feed(t.Context(), admin, prefix) })
	for _, j := range jobs {
		w := &worker{job: j, side: s, work: j.clientv3}
		if isEtcdx {
			w.work = j.etcdx
		}
		s.workers[j.name] = w
		running.Go(func() { w.keepRunning(t.Context()) })
	}
	t.Cleanup(func() {
		_ = cli.Close() // first, because upstream's clean-up can wait for as long as it is open
		running.Wait()
		if s.once != nil {
			_ = s.once.Close()
		}
	})
	return s
}

// A worker runs one job on one side. It starts the job again when that ends, so that each
// of an operator's chores finds it running.
type worker struct {
	job  job
	side *side
	work work

	mu       sync.Mutex
	worked   time.Time // when the job last made progress
	setbacks []setback // since they were last taken
	stop     context.CancelFunc
}

// A setback is an error that a job returned.
type setback struct {
	at  time.Time
	err error
	// ended is set for a lasting job that had been working.
	ended bool
}

func (s setback) String() string {
	verb := "failed"
	if s.ended {
		verb = "ended"
	}
	return fmt.Sprintf("%s at %s: %v", verb, s.at.Format(timeOfDay), s.err)
}

// A run is one start of a job.
type run struct {
	*side
	// key is for this run alone.
	key string
	// progress reports that a lasting job is working.
	progress func()
}

func (w *worker) keepRunning(ctx context.Context) {
	pause := rand.N(tick / 2)
	for n := 0; sleep(ctx, pause); n++ {
		pause = tick
		if w.job.lasting || !w.side.resting.Load() {
			w.runAndNote(ctx, n)
		}
	}
}

func (w *worker) runAndNote(ctx context.Context, n int) {
	began := time.Now()
	if err := w.runOnce(ctx, n); err != nil && ctx.Err() == nil {
		w.noteSetback(err, began)
	}
}

func (w *worker) runOnce(ctx context.Context, n int) error {
	r := &run{side: w.side, key: fmt.Sprintf("%s%s %d", w.side.prefix, w.job.name, n), progress: w.noteProgress}
	if n > 0 {
		ctx = onOwnStream(ctx) // clientv3's shared one keeps its token, and would refuse every new watch
	}
	if !w.job.lasting {
		ctx, cancel := context.WithTimeout(ctx, callTimeout)
		defer cancel()
		err := w.work(ctx, r)
		if err == nil {
			w.noteProgress()
		}
		return err
	}

	ctx, stop := context.WithCancel(ctx)
	defer stop()
	w.mu.Lock()
	w.stop = stop
	w.mu.Unlock()
	if err := w.work(ctx, r); ctx.Err() == nil {
		return err
	}
	return nil
}

// onOwnStream has the watches of ctx share their stream with no others.
func onOwnStream(ctx context.Context) context.Context {
	return metadata.AppendToOutgoingContext(ctx, "stream", kit.Unique())
}

func (w *worker) noteProgress() {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.worked = time.Now()
}

func (w *worker) noteSetback(err error, began time.Time) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.setbacks = append(w.setbacks, setback{at: time.Now(), err: err, ended: w.job.lasting && w.worked.After(began)})
}

func (w *worker) workedSince(mark time.Time) bool {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.worked.After(mark)
}

func (w *worker) setBackSince(mark time.Time) bool {
	w.mu.Lock()
	defer w.mu.Unlock()
	return slices.ContainsFunc(w.setbacks, func(s setback) bool { return s.at.After(mark) })
}

func (w *worker) takeSetbacks() []setback {
	w.mu.Lock()
	defer w.mu.Unlock()
	taken := w.setbacks
	w.setbacks = nil
	return taken
}

// restart starts a lasting job afresh, which counts as no setback.
func (w *worker) restart() {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.stop != nil {
		w.stop()
	}
}

// sleep reports whether d passed before ctx ended.
func sleep(ctx context.Context, d time.Duration) bool {
	select {
	case <-ctx.Done():
		return false
	case <-time.After(d):
		return true
	}
}
