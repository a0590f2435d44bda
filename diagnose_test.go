package etcdx_test

import (
	"context"
	"crypto/tls"
	"encoding/json"
	"errors"
	"io"
	"net"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/etcdx/etcdx"
	"github.com/etcdx/etcdx/internal/compat"
	"github.com/etcdx/etcdx/internal/etcdtest"
)

// These tests run in synctest bubbles, where time is exact and free, and a
// goroutine that is left behind fails the test.

func TestDiagnosePutsEachFaultDownToItsStage(t *testing.T) {
	password := func(cfg *clientv3.Config) { cfg.Username, cfg.Password = "app", "hunter2" }
	token := func(cfg *clientv3.Config) { compat.SetToken(cfg, "a-token") }
	stall := func(at string) *fakeMember {
		return &fakeMember{refuse: func(ctx context.Context, method string) error {
			if method == at {
				<-ctx.Done()
			}
			return ctx.Err()
		}}
	}
	full := func(statusErr error) *fakeMember {
		m := refusingMember(statusErr, "Status")
		m.alarms = []*pb.AlarmMember{{MemberID: 1, Alarm: pb.AlarmType_NOSPACE}, {MemberID: 2, Alarm: pb.AlarmType_NOSPACE}}
		return m
	}
	// kine has no members, no leader and no Auth service.
	kine := func() *fakeMember {
		m := refusingMember(status.Error(codes.Unimplemented, "unknown service etcdserverpb.Auth"), "Authenticate")
		m.status = &pb.StatusResponse{Header: &pb.ResponseHeader{}, Version: "3.5.13"}
		return m
	}
	tests := []struct {
		name   string
		member *fakeMember
		config func(*clientv3.Config)
		marks  string
		words  string
	}{
		{"healthy", &fakeMember{}, nil, "++-++-", ""},
		{"password", &fakeMember{}, password, "++-+++", ""},
		{"token", &fakeMember{}, token, "++-+++", ""},
		{"auth off", refusingMember(rpctypes.ErrGRPCAuthNotEnabled, "Authenticate"), password, "++-++-", "auth is off"},
		{"status for root only", refusingMember(rpctypes.ErrGRPCPermissionDenied, "Status", "Range"), password, "++-+++", ""},
		{"status hidden by a gateway", refusingMember(status.Error(codes.PermissionDenied, "no"), "Status"), password, "++-+++", ""},
		{"all hidden by a gateway", refusingMember(status.Error(codes.PermissionDenied, "no"), "Status", "Range"), nil, "++---!", "not by etcd: no"},
		{"silent", &fakeMember{serve: func(c net.Conn) { _, _ = io.Copy(io.Discard, c) }}, nil, "-!----", "no answer"},
		{"not etcd", refusingMember(status.Error(codes.Unimplemented, ""), "Status"), nil, "++-!--", "does not serve etcd's API"},
		{"status unanswered", stall("Status"), nil, "++-!--", "did not answer a request"},
		{"read unanswered", stall("Range"), nil, "++-+!-", "did not hear from a leader"},
		{"login unanswered", stall("Authenticate"), password, "++-++!", "no answer in time"},
		{"no leader", refusingMember(rpctypes.ErrGRPCNoLeader, "Range"), password, "++-+!-", "has no leader"},
		{"no leader behind a proxy", &fakeMember{status: &pb.StatusResponse{Header: &pb.ResponseHeader{MemberId: 1}}}, nil, "++-+!-", "has no leader"},
		{"kine", kine(), nil, "++-++-", ""},
		{"kine and a password", kine(), password, "++-++!", "has no logins"},
		{"learner", refusingMember(compat.ErrGRPCNotSupportedForLearner, "Range", "Authenticate"), password, "++-++-", ""},
		{"wrong password", refusingMember(rpctypes.ErrGRPCAuthFailed, "Authenticate"), password, "++-++!", "refused the user name or password"},
		{"login refused by a gateway", refusingMember(status.Error(codes.Unauthenticated, "no"), "Authenticate"), password, "++-++!", "login was refused: no"},
		{"alarm, and a password that may not read the status", full(rpctypes.ErrGRPCPermissionDenied), password, "++-!++", "alarm: NOSPACE;"},
		{"alarm, and a token that may not read the status", full(rpctypes.ErrGRPCPermissionDenied), token, "++-!++", "alarm: NOSPACE;"},
		{"alarm, and a gateway that hides the status", full(status.Error(codes.PermissionDenied, "no")), nil, "++-!+-", "alarm: NOSPACE;"},
		{"no login", refusingMember(rpctypes.ErrGRPCUserEmpty, "Status", "Range"), nil, "++-++!", "has no login"},
		{"stale token", refusingMember(rpctypes.ErrGRPCInvalidAuthToken, "Status", "Range"), token, "++-++!", "refused the token"},
		{"token and password", &fakeMember{}, func(cfg *clientv3.Config) { password(cfg); token(cfg) }, "-----!", "both a token"},
		{
			"alarms", &fakeMember{status: &pb.StatusResponse{Leader: 1, Errors: []string{"memberID:1 alarm:NOSPACE ", "memberID:2  alarm:CORRUPT", "memberID:3 alarm:NOSPACE"}}},
			nil, "++-!+-", "alarm: CORRUPT, NOSPACE;",
		},
		{
			"too old", &fakeMember{status: &pb.StatusResponse{Leader: 1, Version: "3.3.0"}},
			func(cfg *clientv3.Config) { cfg.RejectOldCluster = true }, "++-!+-", "too old",
		},
		{
			"size limits that clientv3 refuses", &fakeMember{},
			func(cfg *clientv3.Config) { cfg.MaxCallSendMsgSize, cfg.MaxCallRecvMsgSize = 2, 1 }, "-!----", "recv limit",
		},
		{
			"the caller's own balancer", &fakeMember{},
			func(cfg *clientv3.Config) { cfg.DialOptions = append(cfg.DialOptions, grpc.WithDisableServiceConfig()) }, "++-++-", "",
		},
	}
	for _, tt := range tests {
		t.Run(tt.name, func(t *testing.T) {
			if tt.name == "token and password" && !configHasToken {
				t.Skip("Config.Token is new in clientv3 3.7")
			}
			etcdtest.OnFakeClock(t, func(t *testing.T) {
				cfg := fakeClusterConfig(t, map[string]*fakeMember{"pod": tt.member}, "pod")
				if tt.config != nil {
					tt.config(&cfg)
				}
				began := time.Now()
				report := etcdx.Diagnose(context.Background(), cfg)
				ep := report.Endpoints[0]
				if marks, words := stageMarks(ep), stageWords(ep); marks != tt.marks || !strings.Contains(words, tt.words) {
					t.Errorf("got %s %q, want %s %q", marks, words, tt.marks, tt.words)
				}
				if want := !strings.Contains(tt.marks, "!"); report.Healthy != want || ep.Healthy != want {
					t.Errorf("healthy: report %v, endpoint %v, want %v", report.Healthy, ep.Healthy, want)
				}
				if took := time.Since(began); took > 5*time.Second {
					t.Errorf("took %v with no timeout set", took)
				}
			})
		})
	}
}

func TestDiagnoseSaysSoIfItCannotReadTheAlarms(t *testing.T) {
	etcdtest.OnFakeClock(t, func(t *testing.T) {
		members := map[string]*fakeMember{"pod": refusingMember(rpctypes.ErrGRPCPermissionDenied, "Status", "Alarm")}
		report := etcdx.Diagnose(t.Context(), fakeClusterConfig(t, members, "pod"))
		if !report.Healthy || len(report.Warnings) != 1 || !strings.Contains(report.Warnings[0].Cause, "alarms could not be read: etcdserver: permission denied") {
			t.Errorf("report: %+v", report)
		}
	})
}

func TestDiagnoseUsesDialErrorsWordsAndChecksAllAtOnce(t *testing.T) {
	etcdtest.OnFakeClock(t, func(t *testing.T) {
		cfg := fakeClusterConfig(t, map[string]*fakeMember{
			"silent:1": {serve: func(c net.Conn) { _, _ = io.Copy(io.Discard, c) }},
			"rude:1":   {serve: func(c net.Conn) { _, _ = io.CopyN(io.Discard, c, 33); _ = c.Close() }},
		}, "http://silent:1", "closed:1", "https://rude:1")
		cfg.DialTimeout, cfg.Logger = time.Minute, zap.NewNop()
		_, err := etcdx.New(cfg)
		dialErr, ok := errors.AsType[*etcdx.DialError](err)
		if !ok {
			t.Fatalf("New: %v", err)
		}

		began := time.Now()
		report := etcdx.Diagnose(t.Context(), cfg)
		if took := time.Since(began); took != cfg.DialTimeout {
			t.Errorf("took %v, want one DialTimeout", took)
		}
		for i, line := range strings.Split(dialErr.Error(), "\n  ")[1:] {
			if ep := report.Endpoints[i]; ep.Endpoint+": "+stageWords(ep) != line {
				t.Errorf("%s: %s\nwant %s", ep.Endpoint, stageWords(ep), line)
			}
		}
	})
}

func TestDiagnoseLetsTheFirstEndpointDecideOnTLS(t *testing.T) {
	for _, tt := range []struct {
		first, second string
		config        *tls.Config
		wantTLS       bool
	}{
		{"http://a:1", "https://b:1", &tls.Config{}, false},
		{"a:1", "https://b:1", nil, false},
		{"https://a:1", "http://b:1", nil, true},
		{"a:1", "http://b:1", &tls.Config{}, true},
	} {
		etcdtest.OnFakeClock(t, func(t *testing.T) {
			cfg := fakeClusterConfig(t, map[string]*fakeMember{"b:1": {}}, tt.first, tt.second)
			cfg.TLS = tt.config
			report := etcdx.Diagnose(t.Context(), cfg)
			want, warned := "++-++-", 1
			if tt.wantTLS {
				want, warned = "++!---", 0
			}
			if got := stageMarks(report.Endpoints[1]); got != want || len(report.Warnings) != warned {
				t.Errorf("%s after %s: got %s %v, want %s and %d warnings", tt.second, tt.first, got, report.Warnings, want, warned)
			}
		})
	}
}

func TestDiagnoseOnlyReadsAndLeavesNoTrace(t *testing.T) {
	etcdtest.OnFakeClock(t, func(t *testing.T) {
		members := map[string]*fakeMember{"a": refusingMember(rpctypes.ErrGRPCUserEmpty, "Status", "Range"), "b": {}}
		given := []string{" a ", "", "b"}
		cfg := fakeClusterConfig(t, members, slices.Clone(given)...)
		core, logs := observer.New(zap.DebugLevel)
		cfg.Logger, cfg.AutoSyncInterval = zap.New(core), time.Nanosecond
		cfg.Username, cfg.Password = "app", "hunter2"
		cfg.DialOptions = slices.Grow(cfg.DialOptions, 8)

		if report := etcdx.Diagnose(t.Context(), cfg); !report.Healthy || len(report.Endpoints) != 2 {
			t.Errorf("report: %+v", report)
		}
		for addr, want := range map[string]string{"a": "Status Range Authenticate Status Alarm", "b": "Status Range Authenticate"} {
			calls, dials := members[addr].calls(), members[addr].dials.Load()
			if calls != want || dials != 1 {
				t.Errorf("%s got %v on %d connections, want %s on one", addr, calls, dials, want)
			}
		}
		if logs.Len() > 0 {
			t.Errorf("logged %v", logs.All())
		}
		if !slices.Equal(cfg.Endpoints, given) || cfg.DialOptions[:2][1] != nil {
			t.Errorf("the config was changed: %+v", cfg)
		}
	})
}

func TestDiagnoseDoesNotBlameAnEndpointForACanceledContext(t *testing.T) {
	for _, after := range []time.Duration{0, time.Second} {
		etcdtest.OnFakeClock(t, func(t *testing.T) {
			cfg := fakeClusterConfig(t, map[string]*fakeMember{
				"silent": {serve: func(c net.Conn) { _, _ = io.Copy(io.Discard, c) }},
				"slow":   {refuse: func(ctx context.Context, _ string) error { <-ctx.Done(); return ctx.Err() }},
			}, "silent", "slow")
			ctx, cancel := context.WithCancel(t.Context())
			time.AfterFunc(after, cancel)
			synctest.Wait()
			for _, ep := range etcdx.Diagnose(ctx, cfg).Endpoints {
				if ep.Healthy || strings.Contains(stageMarks(ep), "!") || !strings.Contains(stageWords(ep), "cut short") {
					t.Errorf("canceled after %v: %+v", after, ep)
				}
			}
		})
	}
}

func TestDiagnoseDoesNotWaitForAServerThatHasStoppedReading(t *testing.T) {
	etcdtest.OnFakeClock(t, func(t *testing.T) {
		deaf := &fakeMember{serve: func(c net.Conn) {
			const prefaceAndSettings = 33
			_, _ = io.CopyN(io.Discard, c, prefaceAndSettings)
			_, _ = c.Write([]byte{0, 0, 0, 4, 0, 0, 0, 0, 0}) // an empty SETTINGS frame
		}}
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		began := time.Now()
		ep := etcdx.Diagnose(ctx, fakeClusterConfig(t, map[string]*fakeMember{"pod": deaf}, "pod")).Endpoints[0]
		if took := time.Since(began); took > 2*time.Second || stageMarks(ep) != "++-!--" {
			t.Errorf("after %v: %+v", took, ep)
		}
		time.Sleep(time.Minute) // the connection then closes by itself
	})
}

func TestReportHoldsNoSecretAndNoControlCharacter(t *testing.T) {
	etcdtest.OnFakeClock(t, func(t *testing.T) {
		const hostile = "\x1b[2J\r\n\u009b\u202e"
		parrot := &fakeMember{refuse: func(ctx context.Context, method string) error {
			if token := metadata.ValueFromIncomingContext(ctx, rpctypes.TokenFieldNameGRPC); token != nil {
				return status.Error(codes.Internal, "bad "+token[0]+" for hunter2"+hostile+strings.Repeat("!", 5000))
			} else if method != "Authenticate" {
				return rpctypes.ErrGRPCUserEmpty
			}
			return nil
		}}
		members := map[string]*fakeMember{"parrot:1": parrot, "odd:1": {status: &pb.StatusResponse{Leader: 1, Version: hostile}}}
		for _, first := range []string{"http://app:hunter3@parrot:1", "app:hunter3@closed:1", "http://app:hunter3%zz\"@closed:1"} {
			cfg := fakeClusterConfig(t, members, first, "odd:1", hostile+":1")
			cfg.Username, cfg.Password = "app", "hunter2"
			report := etcdx.Diagnose(t.Context(), cfg)
			text, _ := json.Marshal(report)
			for _, banned := range []string{"hunter", "%zz", issuedToken, `"\u001b`, `x\u001b`, "\u009b", "\u202e", strings.Repeat("!", 1000)} {
				if strings.Contains(string(text), banned) {
					t.Errorf("%q is in %s", banned, text)
				}
			}
			if report.Healthy || !strings.Contains(report.Endpoints[0].Endpoint, "app:xxxxx@") {
				t.Errorf("report: %s", text)
			}
		}
	})
}

func TestReportKeepsItsJSONForm(t *testing.T) {
	got, err := json.Marshal(etcdx.Report{
		Endpoints: []etcdx.EndpointReport{{
			Endpoint: "a:1", Stages: []etcdx.Stage{{Name: "tls", Result: etcdx.StageNotChecked, Cause: "c", Hint: "h"}},
			MemberID: "a1", ClusterID: "c1", Version: "3.7.0", RoundTrip: time.Millisecond,
			LeaderID: "b2", QuorumRead: 2, AppliedIndex: 3, DBSize: 4, DBInUse: 5, DBQuota: 6, DBQuotaAssumed: true,
			Alarms: []string{"NOSPACE"}, CertNames: []string{"a"}, CertExpiry: time.Unix(0, 0).UTC(),
		}, {}},
		Warnings: []etcdx.Warning{{Endpoint: "a:1", Cause: "c", Hint: "h"}},
	})
	const want = `{"healthy":false,"endpoints":[{"endpoint":"a:1","healthy":false,` +
		`"stages":[{"name":"tls","result":"not_checked","cause":"c","hint":"h"}],` +
		`"member_id":"a1","cluster_id":"c1","leader_id":"b2","version":"3.7.0","round_trip_ns":1000000,` +
		`"quorum_read_ns":2,"applied_index":3,"db_size":4,"db_in_use":5,"db_quota":6,"db_quota_assumed":true,` +
		`"alarms":["NOSPACE"],"cert_names":["a"],"cert_expiry":"1970-01-01T00:00:00Z"},` +
		`{"endpoint":"","healthy":false,"stages":null}],"warnings":[{"endpoint":"a:1","cause":"c","hint":"h"}]}`
	if err != nil || string(got) != want {
		t.Errorf("got %s, %v\nwant %s", got, err, want)
	}
}

func TestDiagnoseOfNoEndpointsIsNotHealthy(t *testing.T) {
	if report := etcdx.Diagnose(t.Context(), clientv3.Config{Endpoints: []string{" "}}); report.Healthy || len(report.Warnings) != 1 {
		t.Errorf("report: %+v", report)
	}
}
