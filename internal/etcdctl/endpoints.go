package etcdctl

import (
	"errors"
	"net/url"
	"strings"

	"github.com/etcdx/etcdx/internal/cause"
)

// splitEndpoints reads a list as people write it. It does not judge whether an
// entry can be dialed.
func splitEndpoints(list string) ([]string, error) {
	var endpoints []string
	for entry := range strings.SplitSeq(list, ",") {
		words := strings.Fields(entry)
		if cause.IsSocket(TidyEndpoint(entry)) { // a path may hold blanks
			words = []string{entry}
		}
		for _, word := range words {
			endpoint := TidyEndpoint(word)
			if hasStrayLogin(endpoint) {
				return nil, errors.New("has an @ outside a well-formed URL: give the login with --user or ETCDCTL_USER")
			}
			if endpoint != "" {
				endpoints = append(endpoints, endpoint)
			}
		}
	}
	if len(endpoints) == 0 {
		return nil, errors.New("names no endpoint")
	}
	return endpoints, nil
}

// TidyEndpoint drops blanks, quotes and trailing slashes, and puts the scheme in lower
// case.
func TidyEndpoint(endpoint string) string {
	endpoint = strings.Trim(trimBlanks(endpoint), `"'`)
	scheme, rest, isURL := strings.Cut(endpoint, "://")
	if !isURL {
		return strings.TrimRight(endpoint, "/")
	}
	return strings.ToLower(scheme) + "://" + strings.TrimRight(rest, "/")
}

// hasStrayLogin reports whether endpoint may hold a password that cannot be told
// from the rest, as when a comma in it has cut the URL in two.
func hasStrayLogin(endpoint string) bool {
	if !strings.Contains(endpoint, "@") || cause.IsSocket(endpoint) {
		return false
	}
	u, err := url.Parse(endpoint)
	return err != nil || u.User == nil
}
