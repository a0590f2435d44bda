package etcdctl

import (
	"slices"
	"testing"
)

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
