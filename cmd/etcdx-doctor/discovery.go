package main

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"go.etcd.io/etcd/client/pkg/v3/srv"
)

// A srvLookup is srv.GetClient, or a test's stand-in for it.
type srvLookup func(service, domain, serviceName string) (*srv.SRVClients, error)

// discover replaces the endpoints with those in the SRV records of the domain
// that --discovery-srv names, if it names one.
func (s *settings) discover(lookup srvLookup) error {
	if s.srvDomain == "" {
		return nil
	}
	// A slip may have put a login here, and the resolver's error would repeat it.
	if strings.ContainsAny(s.srvDomain, ":@") {
		return errors.New("--discovery-srv takes a domain, such as example.com")
	}
	found, err := lookupWithin(s.totalTimeout(), lookup, s.srvDomain, s.srvName)
	if err != nil {
		return fmt.Errorf("cannot look up the SRV records for --discovery-srv: %w", err)
	}
	if !s.insecureDiscovery {
		found = slices.DeleteFunc(found, func(endpoint string) bool { return strings.HasPrefix(endpoint, "http://") })
	}
	if len(found) == 0 {
		s.warn("--discovery-srv found no endpoint that may be used, so --endpoints applies",
			"with --insecure-discovery=false, only _etcd-client-ssl records count")
		return nil
	}
	s.endpoints = found
	return nil
}

// lookupWithin adds the time limit that srv.GetClient lacks.
func lookupWithin(limit time.Duration, lookup srvLookup, domain, name string) ([]string, error) {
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
func (s *settings) serverName() string {
	if s.insecureDiscovery {
		return ""
	}
	return s.srvDomain
}
