// Package etcdctl is the one reader of etcdctl's connection settings. etcdconfig gives it
// variables, and the doctor flags as well.
//
// A caller starts from Defaults and passes each value to its setter. It then calls
// Complete, ReadFiles, Discover and Config, in that order.
package etcdctl

import (
	"crypto/tls"
	"fmt"
	"strings"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"

	"github.com/etcdx/etcdx/internal/compat"
	"github.com/etcdx/etcdx/internal/tlsfiles"
)

// These defaults are etcdctl's.
const (
	DefaultEndpoint       = "127.0.0.1:2379"
	DefaultCommandTimeout = 5 * time.Second
)

// Settings are those of etcdctl's global flags that shape a client's config.
type Settings struct {
	Endpoints         []string
	Domain, SRVName   string
	InsecureDiscovery bool

	CA, Cert, Key                 tlsfiles.File
	InsecureTransport, SkipVerify bool
	User, Password, Token         string

	DialTimeout                     time.Duration
	KeepAliveTime, KeepAliveTimeout time.Duration
	MaxSendBytes, MaxRecvBytes      int

	// The flags or variables that gave Domain and User, for errors.
	domainOrigin, userOrigin string
}

// Defaults returns what etcdctl uses if nothing is set. Complete adds the endpoint.
func Defaults() Settings {
	return Settings{
		InsecureDiscovery: true, InsecureTransport: true,
		DialTimeout: 2 * time.Second, KeepAliveTime: 2 * time.Second, KeepAliveTimeout: 6 * time.Second,
	}
}

// Setters returns a setter for each of s's fields, by the name of etcdctl's flag.
func (s *Settings) Setters() map[string]Setter {
	return map[string]Setter{
		"endpoints":                s.AddEndpoints,
		"discovery-srv":            s.setDomain,
		"discovery-srv-name":       text(&s.SRVName),
		"insecure-discovery":       Bool(&s.InsecureDiscovery),
		"cacert":                   file(&s.CA),
		"cert":                     file(&s.Cert),
		"key":                      file(&s.Key),
		"insecure-transport":       Bool(&s.InsecureTransport),
		"insecure-skip-tls-verify": Bool(&s.SkipVerify),
		"user":                     s.setUser,
		"password":                 text(&s.Password),
		"auth-jwt-token":           text(&s.Token),
		"dial-timeout":             duration(&s.DialTimeout),
		"keepalive-time":           duration(&s.KeepAliveTime),
		"keepalive-timeout":        duration(&s.KeepAliveTimeout),
		"max-request-bytes":        size(&s.MaxSendBytes),
		"max-recv-bytes":           size(&s.MaxRecvBytes),
	}
}

// AddEndpoints is the setter of a list of endpoints.
func (s *Settings) AddEndpoints(list, origin string) error {
	endpoints, err := splitEndpoints(list)
	if err != nil {
		return fmt.Errorf("%s %w", origin, err)
	}
	s.Endpoints = append(s.Endpoints, endpoints...)
	return nil
}

func (s *Settings) setDomain(domain, origin string) error {
	s.Domain, s.domainOrigin = strings.TrimPrefix(domain, "="), origin // an empty -d= arrives as "="
	return nil
}

func (s *Settings) setUser(user, origin string) error {
	s.User, s.userOrigin = user, origin
	return nil
}

func file(target *tlsfiles.File) Setter {
	return func(path, origin string) error {
		if path == "" {
			return fmt.Errorf("%s is empty", origin)
		}
		*target = tlsfiles.File{Path: path, Origin: origin}
		return nil
	}
}

// nameLike returns a flag's own name if origin is a flag, and otherwise its variable's.
func nameLike(origin, flag string) string {
	if strings.HasPrefix(origin, "--") {
		return "--" + flag
	}
	return Variable(flag)
}

// Complete fills in what depends on other settings, once all are set.
//
// The login follows etcdctl: a token replaces the user, and the user is split at its
// first colon unless there is a password already. Where etcdctl would prompt, it fails.
func (s *Settings) Complete() error {
	if s.Endpoints == nil {
		s.Endpoints = []string{DefaultEndpoint}
	}
	if s.User == "" || s.Token != "" {
		s.User, s.Password = "", ""
		return nil
	}
	if s.Password == "" {
		s.User, s.Password, _ = strings.Cut(s.User, ":")
	}
	switch {
	case s.User == "":
		return fmt.Errorf("%s has no name before the colon", s.userOrigin)
	case s.Password == "":
		return fmt.Errorf("%s has no password: write it as name:password, or set %s", s.userOrigin, nameLike(s.userOrigin, "password"))
	default:
		return nil
	}
}

// ReadFiles returns what the TLS files hold. With none, the set is empty.
func (s *Settings) ReadFiles() (*tlsfiles.Set, error) {
	cert, key := s.Cert, s.Key
	if !key.Given() {
		key.Origin = nameLike(cert.Origin, "key")
	} else if !cert.Given() {
		cert.Origin = nameLike(key.Origin, "cert")
	}
	return tlsfiles.Read(s.CA, cert, key)
}

// Config returns the client's config. As in etcdctl it has no TLS unless a setting asks
// for that, and an endpoint with no scheme then stays plain.
func (s *Settings) Config(files *tlsfiles.Set) clientv3.Config {
	cfg := clientv3.Config{
		Endpoints:            s.Endpoints,
		Username:             s.User,
		Password:             s.Password,
		DialTimeout:          s.DialTimeout,
		DialKeepAliveTime:    s.KeepAliveTime,
		DialKeepAliveTimeout: s.KeepAliveTimeout,
		MaxCallSendMsgSize:   s.MaxSendBytes,
		MaxCallRecvMsgSize:   s.MaxRecvBytes,
	}
	compat.SetToken(&cfg, s.Token)
	name := s.serverName()
	if s.SkipVerify || !s.InsecureTransport || name != "" {
		cfg.TLS = &tls.Config{InsecureSkipVerify: s.SkipVerify, ServerName: name}
	}
	if name != "" {
		// Workaround: newer gRPC releases put each endpoint's own name before ServerName.
		cfg.DialOptions = append(cfg.DialOptions, grpc.WithAuthority(name))
	}
	files.Apply(&cfg)
	return cfg
}
