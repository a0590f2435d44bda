package watch

import (
	"context"
	"sync/atomic"
)

// A Source tells the caller of Watch what serves the watch, through whatever the program
// has wrapped around the watcher.
type Source struct {
	direct atomic.Pointer[func() bool] // nil unless the watch has reached this package
}

type sourceKey struct{}

// WithSource returns a context for one call of Watch, and that watch's Source.
func WithSource(ctx context.Context) (context.Context, *Source) {
	s := new(Source)
	return context.WithValue(ctx, sourceKey{}, s), s
}

// Direct reports whether the watch is known to be out of the hands of grpc-proxy and the
// like, which show no progress, so that nothing tells when they drop events.
func (s *Source) Direct() bool {
	direct := s.direct.Load()
	return direct != nil && (*direct)()
}

// bindSource has the Source in ctx, if there is one, answer for w.
func (g *group) bindSource(ctx context.Context, w *watch) {
	s, _ := ctx.Value(sourceKey{}).(*Source)
	if s == nil {
		return
	}
	s.direct.Store(new(func() bool {
		direct := true
		g.Update(func() {
			for _, sub := range w.subs {
				direct = direct && sub.session.kind != kindProxy
			}
		})
		return direct
	}))
}
