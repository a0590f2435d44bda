// Package doctor tests etcdx-doctor, as a built binary, and Diagnose against
// real members.
package doctor

import (
	"bytes"
	"context"
	"encoding/json"
	"log"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/etcdx/etcdx"
	"github.com/etcdx/etcdx/integration/internal/cluster"
	"github.com/etcdx/etcdx/integration/internal/kit"
)

// binary is the path of the doctor under test.
var binary string

func TestMain(m *testing.M) { kit.Main(withBinary{m}, 6) }

type withBinary struct{ m *testing.M }

func (w withBinary) Run() int {
	dir, err := os.MkdirTemp("", "etcdx-doctor-")
	if err != nil {
		log.Print(err)
		return 1
	}
	defer func() { _ = os.RemoveAll(dir) }()
	binary = filepath.Join(dir, "etcdx-doctor.exe") // Windows needs the suffix
	build := exec.Command("go", "build", "-buildvcs=false", "-o", binary, "github.com/etcdx/etcdx/cmd/etcdx-doctor")
	if out, err := build.CombinedOutput(); err != nil {
		log.Printf("building the doctor: %v\n%s", err, out)
		return 1
	}
	return w.m.Run()
}

// An outcome is what a run of the doctor left behind.
type outcome struct {
	code           int
	stdout, stderr string
}

// run runs the doctor with only env for an environment. The default endpoint
// may be someone's real etcd, so a run that names no other fails the test.
func run(t *testing.T, env []string, args ...string) outcome {
	t.Helper()
	if !slices.ContainsFunc(slices.Concat(env, args), func(s string) bool {
		return strings.HasPrefix(s, "--endpoints=") || strings.HasPrefix(s, "ETCDCTL_ENDPOINTS=") && !strings.HasSuffix(s, "=")
	}) {
		t.Fatal("the run names no endpoints")
	}
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	cmd := exec.CommandContext(ctx, binary, args...)
	// Go's own resolver, and gRPC's log at its loudest.
	cmd.Env = append([]string{"GODEBUG=netdns=go", "GRPC_GO_LOG_SEVERITY_LEVEL=info", "ETCD_CLIENT_DEBUG=debug"}, env...)
	var stdout, stderr bytes.Buffer
	cmd.Stdout, cmd.Stderr = &stdout, &stderr
	if err := cmd.Run(); cmd.ProcessState == nil || ctx.Err() != nil {
		t.Fatalf("the doctor did not run to its end: %v", err)
	}

	out := outcome{cmd.ProcessState.ExitCode(), stdout.String(), stderr.String()}
	if out.code != 2 && out.stderr != "" {
		t.Errorf("standard error: %s", out.stderr)
	}
	for _, secret := range []string{cluster.RootPassword, "hunter2"} {
		if strings.Contains(out.stdout+out.stderr, secret) {
			t.Errorf("a password is in the output: %+v", out)
		}
	}
	return out
}

// examine returns the doctor's report, and checks that the exit code agrees.
func examine(t *testing.T, args ...string) etcdx.Report {
	t.Helper()
	out := run(t, nil, append([]string{"-wjson"}, args...)...)
	var report etcdx.Report
	dec := json.NewDecoder(strings.NewReader(out.stdout))
	dec.DisallowUnknownFields()
	if err := dec.Decode(&report); err != nil {
		t.Fatalf("%v in %+v", err, out)
	}
	if want := map[bool]int{true: 0, false: 1}[report.Healthy]; out.code != want {
		t.Errorf("exit code %d, want %d for %s", out.code, want, out.stdout)
	}
	return report
}

func endpoints(list ...string) string { return "--endpoints=" + strings.Join(list, ",") }

// at returns the arguments for a list of endpoints that all answer, on however
// busy a machine, and then more.
func at(list string, more ...string) []string {
	return append([]string{endpoints(list), "--dial-timeout=20s", "--command-timeout=20s"}, more...)
}

// briefly is for a run that waits out the dial timeout on one endpoint, while
// another must connect within it.
const briefly = "--dial-timeout=4s"

// reach is at for c's endpoints.
func reach(c *cluster.Fixture, more ...string) []string {
	return at(strings.Join(c.Endpoints(), ","), more...)
}

// A finding is what a test expects of an endpoint.
type finding struct {
	// marks draws the stages address, connection, TLS, etcd, leader and login:
	// + passed, ! failed and - not checked.
	marks string
	// words is part of a stage's "cause; hint".
	words string
}

var (
	healthy    = finding{marks: "++-++-"}
	healthyTLS = finding{marks: "+++++-"}
)

// expect checks each endpoint against its finding. The last finding also stands
// for any further endpoints.
func expect(t *testing.T, report etcdx.Report, want ...finding) {
	t.Helper()
	if len(report.Endpoints) < len(want) {
		t.Fatalf("want %d endpoints, got %+v", len(want), report)
	}
	allHealthy := true
	for i, ep := range report.Endpoints {
		var marks, words string
		for _, stage := range ep.Stages {
			marks += map[etcdx.StageResult]string{etcdx.StagePassed: "+", etcdx.StageFailed: "!", etcdx.StageNotChecked: "-"}[stage.Result]
			if stage.Cause != "" {
				words += stage.Cause + "; " + stage.Hint + "\n"
			}
		}
		w := want[min(i, len(want)-1)]
		if marks != w.marks || !strings.Contains(words, w.words) || ep.Healthy == strings.Contains(w.marks, "!") {
			t.Errorf("%s: got %s %q, healthy %v; want %s %q", ep.Endpoint, marks, words, ep.Healthy, w.marks, w.words)
		}
		allHealthy = allHealthy && ep.Healthy
	}
	if report.Healthy != allHealthy {
		t.Errorf("the report's health is not that of its endpoints: %+v", report)
	}
}

// slowRead starts a warning that is true of any cluster on a busy machine. The root's
// tests check on a fake clock exactly when it is given.
const slowRead = "a quorum read is slow"

// expectWarnings checks that each warning, as "endpoint: cause", holds its part
// of want. It passes over that of a read which the report shows to have been slow.
func expectWarnings(t *testing.T, report etcdx.Report, want ...string) {
	t.Helper()
	for _, ep := range report.Endpoints {
		if ep.QuorumRead > 200*time.Millisecond {
			report.Warnings = slices.DeleteFunc(slices.Clone(report.Warnings), func(w etcdx.Warning) bool {
				return w.Endpoint == ep.Endpoint && strings.HasPrefix(w.Cause, slowRead)
			})
		}
	}
	if !slices.EqualFunc(report.Warnings, want, func(w etcdx.Warning, part string) bool {
		return strings.Contains(w.Endpoint+": "+w.Cause, part)
	}) {
		t.Errorf("warnings: got %q, want %q", report.Warnings, want)
	}
}
