package cause

import (
	"strconv"
	"strings"
	"unicode"
	"unicode/utf8"
)

// Escape makes text from a server or certificate safe for a terminal or a log,
// and keeps it on one line.
func Escape(s string) string {
	var b strings.Builder
	for len(s) > 0 {
		r, n := utf8.DecodeRuneInString(s)
		if unicode.IsPrint(r) && r != utf8.RuneError {
			b.WriteRune(r)
		} else {
			b.WriteString(strings.Trim(strconv.QuoteToASCII(s[:n]), `"`))
		}
		s = s[n:]
	}
	return b.String()
}

// Redact hides in text the password that endpoint holds, if it is written as
// user:password@host. etcd ignores such a password, but it is still a secret.
func Redact(text, endpoint string) string {
	if IsSocket(endpoint) {
		return text
	}
	// A comma may be part of a password, or may join endpoints.
	for _, part := range append([]string{endpoint}, strings.Split(endpoint, ",")...) {
		if scheme, rest, found := strings.Cut(part, "://"); found && !strings.Contains(scheme, ":") {
			part = rest
		}
		if at := strings.LastIndex(part, "@"); at >= 0 {
			if _, password, _ := strings.Cut(part[:at], ":"); password != "" {
				text = strings.ReplaceAll(text, password+"@", "xxxxx@")
			}
		}
	}
	return text
}
