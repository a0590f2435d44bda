// Package diagnose checks endpoints stage by stage, for Diagnose and the doctor.
package diagnose

import (
	"context"
	"crypto/x509"
	"strings"
	"sync"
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

// Run checks all of cfg's endpoints at once.
func Run(ctx context.Context, cfg clientv3.Config, dialer Dialer) Report {
	report := Report{Healthy: len(cfg.Endpoints) > 0, Endpoints: []EndpointReport{}}
	if len(cfg.Endpoints) == 0 {
		report.Warnings = []Warning{{Cause: "the config has no endpoints"}}
		return report
	}

	checks := make([]*endpointCheck, len(cfg.Endpoints))
	var wg sync.WaitGroup
	for i, endpoint := range cfg.Endpoints {
		checks[i] = newEndpointCheck(cfg, endpoint)
		checks[i].dialer = dialer
		wg.Go(func() { checks[i].run(ctx) })
	}
	wg.Wait()

	for _, e := range checks {
		report.Endpoints = append(report.Endpoints, e.report)
		report.Healthy = report.Healthy && e.report.Healthy
	}
	report.Warnings = warningsOf(checks, time.Now())
	return report
}

// stageID is a stage's place in EndpointReport.Stages.
type stageID int

const (
	stageAddress stageID = iota
	stageConnection
	stageTLS
	stageEtcd
	stageLeader
	stageLogin
)

var stageNames = [...]string{"address", "connection", "tls", "etcd", "leader", "login"}

// An endpointCheck runs the stages for one endpoint, and holds what they found.
type endpointCheck struct {
	cfg      clientv3.Config // the program's, with all of its endpoints
	dialer   Dialer
	endpoint string
	report   EndpointReport

	// The warnings are derived from these.
	plain       bool // it answered without TLS
	learner     bool
	alarmsErr   string                           // why the alarms could not be read, if they could not
	serverChain []*x509.Certificate              // the server's own comes first
	clientCert  atomic.Pointer[x509.Certificate] // set during a handshake
}

func newEndpointCheck(cfg clientv3.Config, endpoint string) *endpointCheck {
	e := &endpointCheck{cfg: cfg, endpoint: endpoint}
	e.report = EndpointReport{Endpoint: cause.Escape(cause.Redact(endpoint, endpoint)), Healthy: true}
	for _, name := range stageNames {
		e.report.Stages = append(e.report.Stages, Stage{Name: name, Result: StageNotChecked})
	}
	return e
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
	if !e.connect(ctx, cli) {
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
		e.record(id, StagePassed, "", "")
	}
}

func (e *endpointCheck) fail(id stageID, why, hint string) {
	e.report.Healthy = false
	e.record(id, StageFailed, why, hint)
}

// markCanceled records that the caller canceled the check during stage id. The
// endpoint is then not healthy, but no stage has failed.
func (e *endpointCheck) markCanceled(id stageID, ctxErr error) {
	e.report.Healthy = false
	e.record(id, StageNotChecked, "the check was cut short: "+ctxErr.Error(), "")
}

func (e *endpointCheck) record(id stageID, result StageResult, why, hint string) {
	e.report.Stages[id] = Stage{Name: stageNames[id], Result: result, Cause: cause.Escape(why), Hint: cause.Escape(hint)}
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
