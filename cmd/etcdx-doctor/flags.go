package main

// This file reads the command line as etcdctl's parser does. The flag package
// does not know -wjson, and its errors repeat what they reject. Those here never
// do, since a slip can put a password anywhere.

import (
	"fmt"
	"regexp"
	"slices"
	"strings"
)

// An option is a flag and its variable.
type option struct {
	name     string
	isSwitch bool // it needs no value
	flagOnly bool
	// zero is what etcdctl silently uses if it cannot parse the variable. It is
	// empty if etcdctl cannot work then.
	zero string
	// set takes a value, which came from the flag or variable named by origin.
	set func(value, origin string) error
}

func (o option) withoutVariable() option {
	o.flagOnly = true
	return o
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

var (
	flagName = regexp.MustCompile(`^(--[a-z][a-z-]*)(=|$)`)
	// secretFlag matches a flag that may have a secret run into its name.
	secretFlag = regexp.MustCompile(`^--(password|auth-jwt-token)`)
)

func unknownArgument(arg string, position int) error {
	if m := flagName.FindStringSubmatch(arg); m != nil && !secretFlag.MatchString(arg) {
		return fmt.Errorf("unknown flag %s", m[1])
	}
	return fmt.Errorf("argument %d is not a known flag; flags look like --endpoints=host:2379", position)
}
