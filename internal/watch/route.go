package watch

import (
	"context"
	"sync/atomic"
)

// A Route tells the caller of Watch what serves the watch, through whatever the program
// has wrapped around the watcher.
type Route struct {
	direct atomic.Pointer[func() bool] // nil unless the watch has reached this package
}

type routeKey struct{}

// WithRoute returns a context for one call of Watch, and that watch's Route.
func WithRoute(ctx context.Context) (context.Context, *Route) {
	r := new(Route)
	return context.WithValue(ctx, routeKey{}, r), r
}

// Direct reports whether the watch is known to be out of the hands of grpc-proxy and the
// like, which show no progress, so that nothing tells when they drop events.
func (r *Route) Direct() bool {
	direct := r.direct.Load()
	return direct != nil && (*direct)()
}

// bindRoute has the Route in ctx, if there is one, answer for w.
func (g *group) bindRoute(ctx context.Context, w *watch) {
	r, _ := ctx.Value(routeKey{}).(*Route)
	if r == nil {
		return
	}
	r.direct.Store(new(func() bool {
		direct := true
		g.Update(func() {
			for _, sub := range w.subs {
				direct = direct && sub.session.kind != kindProxy
			}
		})
		return direct
	}))
}
