package main

import (
	"reflect"
	"slices"
	"strings"
	"testing"
	"time"
)

// environment looks up variables in a list of NAME=value.
func environment(list string) func(string) string {
	return func(name string) string {
		for pair := range strings.FieldsSeq(list) {
			if value, ok := strings.CutPrefix(pair, name+"="); ok {
				return value
			}
		}
		return ""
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
		{"--user=a:b:c", "", login("a", "b:c")},
		{"--user a:b --password c", "", login("a:b", "c")},
		{"--user a --password --b", "", login("a", "--b")},
		{"--user a", "ETCDCTL_USER=x:y ETCDCTL_PASSWORD=b", login("a", "b")},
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
		want := settings{endpoints: []string{"127.0.0.1:2379"}, dialTimeout: 2 * time.Second, commandTimeout: 5 * time.Second}
		tt.change(&want)
		if got, err := parseSettings(strings.Fields(tt.args), environment(tt.env)); err != nil || !reflect.DeepEqual(got, want) {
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
		{"-phunter", "", "argument 1 is not"},
		{"-user=root:hunter", "", "argument 1 is not"},
		{"--user:root:hunter", "", "argument 1 is not"},
		{"--passwordhunter", "", "argument 1 is not"},
		{"--pass=hunter", "", "unknown flag --pass"},
		{"--cacert --password=hunter", "", "--cacert needs a value"},
		{"-w", "", "--write-out needs a value"},
		{"-w hunter", "", "simple or json"},
		{"--cert=", "", "--cert is empty"},
		{"--key=-----BEGIN,hunter", "", "not its contents"},
		{"--dial-timeout=0", "", "above zero"},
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
	for _, o := range new(settings).options() {
		if !strings.Contains(usage, "--"+o.name+" ") {
			t.Errorf("--%s is missing", o.name)
		}
	}
	checkFits(t, usage)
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
