// Package etcdconfig builds a clientv3.Config from etcdctl's variables, and from TLS files
// that are replaced while the program runs.
//
// The config suits etcdx.New and clientv3.New alike. Append to its DialOptions, and do
// not replace them: one of them follows the CA file.
package etcdconfig

import (
	"fmt"
	"maps"
	"net"
	"net/url"
	"os"
	"slices"
	"strings"

	"go.etcd.io/etcd/client/pkg/v3/srv"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdx/etcdx/internal/cause"
	"github.com/etcdx/etcdx/internal/etcdctl"
)

// FromEnv returns the config that etcdctl would use. It reads these variables, each
// with ETCDCTL_ before its name, and ignores all others. An empty one counts as unset.
//
//	ENDPOINTS                  127.0.0.1:2379 by default
//	DISCOVERY_SRV              a domain whose SRV records replace the endpoints
//	DISCOVERY_SRV_NAME         a suffix for the SRV service
//	INSECURE_DISCOVERY         if false, only https records count, and certificates must name the domain
//	CACERT, CERT, KEY          files, which are read as by [TLSFiles.Apply]
//	INSECURE_TRANSPORT         if false, TLS is on even without those files
//	INSECURE_SKIP_TLS_VERIFY   if true, any server certificate is accepted
//	USER, PASSWORD             with no PASSWORD, USER is name:password
//	AUTH_JWT_TOKEN             in place of those two
//	DIAL_TIMEOUT               2s by default
//	KEEPALIVE_TIME             2s by default, which gRPC raises to 10s
//	KEEPALIVE_TIMEOUT          6s by default
//	MAX_REQUEST_BYTES, MAX_RECV_BYTES
//
// Blanks and quotes around a value are dropped, except around a password. A value that
// cannot be parsed, or a file that cannot be used, is an error, where etcdctl may go on
// without it. The error names the variable, and holds no password.
//
// Under plain clientv3, the warning of files that have gone bad is written to clientv3's
// default log, and not to a Logger that is set afterwards.
//
// FromEnv connects to no member, but may wait for the SRV records for the dial
// timeout and 5 s more.
func FromEnv() (clientv3.Config, error) {
	cfg, err := fromEnv(etcdctl.ParseEnv(os.Environ()), srv.GetClient)
	return cfg, forUser(err)
}

func fromEnv(env etcdctl.Env, lookup etcdctl.SRVLookup) (clientv3.Config, error) {
	s, err := parse(env)
	if err != nil {
		return clientv3.Config{}, err
	}
	files, err := whole(s.ReadFiles())
	if err != nil {
		return clientv3.Config{}, err
	}
	limit := max(s.DialTimeout+etcdctl.DefaultCommandTimeout, s.DialTimeout, etcdctl.DefaultCommandTimeout) // the sum may overflow
	found, err := s.Discover(lookup, limit)
	if err != nil {
		return clientv3.Config{}, err
	}
	if len(found) > 0 {
		s.Endpoints = found
	}
	return s.Config(files), nil
}

// parse also refuses the endpoints and passwords that the doctor tries, and then explains.
func parse(env etcdctl.Env) (*etcdctl.Settings, error) {
	s := etcdctl.Defaults()
	setters := s.Setters()
	for _, flag := range slices.Sorted(maps.Keys(setters)) {
		if err := env.Set(flag, setters[flag]); err != nil {
			return nil, err
		}
	}
	passwordFlag := "password"
	if s.Password == "" {
		passwordFlag = "user"
	}
	if err := s.Complete(); err != nil {
		return nil, err
	}
	if i := slices.IndexFunc(s.Endpoints, isMalformed); i >= 0 {
		return nil, fmt.Errorf("entry %d of ETCDCTL_ENDPOINTS is not host:port or an http, https, unix or unixs URL: write the list as host:2379,host:2379", i+1)
	}
	// The account may have been made with the same slip, so dropping these would be a guess.
	if strings.ContainsAny(s.Password, "\r\n\ufeff") {
		return nil, fmt.Errorf("the password in %s holds a line break or a byte-order mark, as from a file: remove it", etcdctl.Variable(passwordFlag))
	}
	return &s, nil
}

// isMalformed lets a bare name pass, since the program's own dialer may give it a meaning.
func isMalformed(endpoint string) bool {
	if cause.IsSocket(endpoint) {
		return false
	}
	if strings.Contains(endpoint, "://") {
		u, err := url.Parse(endpoint)
		if err != nil || !slices.Contains([]string{"http", "https"}, u.Scheme) {
			return true
		}
		return u.Host == ""
	}
	if strings.ContainsAny(endpoint, "#=;") { // a comment, a second variable or another separator
		return true
	}
	_, _, err := net.SplitHostPort(endpoint)
	return err != nil && strings.ContainsAny(endpoint, ":[]")
}

// forUser names the package in err, and makes its text safe to print.
func forUser(err error) error {
	if err == nil {
		return nil
	}
	return cause.Reword(err, "etcdconfig: "+cause.Escape(err.Error()))
}
