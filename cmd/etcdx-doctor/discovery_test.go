package main

import (
	"errors"
	"slices"
	"strings"
	"testing"

	"go.etcd.io/etcd/client/pkg/v3/srv"

	"github.com/etcdx/etcdx/internal/etcdtest"
)

func TestSRVRecordsReplaceTheEndpoints(t *testing.T) {
	var stuck chan struct{}
	lookup := func(service, domain, name string) (*srv.SRVClients, error) {
		switch service + " " + domain + " " + name {
		case "etcd-client both.test ":
			return &srv.SRVClients{Endpoints: []string{"https://a:1", "http://b:1"}}, nil
		case "etcd-client both.test plain":
			return &srv.SRVClients{Endpoints: []string{"http://b:1"}}, nil
		case "etcd-client stuck.test ":
			<-stuck
		}
		return nil, errors.New("no such host")
	}
	for _, tt := range []struct {
		args, endpoints, err string
		warnings             []string
	}{
		{"", "given:1", "", nil},
		{"-d both.test", "https://a:1 http://b:1", "", nil},
		{"-d both.test --insecure-discovery=false", "https://a:1", "", nil},
		{"-d both.test --discovery-srv-name=plain", "http://b:1", "", nil},
		{"-d both.test --discovery-srv-name=plain --insecure-discovery=false", "given:1", "", []string{"found no endpoint"}},
		{"-d none.test", "given:1", "no such host", nil},
		{"-d stuck.test", "given:1", "no answer in 7s", nil},
		{"-d root:hunter", "given:1", "takes a domain", nil},
	} {
		etcdtest.OnFakeClock(t, func(t *testing.T) {
			stuck = make(chan struct{})
			defer close(stuck)
			s, err := parseSettings(strings.Fields(tt.args), environment("ETCDCTL_ENDPOINTS=given:1"))
			if err != nil {
				t.Fatal(err)
			}
			err = s.discover(lookup)
			if (err == nil) != (tt.err == "") || err != nil && !strings.Contains(err.Error(), tt.err) ||
				!slices.Equal(s.endpoints, strings.Fields(tt.endpoints)) {
				t.Errorf("%s: got %q, %v", tt.args, s.endpoints, err)
			}
			checkWarnings(t, tt.args, s, tt.warnings...)
		})
	}
}
