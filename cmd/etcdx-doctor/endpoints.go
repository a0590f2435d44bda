package main

import (
	"errors"
	"net/url"
	"strings"

	"github.com/etcdx/etcdx/internal/cause"
)

// splitEndpoints reads a list as people write it. Whether an entry makes sense
// is for the address stage to say.
func splitEndpoints(list string) ([]string, error) {
	var endpoints []string
	for entry := range strings.SplitSeq(list, ",") {
		words := strings.Fields(entry)
		if cause.IsSocket(tidy(entry)) { // a path may hold blanks
			words = []string{entry}
		}
		for _, word := range words {
			endpoint := tidy(word)
			if hasStrayLogin(endpoint) {
				return nil, errors.New("has an @ outside a well-formed URL: give the login with --user")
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

// tidy drops blanks, quotes and trailing slashes, and puts the scheme in lower
// case.
func tidy(endpoint string) string {
	endpoint = strings.Trim(strings.TrimSpace(endpoint), `"'`)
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

// canonical returns one spelling for all ways to write an endpoint. One that has
// no scheme gets defaultScheme.
func canonical(endpoint, defaultScheme string) string {
	endpoint = tidy(endpoint)
	if cause.IsSocket(endpoint) {
		return strings.Replace(endpoint, "://", ":", 1)
	}
	if !strings.Contains(endpoint, "://") {
		endpoint = defaultScheme + "://" + endpoint
	}
	if u, err := url.Parse(endpoint); err == nil {
		return u.Scheme + "://" + strings.ToLower(u.Host)
	}
	return endpoint
}

// shown returns endpoint as a report names it.
func shown(endpoint string) string {
	return cause.Escape(cause.Redact(endpoint, endpoint))
}
