package etcdctl

import (
	"fmt"
	"slices"
	"strings"
	"time"

	"go.etcd.io/etcd/client/pkg/v3/srv"
)

// An SRVLookup is srv.GetClient, or a test's stand-in for it.
type SRVLookup func(service, domain, serviceName string) (*srv.SRVClients, error)

// Discover returns the endpoints in the SRV records of s.Domain that may be used. If
// there are none, or there is no domain, etcdctl keeps s.Endpoints.
func (s *Settings) Discover(lookup SRVLookup, limit time.Duration) ([]string, error) {
	if s.Domain == "" {
		return nil, nil
	}
	// A slip may have put a login here, and the resolver's error would repeat it.
	if strings.ContainsAny(s.Domain, ":@") {
		return nil, fmt.Errorf("%s takes a domain, such as example.com", s.domainOrigin)
	}
	found, err := lookupWithin(limit, lookup, s.Domain, s.SRVName)
	if err != nil {
		return nil, fmt.Errorf("cannot look up the SRV records for %s: %w", s.domainOrigin, err)
	}
	if !s.InsecureDiscovery {
		found = slices.DeleteFunc(found, func(endpoint string) bool { return strings.HasPrefix(endpoint, "http://") })
	}
	return found, nil
}

// lookupWithin adds the time limit that srv.GetClient lacks.
func lookupWithin(limit time.Duration, lookup SRVLookup, domain, name string) ([]string, error) {
	var found *srv.SRVClients
	done := make(chan error, 1)
	go func() {
		var err error
		found, err = lookup("etcd-client", domain, name)
		done <- err
	}()
	select {
	case err := <-done:
		if err != nil {
			return nil, err
		}
		return found.Endpoints, nil
	case <-time.After(limit):
		return nil, fmt.Errorf("no answer in %v", limit)
	}
}

// serverName is the name that server certificates must hold in place of each
// endpoint's own, if any. It is what protects against forged SRV records.
func (s *Settings) serverName() string {
	if s.InsecureDiscovery {
		return ""
	}
	return s.Domain
}
