package main

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
)

func TestClusterComparesAddressesAndNotSpellings(t *testing.T) {
	members := []*pb.Member{
		{Name: "a", ClientURLs: []string{"https://a:1", "unix://a.sock"}},
		{Name: "b\x1b", ClientURLs: []string{"https://B:1/", "https://u:hunter@c:1", "https://c:1", " "}},
		{ID: 0xd},
	}
	s := compare([]string{"a:1", "https://b:1", "unix:a.sock", "proxy:1"}, true, members)

	var got []string
	for _, w := range s.warnings {
		got = append(got, w.Endpoint+" | "+w.Cause)
	}
	want := []string{
		`https://u:xxxxx@c:1 | member b\x1b advertises this URL, which is not among those given`,
		" | member d advertises no client URL",
		"proxy:1 | no member advertises this endpoint",
	}
	if !slices.Equal(got, want) || len(s.further) != 1 || s.incomplete {
		t.Errorf("further %q, incomplete %v, warnings:\n%s", s.further, s.incomplete, strings.Join(got, "\n"))
	}
}

func TestClusterTellsSchemesApart(t *testing.T) {
	s := compare([]string{"a:1"}, false, []*pb.Member{{ClientURLs: []string{"https://a:1"}}})
	if !slices.Equal(s.further, []string{"https://a:1"}) || len(s.warnings) != 2 {
		t.Errorf("got %+v", s)
	}
}

func TestAServerCannotAskForEndlessChecks(t *testing.T) {
	greedy := new(pb.Member)
	for i := range 10 * maxFurther {
		greedy.ClientURLs = append(greedy.ClientURLs, fmt.Sprintf("http://a:%d", i))
	}
	if s := compare([]string{"a:1"}, false, []*pb.Member{greedy}); len(s.further) != maxFurther || !s.incomplete {
		t.Errorf("%d further endpoints, incomplete %v", len(s.further), s.incomplete)
	}
}
