package main

// This file says what each of etcdctl's global flags means here.

import (
	"errors"
	"fmt"
	"strconv"
	"strings"
	"time"

	"github.com/etcdx/etcdx"
	"github.com/etcdx/etcdx/internal/cause"
)

const usage = `Usage: etcdx-doctor [flags]

Checks etcd endpoints, and says what is wrong with each. It writes no key.

      --endpoints LIST             comma-separated (default 127.0.0.1:2379)
      --cluster                    also check the URLs that members advertise
  -d, --discovery-srv DOMAIN       take the endpoints from its SRV records
      --discovery-srv-name NAME    the suffix of the SRV service
      --insecure-discovery=false   only https records, verified against DOMAIN
      --cacert FILE                CA certificates to trust, in PEM
      --cert FILE                  client certificate, in PEM
      --key FILE                   its private key, in PEM
      --insecure-transport=false   use TLS even without those files
      --insecure-skip-tls-verify   accept any server certificate
      --user NAME[:PASSWORD]       the login
      --password PASSWORD          the password; --user is then only the name
      --auth-jwt-token TOKEN       a token, in place of the user and password
      --dial-timeout DURATION      time to connect (default 2s)
      --command-timeout DURATION   time to answer once connected (default 5s)
  -w, --write-out FORMAT           simple or json (default simple)
  -h, --help                       show this text

etcdctl's other global flags are accepted too: --keepalive-time,
--keepalive-timeout, --max-request-bytes and --max-recv-bytes go into the
client's config, and --debug and --hex have no effect.

Each flag but --cluster and --help has etcdctl's variable, which it overrides:
ETCDCTL_ENDPOINTS, ETCDCTL_DIAL_TIMEOUT and so on.

Exit status: 0 if all endpoints are healthy, 1 if any is not, 2 if the call or
one of its files is wrong.
`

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

func (s *settings) options() []option {
	return []option{
		{name: "endpoints", set: s.addEndpoints},
		stringOption("discovery-srv", &s.srvDomain),
		stringOption("discovery-srv-name", &s.srvName),
		boolOption("insecure-discovery", &s.insecureDiscovery),
		{name: "cacert", set: s.cacert.set},
		{name: "cert", set: s.cert.set},
		{name: "key", set: s.key.set},
		boolOption("insecure-transport", &s.insecureTransport),
		boolOption("insecure-skip-tls-verify", &s.skipVerify),
		stringOption("user", &s.user),
		stringOption("password", &s.password),
		stringOption("auth-jwt-token", &s.token),
		durationOption("dial-timeout", &s.dialTimeout),
		{name: "command-timeout", set: s.setCommandTimeout},
		durationOption("keepalive-time", &s.keepAliveTime),
		durationOption("keepalive-timeout", &s.keepAliveTimeout),
		bytesOption("max-request-bytes", &s.maxSendBytes),
		bytesOption("max-recv-bytes", &s.maxRecvBytes),
		{name: "write-out", set: s.setFormat},
		boolOption("debug", new(bool)), // gRPC's log would show passwords and unescaped text
		boolOption("hex", new(bool)),   // a report has no keys or values
		boolOption("cluster", &s.cluster).withoutVariable(),
		boolOption("help", &s.help).withoutVariable(),
	}
}

var shorthands = map[string]string{"-d": "discovery-srv", "-w": "write-out", "-h": "help"}

func parseSettings(args []string, lookupEnv func(string) (string, bool)) (settings, error) {
	s := defaultSettings()
	options := s.options()
	given, err := applyFlags(options, args)
	if err != nil || s.help {
		return s, err
	}
	if err := s.applyVariables(options, given, lookupEnv); err != nil {
		return s, err
	}
	if s.endpoints == nil {
		s.endpoints = []string{"127.0.0.1:2379"}
	}
	if s.dialTimeout <= 0 { // in etcdctl, only the command's timeout then limits dialing
		s.dialTimeout = s.commandTimeout
	}
	err = s.splitLogin()
	return s, err
}

// applyVariables sets the options that were not given as flags.
func (s *settings) applyVariables(options []option, given map[string]bool, lookupEnv func(string) (string, bool)) error {
	for _, o := range options {
		variable := "ETCDCTL_" + strings.ToUpper(strings.ReplaceAll(o.name, "-", "_"))
		switch value, isSet := lookupEnv(variable); {
		case !isSet || o.flagOnly:
		case given[o.name]:
			s.warn(fmt.Sprintf("--%s overrides %s here, but etcdctl would refuse to have both", o.name, variable),
				"unset the variable, or drop the flag")
		case value != "":
			err := o.set(value, variable)
			if err != nil && o.zero != "" {
				s.warn(err.Error(), "until it is corrected it counts as "+o.zero+", as it does in etcdctl")
				err = o.set(o.zero, variable)
			}
			if err != nil {
				return err
			}
		}
	}
	return nil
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

func (s *settings) setCommandTimeout(value, origin string) (err error) {
	if s.commandTimeout, err = time.ParseDuration(value); err != nil || s.commandTimeout <= 0 {
		return fmt.Errorf("%s must be a time above zero with its unit, such as 2s or 500ms", origin)
	}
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

func stringOption(name string, p *string) option {
	return option{name: name, set: func(value, _ string) error {
		*p = value
		return nil
	}}
}

func boolOption(name string, p *bool) option {
	return option{name: name, isSwitch: true, zero: "false", set: setter(p, strconv.ParseBool, "true or false")}
}

func durationOption(name string, p *time.Duration) option {
	return option{name: name, zero: "0", set: setter(p, time.ParseDuration, "a time with its unit, such as 2s or 500ms")}
}

func bytesOption(name string, p *int) option {
	parse := func(value string) (int, error) {
		n, err := strconv.ParseInt(value, 0, 0)
		return int(n), err
	}
	return option{name: name, zero: "0", set: setter(p, parse, "a number of bytes")}
}

// setter drops parse's own error, which would repeat the value.
func setter[T bool | int | time.Duration](p *T, parse func(string) (T, error), want string) func(value, origin string) error {
	return func(value, origin string) (err error) {
		if *p, err = parse(value); err != nil {
			return fmt.Errorf("%s must be %s", origin, want)
		}
		return nil
	}
}
