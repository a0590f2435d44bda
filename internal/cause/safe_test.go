package cause

import (
	"strings"
	"testing"
	"unicode"
	"unicode/utf8"
)

func checkEscaped(t *testing.T, text string) {
	t.Helper()
	got := Escape(text)
	if !utf8.ValidString(got) || strings.ContainsFunc(got, func(r rune) bool { return !unicode.IsPrint(r) }) || Escape(got) != got {
		t.Errorf("Escape(%q) = %q", text, got)
	}
}

func TestEscapeChangesOnlyWhatCannotBePrinted(t *testing.T) {
	for text, want := range map[string]string{
		`höst "a" \ b`:  `höst "a" \ b`,
		"a\r\nb\t":      `a\r\nb\t`,
		"\x1b[2J":       `\x1b[2J`,
		"\xff\u202eabc": `\xff\u202eabc`,
	} {
		if got := Escape(text); got != want {
			t.Errorf("Escape(%q) = %q, want %q", text, got, want)
		}
	}
}

func TestRedactHidesThePasswordAndNothingElse(t *testing.T) {
	for endpoint, want := range map[string]string{
		"https://app:secret@etcd-0:2379": "https://app:xxxxx@etcd-0:2379",
		"app:se@cr:et@etcd-0":            "app:xxxxx@etcd-0",
		"https://app:se,cret@etcd-0:1":   "https://app:xxxxx@etcd-0:1",
		"http://a:1,b:2":                 "http://a:1,b:2",
		"https://app@etcd-0:2379":        "https://app@etcd-0:2379",
		"unix:@abstract":                 "unix:@abstract",
		"unix:///run/a:b@1.sock":         "unix:///run/a:b@1.sock",
	} {
		if got := Redact(endpoint, endpoint); got != want {
			t.Errorf("%s became %s, want %s", endpoint, got, want)
		}
	}
}
