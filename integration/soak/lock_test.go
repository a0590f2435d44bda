package soak

import (
	"context"
	"fmt"
	"math"
	"math/rand/v2"
	"sync"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/client/v3/concurrency"
)

// sessionTTL, in seconds, is short so that a holder can be cut off for longer.
const sessionTTL = 3

// grantedTTL is what etcd makes of sessionTTL: at least 1.5 election timeouts, rounded up.
func grantedTTL() time.Duration {
	return time.Duration(max(sessionTTL, math.Ceil(1.5*electionTimeout.Seconds()))) * time.Second
}

// A lock knows who believes that they hold a concurrency.Mutex. A holder does
// from when Lock returns until it calls Unlock, or its session's Done closes.
type lock struct {
	name string
	// ambush takes a function for the next holder to call.
	ambush chan func(*client)

	mu          sync.Mutex
	holders     map[*concurrency.Session]*client
	taken, lost int
	overlaps    []error
}

func newLock(name string) *lock {
	return &lock{name: name, ambush: make(chan func(*client)), holders: make(map[*concurrency.Session]*client)}
}

// contend takes and releases the lock until ctx ends. After any error it starts
// a new session, because an Unlock in doubt could free the old one's next turn.
func (r *round) contend(ctx context.Context, cli *client, random *rand.Rand) {
	for pause(ctx, 50*time.Millisecond) {
		grantCtx, cancel := context.WithTimeout(ctx, longestCall)
		lease, err := cli.Grant(grantCtx, sessionTTL)
		cancel()
		if err != nil {
			continue
		}
		session, err := concurrency.NewSession(cli.Client,
			concurrency.WithContext(ctx), concurrency.WithLease(lease.ID), concurrency.WithTTL(sessionTTL))
		if err != nil {
			continue
		}
		for err == nil {
			err = r.takeTurn(ctx, cli, session, between(random, 20*time.Millisecond, 100*time.Millisecond))
		}
		_ = session.Close() // or else the lease runs out
	}
}

func (r *round) takeTurn(running context.Context, cli *client, session *concurrency.Session, hold time.Duration) error {
	ctx := session.Ctx()
	mutex := concurrency.NewMutex(session, r.lock.name)
	// The wait may have to outlast a lease that nobody renews.
	lockCtx, cancel := context.WithTimeout(ctx, 2*grantedTTL())
	defer cancel()
	// A Lock that fails cleans up with no deadline, which on a dark connection
	// takes as long as TCP does. Its key must not block the others meanwhile.
	keepSession := context.AfterFunc(lockCtx, session.Orphan)
	err := mutex.Lock(lockCtx)
	if keepSession(); err != nil {
		return err
	}
	r.lock.enter(cli, session, time.Since(r.start))
	select {
	case f := <-r.lock.ambush:
		f(cli)
	default:
	}
	// The work needs etcd, so a holder that is cut off holds on until it is told.
	for pause(ctx, hold) {
		workCtx, cancel := context.WithTimeout(ctx, longestCall)
		_, err := cli.Get(workCtx, r.lock.name, clientv3.WithCountOnly())
		cancel()
		if err == nil {
			break
		}
	}
	if ctx.Err() != nil {
		<-session.Done()
		if running.Err() == nil {
			r.lock.noteLoss()
		}
	}
	r.lock.leave(session)
	unlockCtx, cancel := context.WithTimeout(ctx, longestCall)
	defer cancel()
	return mutex.Unlock(unlockCtx)
}

// enter looks at the Done channels themselves, so it does not matter how soon
// their holders get to run.
func (l *lock) enter(cli *client, session *concurrency.Session, at time.Duration) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for rival, holder := range l.holders {
		if alive(rival) && alive(session) {
			l.overlaps = append(l.overlaps, fmt.Errorf("%s took %s at %.3fs while %s held it", cli.name, l.name, at.Seconds(), holder.name))
		}
	}
	l.holders[session] = cli
	l.taken++
}

func (l *lock) leave(session *concurrency.Session) {
	l.mu.Lock()
	defer l.mu.Unlock()
	delete(l.holders, session)
}

func (l *lock) noteLoss() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.lost++
}

func alive(session *concurrency.Session) bool {
	select {
	case <-session.Done():
		return false
	default:
		return true
	}
}
