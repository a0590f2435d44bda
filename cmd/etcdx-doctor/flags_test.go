package main

import (
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"go.etcd.io/etcd/client/pkg/v3/srv"

	"github.com/etcdx/etcdx"
	"github.com/etcdx/etcdx/internal/etcdctl"
	"github.com/etcdx/etcdx/internal/etcdtest"
	"github.com/etcdx/etcdx/internal/tlsfiles"
)

// environment reads a list of NAME=value.
func environment(list string) etcdctl.Env { return etcdctl.ParseEnv(strings.Fields(list)) }

// checkWarnings checks that the cause of each warning holds its part of want.
func checkWarnings(t *testing.T, name string, s settings, want ...string) {
	t.Helper()
	if !slices.EqualFunc(s.warnings, want, func(w etcdx.Warning, part string) bool { return strings.Contains(w.Cause, part) }) {
		t.Errorf("%s: warnings %q, want %q", name, s.warnings, want)
	}
}

// visible writes s out, less the origins that etcdctl.Settings keeps for its errors.
func visible(s settings) string {
	exported, _ := json.Marshal(s.Settings)
	return fmt.Sprint(string(exported), s.commandTimeout, s.cluster, s.json, s.help)
}

func TestFlagsAndVariablesMeanWhatTheyDoInEtcdctl(t *testing.T) {
	asJSON := func(s *settings) { s.json = true }
	file := func(path, origin string) tlsfiles.File { return tlsfiles.File{Path: path, Origin: origin} }
	login := func(user, password string) func(*settings) {
		return func(s *settings) { s.User, s.Password = user, password }
	}
	tests := []struct {
		args, env string
		change    func(*settings)
	}{
		{"", "ETCDCTL_API=2 ETCDCTL_DEBUG=x ETCDCTL_HELP=true ETCDCTL_CACERT=", func(*settings) {}},
		{"", "ETCDCTL_CLUSTER=true", func(s *settings) { s.cluster = true }},
		{"--cluster=false", "ETCDCTL_CLUSTER=true", func(*settings) {}},
		{"-w json", "", asJSON},
		{"-w=json", "", asJSON},
		{"-wjson", "", asJSON},
		{"--write-out json --", "", asJSON},
		{"-wsimple --write-out=json", "ETCDCTL_WRITE_OUT=table", asJSON},
		{"", "ETCDCTL_WRITE_OUT=json", asJSON},
		{"-wjson -wfields -wprotobuf --debug --hex", "", func(*settings) {}},
		{"", "ETCDCTL_WRITE_OUT=table", func(*settings) {}},
		{"--insecure-transport", "", func(*settings) {}},
		{"--insecure-transport=false", "", func(s *settings) { s.InsecureTransport = false }},
		{"", "ETCDCTL_INSECURE_TRANSPORT=0", func(s *settings) { s.InsecureTransport = false }},
		{"", "ETCDCTL_INSECURE_TRANSPORT=yes", func(s *settings) { s.InsecureTransport = false }},
		{"--auth-jwt-token t --user a", "ETCDCTL_PASSWORD=b", func(s *settings) { s.Token = "t" }},
		{"-d a.test --discovery-srv-name b", "ETCDCTL_INSECURE_DISCOVERY=false", func(s *settings) {
			s.Domain, s.SRVName, s.InsecureDiscovery = "a.test", "b", false
		}},
		{"--keepalive-time=1m --keepalive-timeout 1s", "", func(s *settings) { s.KeepAliveTime, s.KeepAliveTimeout = time.Minute, time.Second }},
		{"--max-request-bytes=0x10", "ETCDCTL_MAX_RECV_BYTES=32", func(s *settings) { s.MaxSendBytes, s.MaxRecvBytes = 16, 32 }},
		{"--dial-timeout=0", "", func(s *settings) { s.DialTimeout = s.commandTimeout }},
		{"--user=a:b:c", "", login("a", "b:c")},
		{"--user a:b --password c", "", login("a:b", "c")},
		{"--user a --password --b", "", login("a", "--b")},
		{"--user a", "ETCDCTL_USER=x:y ETCDCTL_PASSWORD=b", login("a", "b")},
		{"--user=--a:b -d=", "", login("--a", "b")},
		{"--password=b", "", login("", "")},
		{"--endpoints a:1,b:1 --endpoints=c:1", "ETCDCTL_ENDPOINTS=d:1", func(s *settings) { s.Endpoints = []string{"a:1", "b:1", "c:1"} }},
		{"", "ETCDCTL_ENDPOINTS=d:1", func(s *settings) { s.Endpoints = []string{"d:1"} }},
		{"--dial-timeout 1m", "ETCDCTL_COMMAND_TIMEOUT=1h", func(s *settings) { s.DialTimeout, s.commandTimeout = time.Minute, time.Hour }},
		{"--insecure-skip-tls-verify --cluster", "", func(s *settings) { s.SkipVerify, s.cluster = true, true }},
		{"--insecure-skip-tls-verify=false", "ETCDCTL_INSECURE_SKIP_TLS_VERIFY=true", func(*settings) {}},
		{"--cacert=a --cert b", "ETCDCTL_KEY=c", func(s *settings) {
			s.CA, s.Cert, s.Key = file("a", "--cacert"), file("b", "--cert"), file("c", "ETCDCTL_KEY")
		}},
	}
	for _, tt := range tests {
		want := settings{commandTimeout: 5 * time.Second, Settings: etcdctl.Settings{
			Endpoints: []string{"127.0.0.1:2379"}, DialTimeout: 2 * time.Second, InsecureTransport: true, InsecureDiscovery: true,
		}}
		tt.change(&want)
		got, err := parseSettings(strings.Fields(tt.args), environment(tt.env))
		if err != nil || visible(got) != visible(want) {
			t.Errorf("%s %s:\n got %+v, %v\nwant %+v", tt.env, tt.args, got, err, want)
		}
	}
}

func TestAWrongCallIsNamedWithoutRepeatingAPassword(t *testing.T) {
	for _, tt := range []struct{ args, env, want string }{
		{"--user root", "", "has no password"},
		{"--user root:", "", "has no password"},
		{"--user :hunter", "", "no name"},
		{"--user root hunter", "", "argument 3 is not"},
		{"-phunter", "", "an argument is not"},
		{"-user=root:hunter", "", "an argument is not"},
		{"--user:root:hunter", "", "an argument is not"},
		{"--passwordhunter", "", "an argument is not"},
		{"---hunter", "", "an argument is not"},
		{"-hunter", "", "an argument is not"},
		{"-- hunter", "", "argument 2 is not"},
		{"--pass=hunter", "", "unknown flag --pass"},
		{"--cacert --password=hunter", "", "--cacert needs a value"},
		{"-w", "", "--write-out needs a value"},
		{"-w hunter", "", "simple or json"},
		{"--cert=", "", "--cert is empty"},
		{"--command-timeout=0", "", "above zero"},
		{"--dial-timeout=2", "", "with its unit"},
		{"--max-recv-bytes=hunter", "", "a number of bytes"},
		{"--auth-jwt-tokenhunter", "", "an argument is not"},
		{"", "ETCDCTL_COMMAND_TIMEOUT=5", "ETCDCTL_COMMAND_TIMEOUT must be a time"},
		{"--cluster=hunter", "", "true or false"},
		{"--endpoints=,", "", "names no endpoint"},
		{"--endpoints=root:hunter@a:1", "", "give the login with --user"},
		{"--endpoints=http://root:hunter,hunter@a:1", "", "give the login with --user"},
		{"--endpoints=http://root:1/hunter@a:1", "", "give the login with --user"},
	} {
		_, err := parseSettings(strings.Fields(tt.args), environment(tt.env))
		if err == nil || !strings.Contains(err.Error(), tt.want) || strings.Contains(err.Error(), "hunter") {
			t.Errorf("%s %s: got %v, want %q", tt.env, tt.args, err, tt.want)
		}
	}
}

func TestHelpNamesEveryFlagWithinThePage(t *testing.T) {
	for name := range strings.FieldsSeq(`endpoints cluster discovery-srv discovery-srv-name insecure-discovery cacert cert key
		insecure-transport insecure-skip-tls-verify user password auth-jwt-token dial-timeout command-timeout write-out
		keepalive-time keepalive-timeout max-request-bytes max-recv-bytes debug hex help`) {
		if !strings.Contains(usage(), "--"+name+" ") {
			t.Errorf("--%s is missing", name)
		}
	}
	checkFits(t, usage())
}

func TestHelpRepeatsNoPassword(t *testing.T) {
	var out strings.Builder
	code := run([]string{"--password=hunter", "-h"}, environment("ETCDCTL_USER=root:hunter"), &out, &out)
	if code != exitHealthy || out.String() != usage() {
		t.Errorf("exit code %d:\n%s", code, &out)
	}
}

func TestAListThatEtcdctlCannotReadDrawsAWarning(t *testing.T) {
	for list, readable := range map[string]bool{
		"a:1,b:2":                  true,
		"a:1,b:2\r\n":              true,
		"a:1, b:2":                 false,
		`"a:1","b:2"`:              true,
		"HTTP://a:1/,https://b:2/": true,
		"unix:///run/my etcd.sock": true,
		"a:1/":                     false,
		"a:1 b:2":                  false,
		"a:1,\nb:2":                false,
		"a:1\nb:2":                 false,
		"a:1,":                     false,
		"'a:1'":                    false,
		`"a:1,b:2"`:                false,
		`"a:1", "b:2"`:             false,
		"UNIX:///run/etcd.sock":    false,
	} {
		s, err := parseSettings([]string{"--endpoints", list}, environment(""))
		if err != nil || (len(s.warnings) == 0) != readable {
			t.Errorf("%q: got %v and warnings %q", list, err, s.warnings)
		}
	}
}

func TestAVariableThatEtcdctlWouldTripOverDrawsAWarning(t *testing.T) {
	for env, want := range map[string][]string{
		"ETCDCTL_API=3 ETCD_NAME=a ETCDCTL_HEX=1": nil,
		"ETCDCTL_CLUSTER=true":                    {"--cluster overrides ETCDCTL_CLUSTER"},
		`ETCDCTL_DIAL_TIMEOUT="3s"`:               {"ETCDCTL_DIAL_TIMEOUT was read here, but etcdctl would"},
		"ETCDCTL_ENDPOINT=a:1 ETCDCTL_CA_FILE=":   {"ETCDCTL_CA_FILE is not a known variable", "ETCDCTL_ENDPOINT is not a known variable"},
		"ETCDCTL_USER=a:b":                        {"--user overrides ETCDCTL_USER here, but etcdctl would refuse"},
		"ETCDCTL_USER=":                           {"--user overrides ETCDCTL_USER"},
		"ETCDCTL_KEEPALIVE_TIME=30":               {"ETCDCTL_KEEPALIVE_TIME must be a time with its unit"},
	} {
		s, err := parseSettings([]string{"--user=c:d", "--cluster"}, environment(env))
		if err != nil {
			t.Errorf("%s: %v", env, err)
		}
		checkWarnings(t, env, s, want...)
	}
}

func TestAnUnknownVariableIsNamedWithoutItsValue(t *testing.T) {
	s, err := parseSettings(nil, etcdctl.Env{"ETCDCTL_PASSWD\x1b": "hunter"})
	checkWarnings(t, "a misspelled password", s, `ETCDCTL_PASSWD\x1b is not`)
	if text := fmt.Sprint(s.warnings, err); err != nil || strings.Contains(text, "hunter") {
		t.Error(text)
	}
}

func TestEachSettingOfTheReaderHasAFlag(t *testing.T) {
	p := newParser()
	for name := range p.setters {
		if p.flags.Lookup(name) == nil {
			t.Errorf("there is no --%s", name)
		}
	}
}

func TestSRVRecordsThatMayNotBeUsedDrawAWarning(t *testing.T) {
	plain := func(_, _, _ string) (*srv.SRVClients, error) {
		return &srv.SRVClients{Endpoints: []string{"http://found:1"}}, nil
	}
	for args, want := range map[string][]string{
		"-d a.test":                            {"http://found:1"},
		"-d a.test --insecure-discovery=false": {"given:1", "found no endpoint"},
	} {
		s, err := parseSettings(strings.Fields(args), environment("ETCDCTL_ENDPOINTS=given:1"))
		etcdtest.Check(t, err)
		if cfg, err := s.config(plain); err != nil || !slices.Equal(cfg.Endpoints, want[:1]) {
			t.Errorf("%s: got %q, %v", args, cfg.Endpoints, err)
		}
		checkWarnings(t, args, s, want[1:]...)
	}
}
