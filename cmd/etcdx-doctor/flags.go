package main

// This file reads the command line as etcdctl's parser does. The flag package
// does not know -wjson, and its errors repeat what they reject. Those here never
// do, since a slip can put a password anywhere.

import (
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"
)

const usage = `Usage: etcdx-doctor [flags]

Checks etcd endpoints, and says what is wrong with each. It writes no key.

      --endpoints LIST            comma-separated (default 127.0.0.1:2379)
      --cluster                   also check the URLs that members advertise
      --cacert FILE               CA certificates to trust, in PEM
      --cert FILE                 client certificate, in PEM
      --key FILE                  its private key, in PEM
      --insecure-skip-tls-verify  accept any server certificate
      --user NAME[:PASSWORD]      the login
      --password PASSWORD         the password; --user is then only the name
      --dial-timeout DURATION     time to connect (default 2s)
      --command-timeout DURATION  time to answer once connected (default 5s)
  -w, --write-out FORMAT          simple or json (default simple)
  -h, --help                      show this text

Each flag but --cluster and --help has etcdctl's variable, which it outranks:
ETCDCTL_ENDPOINTS, ETCDCTL_DIAL_TIMEOUT and so on.

Exit status: 0 if all endpoints are healthy, 1 if any is not, 2 if the call or
one of its files is wrong.
`

// settings is what the command line and the environment ask for.
type settings struct {
	endpoints         []string
	cacert, cert, key file
	skipVerify        bool
	user, password    string

	dialTimeout, commandTimeout time.Duration
	cluster, json, help         bool
}

// round is the time to connect to the endpoints and ask them something.
func (s *settings) round() time.Duration {
	return max(s.dialTimeout+s.commandTimeout, s.dialTimeout) // the sum may overflow
}

// An option is a flag and its variable.
type option struct {
	name     string
	isSwitch bool // it needs no value
	flagOnly bool
	// set takes a value, which came from the flag or variable named by origin.
	set func(value, origin string) error
}

func (s *settings) options() []option {
	return []option{
		{name: "endpoints", set: s.addEndpoints},
		{name: "cacert", set: s.cacert.set},
		{name: "cert", set: s.cert.set},
		{name: "key", set: s.key.set},
		{name: "user", set: setString(&s.user)},
		{name: "password", set: setString(&s.password)},
		{name: "dial-timeout", set: setDuration(&s.dialTimeout)},
		{name: "command-timeout", set: setDuration(&s.commandTimeout)},
		{name: "write-out", set: s.setFormat},
		{name: "insecure-skip-tls-verify", isSwitch: true, set: setBool(&s.skipVerify)},
		{name: "cluster", isSwitch: true, flagOnly: true, set: setBool(&s.cluster)},
		{name: "help", isSwitch: true, flagOnly: true, set: setBool(&s.help)},
	}
}

var shorthands = map[string]string{"-w": "write-out", "-h": "help"}

func parseSettings(args []string, getenv func(string) string) (settings, error) {
	s := settings{dialTimeout: 2 * time.Second, commandTimeout: 5 * time.Second}
	options := s.options()
	given, err := applyFlags(options, args)
	if err != nil || s.help {
		return s, err
	}
	for _, o := range options {
		variable := "ETCDCTL_" + strings.ToUpper(strings.ReplaceAll(o.name, "-", "_"))
		if value := getenv(variable); value != "" && !o.flagOnly && !given[o.name] {
			if err := o.set(value, variable); err != nil {
				return s, err
			}
		}
	}
	if s.endpoints == nil {
		s.endpoints = []string{"127.0.0.1:2379"}
	}
	err = s.splitLogin()
	return s, err
}

// applyFlags sets the options in args, and returns their names.
func applyFlags(options []option, args []string) (map[string]bool, error) {
	given := make(map[string]bool)
	for i := 0; i < len(args); i++ {
		if args[i] == "--" && i == len(args)-1 {
			break
		}
		name, value, hasValue := splitFlag(args[i])
		at := slices.IndexFunc(options, func(o option) bool { return o.name == name })
		if at < 0 {
			return nil, unknownArgument(args[i], i+1)
		}
		o := options[at]
		switch {
		case hasValue:
		case o.isSwitch:
			value = "true"
		// After an unset shell variable, the next flag would pass for the value.
		case i+1 == len(args), strings.HasPrefix(args[i+1], "--") && name != "password":
			return nil, fmt.Errorf("--%s needs a value", name)
		default:
			i++
			value = args[i]
		}
		if err := o.set(value, "--"+name); err != nil {
			return nil, err
		}
		given[name] = true
	}
	return given, nil
}

// splitFlag takes apart --name, --name=value, -w, -w=value and -wvalue. The name
// is empty for anything else.
func splitFlag(arg string) (name, value string, hasValue bool) {
	if long, ok := strings.CutPrefix(arg, "--"); ok {
		return strings.Cut(long, "=")
	}
	if len(arg) < 2 {
		return "", "", false
	}
	return shorthands[arg[:2]], strings.TrimPrefix(arg[2:], "="), len(arg) > 2
}

var flagName = regexp.MustCompile(`^(--[a-z][a-z-]*)(=|$)`)

func unknownArgument(arg string, position int) error {
	if m := flagName.FindStringSubmatch(arg); m != nil && !strings.HasPrefix(arg, "--password") {
		return fmt.Errorf("unknown flag %s", m[1])
	}
	return fmt.Errorf("argument %d is not a known flag; flags look like --endpoints=host:2379", position)
}

// splitLogin follows etcdctl: the user is split at its first colon, unless there
// is a password already. Where etcdctl would prompt, it fails.
func (s *settings) splitLogin() error {
	if s.user == "" {
		s.password = ""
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
	s.endpoints = append(s.endpoints, endpoints...)
	return nil
}

func (s *settings) setFormat(value, origin string) error {
	if value != "simple" && value != "json" {
		return fmt.Errorf("%s must be simple or json", origin)
	}
	s.json = value == "json"
	return nil
}

func setString(p *string) func(value, origin string) error {
	return func(value, _ string) error {
		*p = value
		return nil
	}
}

func setBool(p *bool) func(value, origin string) error {
	return func(value, origin string) (err error) {
		if *p, err = strconv.ParseBool(value); err != nil {
			return fmt.Errorf("%s must be true or false", origin)
		}
		return nil
	}
}

func setDuration(p *time.Duration) func(value, origin string) error {
	return func(value, origin string) (err error) {
		if *p, err = time.ParseDuration(value); err != nil || *p <= 0 {
			return fmt.Errorf("%s must be a time above zero with its unit, such as 2s or 500ms", origin)
		}
		return nil
	}
}
