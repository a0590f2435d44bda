package login

import (
	"context"
	"path"
	"slices"
	"sync/atomic"

	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/status"

	"github.com/etcdx/etcdx/internal/balancer"
	"github.com/etcdx/etcdx/internal/compat"
	"github.com/etcdx/etcdx/internal/errclass"
	"github.com/etcdx/etcdx/internal/stream"
)

// A Ticket supplies the token for one stream that etcdx opens. It travels in two ways: as a call
// option, for the stream interceptor, and as a context value, for Authenticate, to which
// clientv3 passes no options.
type Ticket struct {
	grpc.EmptyCallOption
	k      *Keeper
	policy *Policy               // nil if the stream needs no login
	used   atomic.Bool           // the stream has had its chance to log in
	waits  atomic.Bool           // the stream is waiting for a token
	failed atomic.Bool           // that login has failed
	token  atomic.Pointer[Token] // that the stream opened with; nil before Prepare
}

type ticketKey struct{}

// NewTicket returns a ticket that logs in by p if there is no usable token. If p is nil, it never does.
func (k *Keeper) NewTicket(p *Policy) *Ticket { return &Ticket{k: k, policy: p} }

// Open opens the ticket's stream.
func (t *Ticket) Open(ctx context.Context, method string, opts ...grpc.CallOption) (grpc.ClientStream, error) {
	cli := t.k.cfg.Client()
	desc := &grpc.StreamDesc{StreamName: path.Base(method), ClientStreams: true, ServerStreams: true}
	opts = append(slices.Concat(compat.CallOptions(cli), opts), t)
	return cli.ActiveConnection().NewStream(context.WithValue(ctx, ticketKey{}, t), desc, method, opts...)
}

// Prepare is called by the stream interceptor, and notes the token with which the stream opens.
// Usually clientv3 has called Authenticate by then. If it has not, Prepare does any login that
// is needed.
func (t *Ticket) Prepare(ctx context.Context) (err error) {
	switch k := t.k; {
	case ctx.Err() != nil:
		return status.FromContextError(ctx.Err()).Err()
	case t.used.Load(): // clientv3 has called Authenticate
	case !k.cfg.HasPassword || k.ownUser().Name == "": // there is nobody to log in
	case k.authIsReplaced():
		k.current.Store(nil) // clientv3 has got a token elsewhere
	default: // the program has displaced clientv3's interceptor
		err = t.use(ctx, k.ownUser())
	}
	t.used.Store(true) // a login that an interceptor makes from here on is its own
	t.token.Store(t.k.current.Load())
	return err
}

// AwaitsToken reports whether the stream is held up by a login.
func (t *Ticket) AwaitsToken() bool { return t.waits.Load() }

// Token returns the token that the stream opened with, or nil.
func (t *Ticket) Token() *Token { return t.token.Load() }

// ActionFor returns what to do about an error of the ticket's stream. If the error refuses the
// token, the next stream logs in. If the stream's login has failed with an error that is not
// etcd's own, that counts as an outage, and the stream is retried.
func (t *Ticket) ActionFor(err error) stream.Action {
	action := stream.ActionFor(err, t.k.NeedsLogin(err))
	switch {
	case action == stream.Login:
		t.k.Expire(t.Token().Serial())
	case action == stream.Fatal && t.failed.Load() && errclass.Inspect(err).ServerText() == "":
		return stream.Retry
	}
	return action
}

func (k *Keeper) unusedTicketIn(ctx context.Context) *Ticket {
	t, _ := ctx.Value(ticketKey{}).(*Ticket)
	if t == nil || t.k != k || t.used.Load() {
		return nil
	}
	return t
}

func (t *Ticket) use(ctx context.Context, u User) error {
	t.used.Store(true)
	if t.policy == nil {
		return nil
	}
	t.waits.Store(true)
	defer t.waits.Store(false)
	err := t.k.Ensure(ctx, u, *t.policy)
	t.failed.Store(err != nil)
	return errclass.Wrap(clientv3.ContextError(ctx, err))
}

// TakeBack makes clientv3 forget a token that it has got from Authenticate, and would add
// to a probe.
//
// Workaround: clientv3 has no way to clear its token. Opening a canceled stream makes it
// call Authenticate, which returns "" under a ticket.
func (k *Keeper) TakeBack() {
	if !k.lent.Load() || k.current.Load() == nil {
		return
	}
	ctx, cancel := context.WithCancel(context.Background())
	cancel()
	t := k.NewTicket(nil)
	_, _ = t.Open(balancer.NewInternalCall(ctx), compat.MethodWatch)
	if !t.used.Load() {
		k.lent.Store(false) // the program has replaced Auth or the interceptor, so stop trying
	}
}
