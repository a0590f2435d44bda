package main

// This file holds what the doctor adds to etcdctl's settings: its own flags, and warnings.

import (
	"fmt"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"

	"github.com/etcdx/etcdx"
	"github.com/etcdx/etcdx/internal/cause"
	"github.com/etcdx/etcdx/internal/etcdctl"
)

// settings is what the command line and the environment ask for.
type settings struct {
	etcdctl.Settings
	commandTimeout      time.Duration
	cluster, json, help bool

	// warnings are about input that works here, and that etcdctl would refuse or
	// misread.
	warnings []etcdx.Warning
}

func defaultSettings() settings {
	s := settings{Settings: etcdctl.Defaults(), commandTimeout: etcdctl.DefaultCommandTimeout}
	// A ping that failed would close the connection, and hide which request went unanswered.
	s.KeepAliveTime, s.KeepAliveTimeout = 0, 0
	return s
}

// allSetters returns the setter of each of the doctor's flags.
func (s *settings) allSetters() map[string]etcdctl.Setter {
	setters := s.Setters()
	setters["endpoints"] = s.addEndpoints
	setters["command-timeout"] = s.setCommandTimeout
	setters["write-out"] = s.setFormat
	setters["cluster"] = etcdctl.Bool(&s.cluster)
	setters["help"] = etcdctl.Bool(&s.help)
	setters["debug"] = etcdctl.Bool(new(bool))
	setters["hex"] = etcdctl.Bool(new(bool))
	return setters
}

// totalTimeout is the time to connect to the endpoints and ask them something.
func (s *settings) totalTimeout() time.Duration {
	return max(s.DialTimeout+s.commandTimeout, s.DialTimeout) // the sum may overflow
}

func (s *settings) warn(why, hint string) {
	s.warnings = append(s.warnings, etcdx.Warning{Cause: cause.Escape(why), Hint: hint})
}

// complete fills in what depends on other settings, once all are read.
func (s *settings) complete() error {
	if s.DialTimeout <= 0 { // in etcdctl, only the command's timeout then limits dialing
		s.DialTimeout = s.commandTimeout
	}
	return s.Complete()
}

// config reads the files and the SRV records that s names.
func (s *settings) config(lookup etcdctl.SRVLookup) (clientv3.Config, error) {
	files, err := s.ReadFiles()
	if err != nil {
		return clientv3.Config{}, err
	}
	s.compareFiles(files)
	found, err := s.Discover(lookup, s.totalTimeout())
	switch {
	case err != nil:
		return clientv3.Config{}, err
	case len(found) > 0:
		s.Endpoints = found
	case s.Domain != "":
		s.warn("--discovery-srv found no endpoint that may be used, so --endpoints applies",
			"with --insecure-discovery=false, only _etcd-client-ssl records count")
	}
	cfg := s.Config(files)
	cfg.Logger = zap.NewNop()
	return cfg, nil
}

func (s *settings) addEndpoints(list, origin string) error {
	before := len(s.Endpoints)
	if err := s.AddEndpoints(list, origin); err != nil {
		return err
	}
	if !etcdctlReads(list, s.Endpoints[before:]) {
		s.warn(origin+" was read here, but etcdctl would refuse it or miss some of it",
			"write it as host:port,host:port on one line, with no blanks, quotes, empty entry or slash after a port")
	}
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
