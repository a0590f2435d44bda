package etcdctl

// This file turns the text of a flag or variable into a value. A slip can put a password
// in any of them, so no error repeats the text.

import (
	"runtime"
	"strconv"
	"strings"
	"time"
	"unicode"
)

const prefix = "ETCDCTL_"

// Variable returns the name of the variable that stands for a flag.
func Variable(flag string) string {
	return prefix + strings.ToUpper(strings.ReplaceAll(flag, "-", "_"))
}

// An Env holds the ETCDCTL_ variables by name, as they are written.
type Env map[string]string

// ParseEnv picks the variables out of a list like that of os.Environ.
func ParseEnv(environ []string) Env {
	env := make(Env)
	for _, pair := range environ {
		name, value, _ := strings.Cut(pair, "=")
		if runtime.GOOS == "windows" { // where the case of a name does not count
			name = strings.ToUpper(name)
		}
		if strings.HasPrefix(name, prefix) {
			env[name] = value
		}
	}
	return env
}

// Value returns a flag's variable, less the blanks and quotes that an env file or a
// mounted secret leaves around it. A password may really have those, so it keeps them.
func (e Env) Value(flag string) string {
	written := e[Variable(flag)]
	if flag == "password" || flag == "endpoints" { // splitEndpoints tidies each entry
		return written
	}
	value := trimBlanks(written)
	for _, quote := range []string{`"`, `'`} {
		if len(value) > 1 && strings.HasPrefix(value, quote) && strings.HasSuffix(value, quote) {
			return value[1 : len(value)-1]
		}
	}
	if endsInPassword := flag == "user" && strings.Contains(value, ":"); endsInPassword {
		return strings.TrimLeftFunc(written, isBlank)
	}
	return value
}

// Set passes a flag's variable to set. As in etcdctl, an empty one counts as unset.
func (e Env) Set(flag string, set Setter) error {
	if value := e.Value(flag); value != "" {
		return set(value, Variable(flag))
	}
	return nil
}

func isBlank(r rune) bool { return unicode.IsSpace(r) || r == '\ufeff' }

func trimBlanks(text string) string { return strings.TrimFunc(text, isBlank) }

// A Setter parses a value and stores it. origin is the flag or variable that gave it.
type Setter func(value, origin string) error

// A ValueError is about a switch, a time or a size that cannot be parsed.
type ValueError struct {
	origin, form string
	// Zero is what the setter has stored. etcdctl silently uses it for such a variable.
	Zero string
}

func (e *ValueError) Error() string { return e.origin + " must be " + e.form }

func parsed[T any](target *T, parse func(string) (T, error), form, zero string) Setter {
	return func(value, origin string) (err error) {
		if *target, err = parse(value); err != nil {
			*target = *new(T)
			return &ValueError{origin, form, zero}
		}
		return nil
	}
}

// Bool returns the setter of a switch.
func Bool(target *bool) Setter { return parsed(target, strconv.ParseBool, "true or false", "false") }

func duration(target *time.Duration) Setter {
	return parsed(target, time.ParseDuration, "a time with its unit, such as 2s or 500ms", "0")
}

func size(target *int) Setter {
	return parsed(target, func(value string) (int, error) {
		n, err := strconv.ParseInt(value, 0, strconv.IntSize)
		return int(n), err
	}, "a number of bytes", "0")
}

func text(target *string) Setter {
	return func(value, _ string) error {
		*target = value
		return nil
	}
}
