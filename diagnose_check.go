package etcdx

import (
	"context"
	"crypto/x509"
	"sync/atomic"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"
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

// stageNames lists the stages, in the order in which they run.
var stageNames = [...]string{"address", "connection", "tls", "etcd", "leader", "login"}

// stageID is a stage's place in stageNames.
type stageID int

const (
	stageAddress stageID = iota
	stageConnection
	stageTLS
	stageEtcd
	stageLeader
	stageLogin
)

// An endpointCheck takes one endpoint through the stages, and writes its report.
type endpointCheck struct {
	cfg      clientv3.Config // the program's, with all of its endpoints
	endpoint string
	report   EndpointReport
	warnings []Warning

	// presented is the client's certificate. gRPC's goroutine sets it, in a handshake.
	presented atomic.Pointer[x509.Certificate]
	conn      *grpc.ClientConn
	status    *pb.StatusResponse // nil until it could be read
	token     string             // from the login
	learner   bool               // from the status, or from a refusal that only a learner gives
}

// checkEndpoint runs the stages for endpoint, which is one of cfg's.
func checkEndpoint(ctx context.Context, cfg clientv3.Config, endpoint string) *endpointCheck {
	e := &endpointCheck{cfg: cfg, endpoint: endpoint, report: EndpointReport{Endpoint: displayName(endpoint), Healthy: true}}
	for _, name := range stageNames {
		e.report.Stages = append(e.report.Stages, Stage{Name: name, Result: StageNotChecked})
	}
	e.run(ctx)
	if e.learner {
		e.warn("the member is a learner, which refuses logins, writes, watches and most reads", "promote it, or leave it out of the endpoints")
	}
	if cert := e.presented.Load(); cert != nil {
		e.warnOfExpiry("", "the client certificate", cert)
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
	if connected := e.connect(ctx, cli); !connected {
		return
	}

	if _, bounded := ctx.Deadline(); !bounded {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, defaultRPCTimeout)
		defer cancel()
	}
	e.conn = cli.ActiveConnection()
	e.checkMember(ctx)
}

func (e *endpointCheck) record(id stageID, result StageResult, why, hint string) {
	e.report.Stages[id] = Stage{stageNames[id], result, cause.Escape(why), cause.Escape(hint)}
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

func (e *endpointCheck) warn(why, hint string) {
	e.warnings = append(e.warnings, Warning{e.report.Endpoint, why, hint})
}

// quoteError returns the text of an untrusted error with secrets removed, since
// a gateway may repeat the credentials that it refuses.
func (e *endpointCheck) quoteError(err error) string {
	if text := errclass.Inspect(err).ServerText(); text != "" {
		return text
	}
	text := cause.Redact(status.Convert(err).Message(), e.cfg.Endpoints...)
	text = cause.Mask(text, e.token, compat.Token(e.cfg), e.cfg.Password)
	return cause.Truncate(text, maxQuoteLen)
}
