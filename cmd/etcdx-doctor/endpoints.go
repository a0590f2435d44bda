package main

import (
	"net/url"
	"strings"

	"github.com/etcdx/etcdx/internal/cause"
	"github.com/etcdx/etcdx/internal/etcdctl"
)

// canonical returns one spelling for all ways to write an endpoint. One that has
// no scheme gets defaultScheme.
func canonical(endpoint, defaultScheme string) string {
	endpoint = etcdctl.TidyEndpoint(endpoint)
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
