package doctor

import (
	"context"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"unicode"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/emptypb"

	"github.com/etcdx/etcdx"
	"github.com/etcdx/etcdx/integration/internal/cluster"
	"github.com/etcdx/etcdx/integration/internal/kit"
	"github.com/etcdx/etcdx/integration/internal/proxy"
	"github.com/etcdx/etcdx/internal/compat"
	"github.com/etcdx/etcdx/internal/etcdtest"
	"github.com/etcdx/etcdx/internal/testbed/certs"
)

func TestInputWorksAsPeopleGiveIt(t *testing.T) {
	t.Parallel()
	c := cluster.Start(t, cluster.Config{ClientCertAuth: true})
	addr := kit.HostPort(c.Endpoints()[0])
	_, port, _ := net.SplitHostPort(addr)
	fromWindows := func(pem []byte) string {
		path := filepath.Join(t.TempDir(), "saved by notepad.pem")
		if err := os.WriteFile(path, []byte("\ufeff"+strings.ReplaceAll(string(pem), "\n", "\r\n")), 0o600); err != nil {
			t.Fatal(err)
		}
		return path
	}
	env := []string{
		"ETCDCTL_ENDPOINTS= " + addr + "/ , HTTPS://" + addr + "/,[::ffff:127.0.0.1]:" + port + ",https://root:hunter2@" + addr + ", ",
		"ETCDCTL_CACERT=" + fromWindows(c.CA.CertPEM),
		"ETCDCTL_CERT=" + fromWindows(append([]byte("subject=CN=root\n"), c.ClientCert.CertPEM...)),
		"ETCDCTL_KEY=outranked",
		"ETCDCTL_DIAL_TIMEOUT=20s",
		"ETCDCTL_API=3",
	}
	out := run(t, env, "--key", fromWindows(c.ClientCert.KeyPEM))
	// etcdctl would fail on the list, the CA file, the key and the key's variable.
	summary := fmt.Sprintf("Healthy endpoints: 4 of 4. Warnings: %d.\n", 4+strings.Count(out.stdout, slowRead))
	if out.code != 0 || !strings.HasSuffix(out.stdout, summary) {
		t.Errorf("exit code %d:\n%s%s", out.code, out.stdout, out.stderr)
	}
}

func TestEtcdctlsOtherFlagsWork(t *testing.T) {
	t.Parallel()
	c := cluster.Start(t, cluster.Config{TLS: true, Auth: true, JWT: true})
	login, err := c.Admin().Authenticate(t.Context(), cluster.RootUser, cluster.RootPassword)
	if err != nil {
		t.Fatal(err)
	}
	addr := kit.HostPort(c.Endpoints()[0])
	trusted := filepath.Join(t.TempDir(), "ca.pem")
	if err := os.WriteFile(trusted, []byte(strings.ReplaceAll(string(c.CA.CertPEM), "CERT", "TRUSTED CERT")), 0o600); err != nil {
		t.Fatal(err)
	}

	report := examine(t, at(addr, "--cacert", trusted, "--auth-jwt-token", login.Token, "--user=nobody", "--debug", "--hex",
		"--keepalive-time=30s", "--keepalive-timeout=10s", "--max-request-bytes=4000000", "--max-recv-bytes=8000000", "--cluster")...)
	expect(t, report, finding{marks: "++++++"})
	if slices.ContainsFunc(report.Warnings, func(w etcdx.Warning) bool { return w.Endpoint == "" }) {
		t.Errorf("warnings: %q", report.Warnings)
	}
	expect(t, examine(t, at(addr, "--cacert", trusted, "--auth-jwt-token=hunter2")...), finding{"+++++!", "refused the token"})

	// Only a TLS handshake can find that the system's CAs lack the cluster's.
	out := run(t, []string{"ETCDCTL_INSECURE_TRANSPORT=false", "ETCDCTL_WRITE_OUT=table"}, at(addr)...)
	if out.code != 1 || !strings.Contains(out.stdout, "signed by an unknown authority") {
		t.Errorf("with TLS turned on by its variable: %+v", out)
	}
}

func TestAWrongCallExitsWith2BeforeDialing(t *testing.T) {
	t.Parallel()
	counter := proxy.Start(t, proxy.ClosedPort(t))
	ca := certs.MustCA(t)
	good, other := write(t, ca.MustIssue(t, certs.Spec{})), write(t, ca.MustIssue(t, certs.Spec{}))
	for want, args := range map[string][]string{
		"SRV records":          {"-d", "etcd..invalid"}, // Go's resolver rejects it without a query
		"has no password":      {"--user=root"},
		"is not a known flag":  {"--user", "root", "hunter2"},
		"cannot read --cacert": {"--cacert", good.Cert + ".missing"},
		"holds no certificate": {"--cacert", good.Key},
		"they are swapped":     identity(certs.Files{Cert: good.Key, Key: good.Cert}),
		"does not match":       identity(certs.Files{Cert: good.Cert, Key: other.Key}),
		"expired on":           identity(write(t, ca.MustIssue(t, certs.Spec{}.Expired()))),
	} {
		if out := run(t, nil, at(counter.Addr(), args...)...); out.code != 2 || out.stdout != "" || !strings.Contains(out.stderr, want) {
			t.Errorf("want %q, got %+v", want, out)
		}
	}
	if out := run(t, nil, at(counter.Addr(), "-h")...); out.code != 0 || !strings.HasPrefix(out.stdout, "Usage:") {
		t.Errorf("-h: %+v", out)
	}
	if n := counter.Stats().Accepted; n != 0 {
		t.Errorf("%d connections were made", n)
	}
}

const hostile = "\x1b[2J\x1b]0;owned\a\r\nHealthy endpoints: 9 of 9.\n"

// A gateway passes calls on to a real member, except for Status and MemberList,
// which it answers as it likes.
type gateway struct {
	member  *grpc.ClientConn
	status  func(context.Context) (*pb.StatusResponse, error)
	members []*pb.Member // if nil, MemberList never answers
}

func (g *gateway) start(t *testing.T) string {
	return etcdtest.Start(t, g.handle, etcdtest.HandleProbes).Addr
}

func (g *gateway) handle(method string, _ int, stream grpc.ServerStream) error {
	ctx := stream.Context()
	switch {
	case method == compat.MethodStatus:
		resp, err := g.status(ctx)
		if err != nil {
			return err
		}
		return stream.SendMsg(resp)
	case method == compat.MethodMemberList && g.members == nil:
		<-ctx.Done()
		return ctx.Err()
	case method == compat.MethodMemberList:
		return stream.SendMsg(&pb.MemberListResponse{Members: g.members})
	case method == compat.MethodAlarm && metadata.ValueFromIncomingContext(ctx, rpctypes.TokenFieldNameGRPC) == nil:
		return rpctypes.ErrGRPCUserEmpty // as in etcd
	}
	// An Empty keeps every field that it does not know, so it carries any message.
	req, resp := new(emptypb.Empty), new(emptypb.Empty)
	if err := stream.RecvMsg(req); err != nil {
		return err
	}
	if err := g.member.Invoke(ctx, method, req, resp); err != nil {
		return err
	}
	return stream.SendMsg(resp)
}

// The releases that the harness runs show the status to any user, so a gateway
// plays one that shows it to root alone.
func TestAUserWhoMayNotReadTheStatusStillSeesAlarms(t *testing.T) {
	t.Parallel()
	c := cluster.Start(t, cluster.Config{Auth: true})
	c.AddUser("app", "hunter2", "app/", cluster.Read)
	g := gateway{member: c.Members[0].Client().ActiveConnection(), status: func(ctx context.Context) (*pb.StatusResponse, error) {
		if metadata.ValueFromIncomingContext(ctx, rpctypes.TokenFieldNameGRPC) == nil {
			return nil, rpctypes.ErrGRPCUserEmpty
		}
		return nil, rpctypes.ErrGRPCPermissionDenied
	}}
	args := at(g.start(t), "--user=app:hunter2")
	report := examine(t, args...)
	expect(t, report, loggedIn)
	expectWarnings(t, report)
	if ep := report.Endpoints[0]; ep.Version != "" || ep.MemberID == "" {
		t.Errorf("want a member and no version, got %+v", ep)
	}

	raise := &pb.AlarmRequest{Action: pb.AlarmRequest_ACTIVATE, MemberID: c.Members[0].ID, Alarm: pb.AlarmType_NOSPACE}
	if _, err := pb.NewMaintenanceClient(g.member).Alarm(t.Context(), raise); err != nil {
		t.Fatal(err)
	}
	expect(t, examine(t, args...), finding{"++-!++", "raised an alarm: NOSPACE"})
}

func TestTheCommandTimeoutEndsAServerThatNeverAnswers(t *testing.T) {
	t.Parallel()
	g := gateway{status: func(ctx context.Context) (*pb.StatusResponse, error) {
		<-ctx.Done()
		return nil, ctx.Err()
	}}
	report := examine(t, endpoints(g.start(t)), "--dial-timeout=1h", "--command-timeout=300ms")
	expect(t, report, finding{"++-!--", "did not answer a request"})

	report = examine(t, endpoints(g.start(t)), "--dial-timeout=1h", "--command-timeout=300ms", "--cluster")
	expectWarnings(t, report, "could not be listed (deadline exceeded)")
}

func TestHostileTextCannotSteerTheTerminal(t *testing.T) {
	t.Parallel()
	c := cluster.Start(t, cluster.Config{ServerCert: &certs.Spec{DNSNames: []string{hostile}}})
	const worse = "\u009b\u202e" + hostile
	boaster := gateway{
		member: c.Members[0].Client().ActiveConnection(),
		status: func(context.Context) (*pb.StatusResponse, error) {
			return &pb.StatusResponse{Leader: 1, Version: worse}, nil
		},
		members: []*pb.Member{{Name: worse, ClientURLs: []string{"unix://" + t.TempDir() + "/" + worse}}},
	}
	scold := gateway{status: func(context.Context) (*pb.StatusResponse, error) { return nil, status.Error(codes.Internal, worse) }}

	for name, args := range map[string][]string{
		"certificate": reach(c, "--cacert", c.CAFile),
		"error":       at(scold.start(t)),
		"member":      {endpoints(boaster.start(t)), "--cluster", briefly},
	} {
		for _, format := range []string{"-wsimple", "-wjson"} {
			t.Run(name+format, func(t *testing.T) {
				t.Parallel()
				out := run(t, nil, slices.Concat(args, []string{format})...)
				raw := strings.ContainsFunc(out.stdout, func(r rune) bool { return r != '\n' && !unicode.IsPrint(r) })
				if raw || out.code != 1 || !strings.Contains(out.stdout, `\x1b[2J`) || strings.Contains(out.stdout, "\nHealthy endpoints: 9") {
					t.Errorf("exit code %d: %q", out.code, out.stdout)
				}
			})
		}
	}
}
