// Package diagnose checks one endpoint stage by stage. The root package makes its
// report, and the warnings, from the findings for all of them.
package diagnose

import (
	"context"
	"crypto/x509"
	"strings"
	"sync/atomic"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc/status"

	"github.com/etcdx/etcdx/internal/cause"
	"github.com/etcdx/etcdx/internal/compat"
	"github.com/etcdx/etcdx/internal/errclass"
)

const (
	// defaultRPCTimeout is the time that a connected endpoint has to answer if
	// the context has no deadline. It is etcdctl's limit for a command.
	defaultRPCTimeout = 5 * time.Second
	// maxQuoteLen bounds the text of a server's error in a report, in bytes.
	maxQuoteLen = 300
)

// A Dialer connects as the root package's New does, in two steps.
type Dialer struct {
	// New returns a client for one of cfg's endpoints, of which the first decides
	// on TLS. It does not wait for a connection, and the client sends no probes.
	New func(cfg clientv3.Config, endpoint string) (*clientv3.Client, error)
	// Wait waits up to the dial timeout for the client to connect. If it does
	// not, Wait reports false and the cause for each endpoint.
	Wait func(context.Context, *clientv3.Client) (causes []cause.Endpoint, connected bool)
}

// Check runs the stages for endpoint, which is one of cfg's.
func Check(ctx context.Context, cfg clientv3.Config, endpoint string, dialer Dialer) Findings {
	e := &endpointCheck{cfg: cfg, endpoint: endpoint, dialer: dialer}
	e.run(ctx)
	e.ClientCert = e.presented.Load()
	return e.Findings
}

type endpointCheck struct {
	Findings
	cfg      clientv3.Config // the program's, with all of its endpoints
	dialer   Dialer
	endpoint string
	// presented is the client's certificate. gRPC's goroutine sets it, in a handshake.
	presented atomic.Pointer[x509.Certificate]
}

func (e *endpointCheck) run(ctx context.Context) {
	if ctx.Err() != nil {
		e.markCanceled(stageAddress, ctx.Err())
		return
	}
	cli, err := e.newClient(ctx)
	if err != nil {
		e.failConfig(err)
		return
	}
	defer closeWithTimeout(cli)
	connected := e.connect(ctx, cli)
	if !connected {
		return
	}

	if _, bounded := ctx.Deadline(); !bounded {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, defaultRPCTimeout)
		defer cancel()
	}
	(&rpcChecks{endpointCheck: e, conn: cli.ActiveConnection()}).run(ctx)
}

func (e *endpointCheck) pass(stages ...stageID) {
	for _, id := range stages {
		e.Outcomes[id] = Outcome{Passed: true}
	}
}

func (e *endpointCheck) fail(id stageID, why, hint string) {
	e.Faulty = true
	e.Outcomes[id] = Outcome{Failed: true, Cause: why, Hint: hint}
}

// markCanceled records that the caller canceled the check during stage id. The
// endpoint is then not healthy, but no stage has failed.
func (e *endpointCheck) markCanceled(id stageID, ctxErr error) {
	e.Faulty = true
	e.Outcomes[id] = Outcome{Cause: "the check was cut short: " + ctxErr.Error()}
}

// quoteError returns the text of an untrusted error with secrets removed, since
// a gateway may repeat the credentials that it refuses.
func (e *endpointCheck) quoteError(err error, token string) string {
	if text := errclass.Inspect(err).ServerText(); text != "" {
		return text
	}
	text := status.Convert(err).Message()
	for _, endpoint := range e.cfg.Endpoints {
		text = cause.Redact(text, endpoint)
	}
	for _, secret := range []string{token, compat.Token(e.cfg), e.cfg.Password} {
		if secret != "" {
			text = strings.ReplaceAll(text, secret, "xxxxx")
		}
	}
	return truncate(text)
}

func truncate(s string) string {
	if len(s) <= maxQuoteLen {
		return s
	}
	return strings.ToValidUTF8(s[:maxQuoteLen], "") + "..."
}
