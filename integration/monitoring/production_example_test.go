package monitoring

import (
	"context"
	"errors"
	"log/slog"
	"net"
	"net/http"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"

	"github.com/etcdx/etcdx"
	"github.com/etcdx/etcdx/etcdconfig"
	"github.com/etcdx/etcdx/recipe"
)

// These are the snippets of docs/production.md. production_test.go runs them.

func serve(ctx context.Context, log *slog.Logger, mux *http.ServeMux, listener net.Listener) error {
	cfg, err := etcdconfig.FromEnv()
	if err != nil {
		return err
	}
	cfg.Logger = zap.New(slogCore{zap.InfoLevel, log})
	metrics := prometheus.NewRegistry()
	cli, err := etcdx.New(cfg, withMetrics(metrics))
	if err != nil {
		return err
	}
	defer func() { _ = cli.Close() }() // last: the other steps need it

	mux.Handle("/metrics", promhttp.HandlerFor(metrics, promhttp.HandlerOpts{}))
	mux.Handle("/readyz", readiness(cli))
	addr := listener.Addr().String()
	registration, err := recipe.Register(ctx, cli, "api/"+addr, addr, 10*time.Second)
	if err != nil {
		return err
	}
	server, failed := &http.Server{Handler: mux}, make(chan error, 1)
	go func() { failed <- server.Serve(listener) }()
	select {
	case err = <-failed:
	case <-ctx.Done():
	}

	drain, cancel := context.WithTimeout(context.WithoutCancel(ctx), 20*time.Second)
	defer cancel()
	return errors.Join(err, registration.Close(), server.Shutdown(drain))
}

type slogCore struct {
	zapcore.LevelEnabler
	log *slog.Logger
}

func (c slogCore) With(fields []zap.Field) zapcore.Core {
	values := zapcore.NewMapObjectEncoder()
	for _, field := range fields {
		field.AddTo(values)
		c.log = c.log.With(field.Key, values.Fields[field.Key])
	}
	return c
}

func (c slogCore) Write(e zapcore.Entry, fields []zap.Field) error {
	c.With(fields).(slogCore).log.Log(context.Background(), slog.Level(4*e.Level), e.Message)
	return nil
}

func (c slogCore) Check(e zapcore.Entry, ce *zapcore.CheckedEntry) *zapcore.CheckedEntry {
	if c.Enabled(e.Level) {
		return ce.AddCore(e, c)
	}
	return ce
}

func (slogCore) Sync() error { return nil }
