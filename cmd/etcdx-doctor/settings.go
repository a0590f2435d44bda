package main

// This file says what each of etcdctl's global flags means here.

import (
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/etcdx/etcdx"
	"github.com/etcdx/etcdx/internal/cause"
)

const defaultEndpoint = "127.0.0.1:2379"

// settings is what the command line and the environment ask for.
type settings struct {
	endpoints          []string
	srvDomain, srvName string
	insecureDiscovery  bool

	cacert, cert, key             file
	insecureTransport, skipVerify bool
	user, password, token         string

	dialTimeout, commandTimeout     time.Duration
	keepAliveTime, keepAliveTimeout time.Duration
	maxSendBytes, maxRecvBytes      int
	cluster, json, help             bool

	// warnings are about input that works here, and that etcdctl would refuse or
	// misread.
	warnings []etcdx.Warning
}

func defaultSettings() settings {
	return settings{insecureDiscovery: true, insecureTransport: true, dialTimeout: 2 * time.Second, commandTimeout: 5 * time.Second}
}

// totalTimeout is the time to connect to the endpoints and ask them something.
func (s *settings) totalTimeout() time.Duration {
	return max(s.dialTimeout+s.commandTimeout, s.dialTimeout) // the sum may overflow
}

func (s *settings) warn(why, hint string) {
	s.warnings = append(s.warnings, etcdx.Warning{Cause: cause.Escape(why), Hint: hint})
}

// complete fills in what depends on other settings, once all are read.
func (s *settings) complete() error {
	if s.endpoints == nil {
		s.endpoints = []string{defaultEndpoint}
	}
	if s.dialTimeout <= 0 { // in etcdctl, only the command's timeout then limits dialing
		s.dialTimeout = s.commandTimeout
	}
	return s.splitLogin()
}

// splitLogin follows etcdctl: a token replaces the user, and the user is split at
// its first colon unless there is a password already. Where etcdctl would prompt,
// it fails.
func (s *settings) splitLogin() error {
	if s.user == "" || s.token != "" {
		s.user, s.password = "", ""
		return nil
	}
	if s.password == "" {
		s.user, s.password, _ = strings.Cut(s.user, ":")
	}
	switch {
	case s.user == "":
		return errors.New("the user has no name before the colon")
	case s.password == "":
		return errors.New("the user has no password: give --user=name:password, --password or ETCDCTL_PASSWORD")
	default:
		return nil
	}
}

func (s *settings) addEndpoints(list, origin string) error {
	endpoints, err := splitEndpoints(list)
	if err != nil {
		return fmt.Errorf("%s %w", origin, err)
	}
	if !etcdctlReads(list, endpoints) {
		s.warn(origin+" was read here, but etcdctl would refuse it or miss some of it",
			"write it as host:port,host:port on one line, with no blanks, quotes, empty entry or slash after a port")
	}
	s.endpoints = append(s.endpoints, endpoints...)
	return nil
}

func (s *settings) setDomain(domain string) error {
	s.srvDomain = strings.TrimPrefix(domain, "=") // which is how pflag reads an empty -d=
	return nil
}

func (s *settings) setCommandTimeout(value, origin string) error {
	timeout, err := time.ParseDuration(value)
	if err != nil || timeout <= 0 {
		return fmt.Errorf("%s must be a time above zero with its unit, such as 2s or 500ms", origin)
	}
	s.commandTimeout = timeout
	return nil
}

// setFormat takes all of etcdctl's formats, since a shell may have one set for
// good. The doctor's text is a table already, and it has no other form but JSON.
func (s *settings) setFormat(value, origin string) error {
	switch value {
	case "simple", "table", "fields", "protobuf", "json":
		s.json = value == "json"
		return nil
	default:
		return fmt.Errorf("%s must be simple or json", origin)
	}
}
