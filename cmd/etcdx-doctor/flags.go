package main

// This file gives etcdctl's settings their flags. pflag's errors
// repeat what they reject, and a slip can put a password anywhere, so none of
// them is passed on.

import (
	"errors"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strings"

	"github.com/spf13/pflag"

	"github.com/etcdx/etcdx/internal/etcdctl"
)

const usageText = `Usage: etcdx-doctor [flags]

Checks etcd endpoints, and says what is wrong with each. It writes no key.

%s
Each flag but --help has etcdctl's variable, which it overrides:
ETCDCTL_ENDPOINTS, ETCDCTL_DIAL_TIMEOUT and so on.

Exit status: 0 if all endpoints are healthy, 1 if any is not, 2 if the call or
one of its files is wrong.
`

func usage() string { return fmt.Sprintf(usageText, newParser().flags.FlagUsagesWrapped(pageWidth)) }

// flagHelp has the flags in the order in which --help shows them. A word in backquotes
// stands for the value, and a flag with none is true or false.
var flagHelp = []struct{ name, short, text string }{
	{"endpoints", "", "a comma-separated `LIST` (default " + etcdctl.DefaultEndpoint + ")"},
	{"cluster", "", "also check the URLs that members advertise"},
	{"discovery-srv", "d", "take the endpoints from the SRV records of `DOMAIN`"},
	{"discovery-srv-name", "", "the suffix `NAME` of the SRV service"},
	{"insecure-discovery", "", "if false, take only https records, and verify them against the domain (default true)"},
	{"cacert", "", "a PEM `FILE` of the CAs to trust"},
	{"cert", "", "a PEM `FILE` of the client certificate"},
	{"key", "", "a PEM `FILE` of its private key"},
	{"insecure-transport", "", "if false, use TLS even without those files (default true)"},
	{"insecure-skip-tls-verify", "", "accept any server certificate"},
	{"user", "", "the login, as `NAME[:PASSWORD]`"},
	{"password", "", "the `PASSWORD`; all of --user is then the name"},
	{"auth-jwt-token", "", "a `TOKEN`, in place of the user and password"},
	{"dial-timeout", "", "the `TIME` to connect; 0 means the command timeout (default " + etcdctl.Defaults().DialTimeout.String() + ")"},
	{"command-timeout", "", "the `TIME` to answer once connected (default " + etcdctl.DefaultCommandTimeout.String() + ")"},
	{"write-out", "w", "the `FORMAT`: simple or json (default simple)"},
	{"keepalive-time", "", "the `TIME` between gRPC's pings"},
	{"keepalive-timeout", "", "the `TIME` to answer a ping"},
	{"max-request-bytes", "", "the config's limit on the `SIZE` of a request"},
	{"max-recv-bytes", "", "the config's limit on the `SIZE` of a reply"},
	{"debug", "", "no effect, since gRPC's log shows passwords"},
	{"hex", "", "no effect, since a report has no keys"},
	{"help", "h", "show this text"},
}

// A parser fills in settings.
type parser struct {
	settings
	flags   *pflag.FlagSet
	setters map[string]etcdctl.Setter // by the flag's name
}

func newParser() *parser {
	f := pflag.NewFlagSet("etcdx-doctor", pflag.ContinueOnError)
	f.SortFlags = false
	f.SetInterspersed(false) // so that a stray argument's position is known
	p := &parser{settings: defaultSettings(), flags: f}
	p.setters = p.allSetters()
	for _, h := range flagHelp {
		define := f.BoolFuncP
		if strings.Contains(h.text, "`") {
			define = f.FuncP
		}
		define(h.name, h.short, h.text, func(value string) error { return p.setters[h.name](value, "--"+h.name) })
	}
	return p
}

func parseSettings(args []string, env etcdctl.Env) (settings, error) {
	p := newParser()
	if err := p.parseFlags(args); err != nil {
		return settings{}, err
	}
	if p.help {
		return p.settings, nil
	}
	if err := p.parseVariables(env); err != nil {
		return settings{}, err
	}
	err := p.complete()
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
			refused = flag.Value.Set(value)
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

// parseVariables sets each flag that was not given from its variable, and warns of the
// variables that belong to no flag.
func (p *parser) parseVariables(env etcdctl.Env) error {
	unknown := maps.Clone(env)
	delete(unknown, "ETCDCTL_API") // which etcdctl needed before 3.4, so many shells still set it
	for _, h := range flagHelp {
		if h.name == "help" {
			continue
		}
		delete(unknown, etcdctl.Variable(h.name))
		if err := p.parseVariable(h.name, env); err != nil {
			return err
		}
	}
	for _, variable := range slices.Sorted(maps.Keys(unknown)) {
		p.warn(fmt.Sprintf("%.60s is not a known variable, and has no effect", variable),
			"check its spelling against the flags in --help, or unset it")
	}
	return nil
}

func (p *parser) parseVariable(flag string, env etcdctl.Env) error {
	variable := etcdctl.Variable(flag)
	written, isSet := env[variable]
	if isSet && p.flags.Changed(flag) {
		p.warn(fmt.Sprintf("--%s overrides %s here, but etcdctl would refuse to have both", flag, variable),
			"unset the variable, or drop the flag")
		return nil
	}
	if env.Value(flag) != written {
		p.warn(variable+" was read here, but etcdctl would take the blanks or quotes around it for part of it", "remove them")
	}
	err := env.Set(flag, p.setters[flag])
	if unparsed, ok := errors.AsType[*etcdctl.ValueError](err); ok {
		p.warn(err.Error(), "until it is corrected it counts as "+unparsed.Zero+", as it does in etcdctl")
		return nil
	}
	return err
}
