package main

// This file reads etcdctl's global flags and their variables. pflag's errors
// repeat what they reject, and a slip can put a password anywhere, so none of
// them is passed on.

import (
	"cmp"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"

	"github.com/spf13/pflag"
)

const usageText = `Usage: etcdx-doctor [flags]

Checks etcd endpoints, and says what is wrong with each. It writes no key.

%s
Each flag but --cluster and --help has etcdctl's variable, which it overrides:
ETCDCTL_ENDPOINTS, ETCDCTL_DIAL_TIMEOUT and so on.

Exit status: 0 if all endpoints are healthy, 1 if any is not, 2 if the call or
one of its files is wrong.
`

func usage() string { return fmt.Sprintf(usageText, newParser().flags.FlagUsagesWrapped(pageWidth)) }

// A parser fills in settings.
type parser struct {
	settings
	flags *pflag.FlagSet
	// origin names the flag or variable whose value is being set.
	origin string
}

func newParser() *parser {
	f := pflag.NewFlagSet("etcdx-doctor", pflag.ContinueOnError)
	f.SortFlags = false
	f.SetInterspersed(false) // so that a stray argument's position is known
	p := &parser{settings: defaultSettings(), flags: f}
	withOrigin := func(set func(value, origin string) error) func(string) error {
		return func(value string) error { return set(value, p.origin) }
	}

	f.Func("endpoints", "a comma-separated `LIST` (default "+defaultEndpoint+")", withOrigin(p.addEndpoints))
	f.BoolVar(&p.cluster, "cluster", false, "also check the URLs that members advertise")
	f.FuncP("discovery-srv", "d", "take the endpoints from the SRV records of `DOMAIN`", p.setDomain)
	f.StringVar(&p.srvName, "discovery-srv-name", "", "the suffix `NAME` of the SRV service")
	f.BoolVar(&p.insecureDiscovery, "insecure-discovery", p.insecureDiscovery, "if false, take only https records, and verify them against the domain")
	f.Func("cacert", "a PEM `FILE` of the CAs to trust", withOrigin(p.cacert.set))
	f.Func("cert", "a PEM `FILE` of the client certificate", withOrigin(p.cert.set))
	f.Func("key", "a PEM `FILE` of its private key", withOrigin(p.key.set))
	f.BoolVar(&p.insecureTransport, "insecure-transport", p.insecureTransport, "if false, use TLS even without those files")
	f.BoolVar(&p.skipVerify, "insecure-skip-tls-verify", false, "accept any server certificate")
	f.StringVar(&p.user, "user", "", "the login, as `NAME[:PASSWORD]`")
	f.StringVar(&p.password, "password", "", "the `PASSWORD`; all of --user is then the name")
	f.StringVar(&p.token, "auth-jwt-token", "", "a `TOKEN`, in place of the user and password")
	f.DurationVar(&p.dialTimeout, "dial-timeout", p.dialTimeout, "the `TIME` to connect; 0 means the command timeout")
	f.Func("command-timeout", "the `TIME` to answer once connected (default "+p.commandTimeout.String()+")", withOrigin(p.setCommandTimeout))
	f.FuncP("write-out", "w", "the `FORMAT`: simple or json (default simple)", withOrigin(p.setFormat))
	f.DurationVar(&p.keepAliveTime, "keepalive-time", 0, "the `TIME` between gRPC's pings")
	f.DurationVar(&p.keepAliveTimeout, "keepalive-timeout", 0, "the `TIME` to answer a ping")
	f.IntVar(&p.maxSendBytes, "max-request-bytes", 0, "the config's limit on the `SIZE` of a request")
	f.IntVar(&p.maxRecvBytes, "max-recv-bytes", 0, "the config's limit on the `SIZE` of a reply")
	f.Bool("debug", false, "no effect, since gRPC's log shows passwords")
	f.Bool("hex", false, "no effect, since a report has no keys")
	f.BoolVarP(&p.help, "help", "h", false, "show this text")
	return p
}

func parseSettings(args []string, lookupEnv func(string) (string, bool)) (settings, error) {
	p := newParser()
	if err := p.parseFlags(args); err != nil {
		return settings{}, err
	}
	if p.help {
		return p.settings, nil
	}
	var errs []error
	p.flags.VisitAll(func(flag *pflag.Flag) { errs = append(errs, p.parseVariable(flag, lookupEnv)) })
	err := cmp.Or(cmp.Or(errs...), p.complete())
	return p.settings, err
}

func (p *parser) parseFlags(args []string) error {
	var refused error
	err := p.flags.ParseAll(args, func(flag *pflag.Flag, value string) error {
		flag.Changed = true
		// After an unset shell variable, the next flag would pass for the value.
		isNextFlag := strings.HasPrefix(value, "--") && slices.Contains(args, value)
		if isNextFlag && flag.Name != "password" {
			refused = needsValue(flag)
		} else {
			refused = p.set(flag, value, "--"+flag.Name)
		}
		return refused
	})
	switch {
	case refused != nil:
		return refused
	case err != nil:
		return withoutArgument(err)
	case p.flags.NArg() > 0:
		return fmt.Errorf("argument %d %s", len(args)-p.flags.NArg()+1, notAFlag)
	default:
		return nil
	}
}

const notAFlag = "is not a known flag; flags look like --endpoints=host:2379"

var (
	flagName = regexp.MustCompile(`^[a-z][a-z-]+$`)
	// secretFlag matches a flag that may have a secret run into its name.
	secretFlag = regexp.MustCompile(`^(password|auth-jwt-token)`)
)

// withoutArgument words an error of pflag's anew, and repeats only a flag's name.
func withoutArgument(err error) error {
	if missing, ok := errors.AsType[*pflag.ValueRequiredError](err); ok {
		return needsValue(missing.GetFlag())
	}
	if unknown, ok := errors.AsType[*pflag.NotExistError](err); ok {
		name := unknown.GetSpecifiedName()
		if flagName.MatchString(name) && !secretFlag.MatchString(name) {
			return fmt.Errorf("unknown flag --%s", name)
		}
	}
	return errors.New("an argument " + notAFlag)
}

func needsValue(flag *pflag.Flag) error { return fmt.Errorf("--%s needs a value", flag.Name) }

// builtIn describes the types that pflag parses itself. zero is what etcdctl
// silently uses if it cannot parse the variable.
var builtIn = map[string]struct{ form, zero string }{
	"bool":     {"true or false", "false"},
	"duration": {"a time with its unit, such as 2s or 500ms", "0"},
	"int":      {"a number of bytes", "0"},
}

func (p *parser) set(flag *pflag.Flag, value, origin string) error {
	p.origin = origin
	err := flag.Value.Set(value)
	if kind, ok := builtIn[flag.Value.Type()]; ok && err != nil {
		return fmt.Errorf("%s must be %s", origin, kind.form)
	}
	return err
}

// parseVariable sets a flag from its variable, unless the flag was given.
func (p *parser) parseVariable(flag *pflag.Flag, lookupEnv func(string) (string, bool)) error {
	variable := "ETCDCTL_" + strings.ToUpper(strings.ReplaceAll(flag.Name, "-", "_"))
	value, isSet := lookupEnv(variable)
	switch {
	case !isSet, flag.Name == "cluster", flag.Name == "help":
		return nil
	case flag.Changed:
		p.warn(fmt.Sprintf("--%s overrides %s here, but etcdctl would refuse to have both", flag.Name, variable),
			"unset the variable, or drop the flag")
		return nil
	case value == "":
		return nil
	}
	err := p.set(flag, value, variable)
	if kind, ok := builtIn[flag.Value.Type()]; ok && err != nil {
		p.warn(err.Error(), "until it is corrected it counts as "+kind.zero+", as it does in etcdctl")
		return p.set(flag, kind.zero, variable)
	}
	return err
}
