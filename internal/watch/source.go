package watch

import (
	"context"
	"slices"
	"sync/atomic"
)

// A Source tells the caller of Watch what serves the watch, through whatever the program
// has wrapped around the watcher.
type Source struct {
	look atomic.Pointer[func() service] // nil unless the watch has reached this package
}

// A service is how a watch is served at one moment.
type service struct{ proxied, waiting bool }

type sourceKey struct{}

// WithSource returns a context for one call of Watch, and that watch's Source.
func WithSource(ctx context.Context) (context.Context, *Source) {
	s := new(Source)
	return context.WithValue(ctx, sourceKey{}, s), s
}

// Direct reports whether the watch is known to be out of the hands of grpc-proxy and the
// like, which show no progress, so that nothing tells when they drop events.
func (s *Source) Direct() bool {
	look := s.look.Load()
	return look != nil && !(*look)().proxied
}

// Waiting reports whether the watch is known to be running with no stream to serve it.
func (s *Source) Waiting() bool {
	look := s.look.Load()
	return look != nil && (*look)().waiting
}

// bindSource has the Source in ctx, if there is one, answer for w.
func (g *group) bindSource(ctx context.Context, w *watch) {
	s, _ := ctx.Value(sourceKey{}).(*Source)
	if s == nil {
		return
	}
	s.look.Store(new(func() (now service) {
		g.Update(func() {
			now.proxied = slices.ContainsFunc(w.subs, func(sub *subscription) bool { return sub.session.kind == kindProxy })
			now.waiting = g.set.has(w) && !w.served()
		})
		return now
	}))
}
