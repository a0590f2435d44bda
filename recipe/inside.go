package recipe

import (
	"context"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc/metadata"

	"github.com/etcdx/etcdx/internal/balancer"
	"github.com/etcdx/etcdx/internal/errclass"
	leaseengine "github.com/etcdx/etcdx/internal/lease"
	"github.com/etcdx/etcdx/internal/sidecall"
	"github.com/etcdx/etcdx/internal/watch"
)

// This file has all that the recipes take from etcdx past its public API, apart from
// the race and the backoff.

// sideCallTimeout is longer than an election takes.
const sideCallTimeout = 4 * time.Second

// traceHeaders carry a trace in gRPC metadata.
var traceHeaders = []string{"traceparent", "tracestate", "grpc-trace-bin"}

// sideCall returns the context for a check that a recipe makes for itself, and whose
// failure must end nothing. It is etcdx.IsProbe, and no part of the caller's trace.
func sideCall(ctx context.Context, timeout time.Duration) (context.Context, context.CancelFunc) {
	return context.WithTimeout(balancer.NewInternalCall(untraced(ctx)), timeout)
}

// untraced keeps of ctx only its end, and the metadata by which a gateway may route or
// admit a call.
func untraced(ctx context.Context) context.Context {
	md, _ := metadata.FromOutgoingContext(ctx)
	for _, header := range traceHeaders {
		md.Delete(header)
	}
	return metadata.NewOutgoingContext(withoutValues{ctx}, md)
}

type withoutValues struct{ context.Context }

func (withoutValues) Value(any) any { return nil }

// A quorumRead returns the header of a linearizable read that was sent after notBefore,
// and when that was. The header is nil if there is none with the store's revision.
type quorumRead func(ctx context.Context, notBefore time.Time) (*pb.ResponseHeader, time.Time, error)

// sharedRead returns the read that c's probes and leases also use, or nil if c is not
// from etcdx.New. It sends nothing if the latest will do.
func sharedRead(c *clientv3.Client) quorumRead {
	side, ok := sidecall.Of(c)
	if !ok {
		return nil
	}
	return func(ctx context.Context, notBefore time.Time) (*pb.ResponseHeader, time.Time, error) {
		r, err := side.Reading(ctx, notBefore)
		if err != nil || !r.Linearizable || r.Revision == 0 {
			return nil, time.Time{}, err
		}
		return &pb.ResponseHeader{ClusterId: r.ID, RaftTerm: r.Term, Revision: r.Revision}, r.ReadAt, nil
	}
}

// countGrant has etcdx.LeaseContext take the Grant of id for its first renewal.
func countGrant(ctx context.Context, id clientv3.LeaseID) context.Context {
	return leaseengine.CountGrant(ctx, id)
}

// A route tells whether a member serves a watch, or a proxy, or nothing.
type route = *watch.Source

func withRoute(ctx context.Context) (context.Context, route) { return watch.WithSource(ctx) }

// notApplied makes etcdx.MaybeApplied false for err, provided that nothing wraps it further.
func notApplied(err error) error { return errclass.WrapNotApplied(err) }
