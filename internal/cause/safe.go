package cause

import (
	"strconv"
	"strings"
)

// Escape makes text from a server or certificate safe for a terminal or a log,
// and keeps it on one line.
func Escape(s string) string {
	quoted := strconv.Quote(s)
	return unescapePrintable.Replace(quoted[1 : len(quoted)-1])
}

var unescapePrintable = strings.NewReplacer(`\"`, `"`, `\\`, `\`)

const mask = "xxxxx"

// Redact hides in text the password of each endpoint that is written as
// user:password@host. etcd ignores such a password, but it is still a secret.
func Redact(text string, endpoints ...string) string {
	for _, endpoint := range endpoints {
		// A comma may be part of a password, or may join endpoints.
		for _, part := range append([]string{endpoint}, strings.Split(endpoint, ",")...) {
			if password := passwordIn(part); password != "" {
				text = strings.ReplaceAll(text, password+"@", mask+"@")
			}
		}
	}
	return text
}

func passwordIn(endpoint string) string {
	if IsSocket(endpoint) {
		return ""
	}
	if scheme, rest, found := strings.Cut(endpoint, "://"); found && !strings.Contains(scheme, ":") {
		endpoint = rest
	}
	login := endpoint[:max(strings.LastIndex(endpoint, "@"), 0)]
	_, password, _ := strings.Cut(login, ":")
	return password
}

// Mask hides each of secrets in text, as it is and as %q writes it.
func Mask(text string, secrets ...string) string {
	for _, secret := range secrets {
		if secret != "" {
			quoted := strconv.Quote(secret)
			text = strings.NewReplacer(quoted[1:len(quoted)-1], mask, secret, mask).Replace(text)
		}
	}
	return text
}

// Truncate cuts text from a server down to about limit bytes.
func Truncate(text string, limit int) string {
	if len(text) <= limit {
		return text
	}
	return strings.ToValidUTF8(text[:limit], "") + "..."
}

// Reword returns an error that has this text, and unwraps to err.
func Reword(err error, text string) error {
	if text == err.Error() {
		return err
	}
	return &reworded{text, err}
}

type reworded struct {
	text string
	err  error
}

func (e *reworded) Error() string { return e.text }
func (e *reworded) Unwrap() error { return e.err }
