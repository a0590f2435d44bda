package main

import (
	"reflect"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/etcdx/etcdx"
)

// environment looks up variables in a list of NAME=value.
func environment(list string) func(string) (string, bool) {
	return func(name string) (string, bool) {
		for pair := range strings.FieldsSeq(list) {
			if value, ok := strings.CutPrefix(pair, name+"="); ok {
				return value, true
			}
		}
		return "", false
	}
}

// checkWarnings checks that the cause of each warning holds its part of want.
func checkWarnings(t *testing.T, name string, s settings, want ...string) {
	t.Helper()
	if !slices.EqualFunc(s.warnings, want, func(w etcdx.Warning, part string) bool { return strings.Contains(w.Cause, part) }) {
		t.Errorf("%s: warnings %q, want %q", name, s.warnings, want)
	}
}

func TestFlagsAndVariablesMeanWhatTheyDoInEtcdctl(t *testing.T) {
	asJSON := func(s *settings) { s.json = true }
	login := func(user, password string) func(*settings) {
		return func(s *settings) { s.user, s.password = user, password }
	}
	tests := []struct {
		args, env string
		change    func(*settings)
	}{
		{"", "ETCDCTL_API=2 ETCDCTL_DEBUG=x ETCDCTL_CLUSTER=true ETCDCTL_HELP=true ETCDCTL_CACERT=", func(*settings) {}},
		{"-w json", "", asJSON},
		{"-w=json", "", asJSON},
		{"-wjson", "", asJSON},
		{"--write-out json --", "", asJSON},
		{"-wsimple --write-out=json", "ETCDCTL_WRITE_OUT=table", asJSON},
		{"", "ETCDCTL_WRITE_OUT=json", asJSON},
		{"-wjson -wfields -wprotobuf --debug --hex", "", func(*settings) {}},
		{"", "ETCDCTL_WRITE_OUT=table", func(*settings) {}},
		{"--insecure-transport", "", func(*settings) {}},
		{"--insecure-transport=false", "", func(s *settings) { s.insecureTransport = false }},
		{"", "ETCDCTL_INSECURE_TRANSPORT=0", func(s *settings) { s.insecureTransport = false }},
		{"", "ETCDCTL_INSECURE_TRANSPORT=yes", func(s *settings) { s.insecureTransport = false }},
		{"--auth-jwt-token t --user a", "ETCDCTL_PASSWORD=b", func(s *settings) { s.token = "t" }},
		{"-d a.test --discovery-srv-name b", "ETCDCTL_INSECURE_DISCOVERY=false", func(s *settings) {
			s.srvDomain, s.srvName, s.insecureDiscovery = "a.test", "b", false
		}},
		{"--keepalive-time=1m --keepalive-timeout 1s", "", func(s *settings) { s.keepAliveTime, s.keepAliveTimeout = time.Minute, time.Second }},
		{"--max-request-bytes=0x10", "ETCDCTL_MAX_RECV_BYTES=32", func(s *settings) { s.maxSendBytes, s.maxRecvBytes = 16, 32 }},
		{"--dial-timeout=0", "", func(s *settings) { s.dialTimeout = s.commandTimeout }},
		{"--user=a:b:c", "", login("a", "b:c")},
		{"--user a:b --password c", "", login("a:b", "c")},
		{"--user a --password --b", "", login("a", "--b")},
		{"--user a", "ETCDCTL_USER=x:y ETCDCTL_PASSWORD=b", login("a", "b")},
		{"--user=--a:b -d=", "", login("--a", "b")},
		{"--password=b", "", login("", "")},
		{"--endpoints a:1,b:1 --endpoints=c:1", "ETCDCTL_ENDPOINTS=d:1", func(s *settings) { s.endpoints = []string{"a:1", "b:1", "c:1"} }},
		{"", "ETCDCTL_ENDPOINTS=d:1", func(s *settings) { s.endpoints = []string{"d:1"} }},
		{"--dial-timeout 1m", "ETCDCTL_COMMAND_TIMEOUT=1h", func(s *settings) { s.dialTimeout, s.commandTimeout = time.Minute, time.Hour }},
		{"--insecure-skip-tls-verify --cluster", "", func(s *settings) { s.skipVerify, s.cluster = true, true }},
		{"--insecure-skip-tls-verify=false", "ETCDCTL_INSECURE_SKIP_TLS_VERIFY=true", func(*settings) {}},
		{"--cacert=a --cert b", "ETCDCTL_KEY=c", func(s *settings) {
			s.cacert, s.cert, s.key = file{"a", "--cacert"}, file{"b", "--cert"}, file{"c", "ETCDCTL_KEY"}
		}},
	}
	for _, tt := range tests {
		want := settings{
			endpoints: []string{"127.0.0.1:2379"}, dialTimeout: 2 * time.Second, commandTimeout: 5 * time.Second,
			insecureTransport: true, insecureDiscovery: true,
		}
		tt.change(&want)
		got, err := parseSettings(strings.Fields(tt.args), environment(tt.env))
		got.warnings = nil
		if err != nil || !reflect.DeepEqual(got, want) {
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
		{"--key=-----BEGIN,hunter", "", "not its contents"},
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

func TestEndpointsAreReadAsPeopleWriteThem(t *testing.T) {
	for list, want := range map[string][]string{
		" a:1 , b:2,\r\n":                 {"a:1", "b:2"},
		"a:1 b:2\nc:3":                    {"a:1", "b:2", "c:3"},
		`"a:1/","HTTPS://B:2/"`:           {"a:1", "https://B:2"},
		"[::1]:1,http://[::1]:2/":         {"[::1]:1", "http://[::1]:2"},
		"UNIX:///run/my etcd@1.sock":      {"unix:///run/my etcd@1.sock"},
		"https://root:p@ss@a:1,nonsense!": {"https://root:p@ss@a:1", "nonsense!"},
	} {
		if got, err := splitEndpoints(list); err != nil || !slices.Equal(got, want) {
			t.Errorf("%q: got %q, %v, want %q", list, got, err, want)
		}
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
		"ETCDCTL_CLUSTER=true ETCDCTL_API=3": nil,
		"ETCDCTL_USER=a:b":                   {"--user overrides ETCDCTL_USER here, but etcdctl would refuse"},
		"ETCDCTL_USER=":                      {"--user overrides ETCDCTL_USER"},
		"ETCDCTL_KEEPALIVE_TIME=30":          {"ETCDCTL_KEEPALIVE_TIME must be a time with its unit"},
	} {
		s, err := parseSettings([]string{"--user=c:d", "--cluster"}, environment(env))
		if err != nil {
			t.Errorf("%s: %v", env, err)
		}
		checkWarnings(t, env, s, want...)
	}
}
