package transport

import (
	"errors"
	"regexp"
	"strconv"
	"strings"

	"google.golang.org/grpc/status"

	"github.com/etcdx/etcdx/internal/cause"
	"github.com/etcdx/etcdx/internal/compat"
	"github.com/etcdx/etcdx/internal/errclass"
)

// A gateway may repeat a password or a token in its error. This file takes them
// out. A password may also be an ordinary word, and to hide that in an ordinary
// sentence would both spoil the sentence and give the password away.

const (
	mask = "xxxxx"
	// statusMessage comes before the other side's words in the text of a gRPC error.
	statusMessage = " desc = "
	// A secret of longSecret bytes does not occur by chance, and is hidden anywhere.
	// A shorter one is hidden in the other side's words. One under shortSecret is
	// hidden there only where it stands as a value.
	shortSecret, longSecret = 6, 16
	// longestText bounds what a server or a gateway can put into an event, in bytes.
	longestText = 1000
)

// anyToken matches etcd's simple tokens and JWTs. It finds those whose value is
// not known: one that has been replaced, or a plain clientv3 client's.
var anyToken = regexp.MustCompile(`\b[A-Za-z]{16}\.\d+\b|\beyJ[\w-]+\.[\w-]+\.[\w-]+`)

func redact(endpoint string) string { return cause.Redact(endpoint, endpoint) }

// A safeError is an error whose text has been made fit for a log or a terminal.
type safeError struct {
	text string
	err  error
}

func (e *safeError) Error() string { return e.text }
func (e *safeError) Unwrap() error { return e.err }

// sanitize is withoutSecrets, and then shortens and escapes the text.
func (c *Client) sanitize(err error) error {
	if err == nil {
		return nil
	}
	err = c.withoutSecrets(err)
	text := err.Error()
	if len(text) > longestText {
		text = strings.ToValidUTF8(text[:longestText], "") + "..."
	}
	if text = cause.Escape(text); text == err.Error() {
		return err
	}
	return &safeError{text, err}
}

// A maskedError stands for an error that held a secret. It matches what that
// matched and has its code, but does not unwrap to it.
type maskedError struct {
	text string
	err  error
}

func (e *maskedError) Error() string        { return e.text }
func (e *maskedError) Is(target error) bool { return errors.Is(e.err, target) }

func (e *maskedError) GRPCStatus() *status.Status {
	code := status.Code(e.err)
	return status.New(code, strings.TrimPrefix(e.text, "rpc error: code = "+code.String()+statusMessage))
}

// withoutSecrets returns err itself, unless its text holds a password or a token.
func (c *Client) withoutSecrets(err error) error {
	if err == nil {
		return nil
	}
	original := err.Error()
	// etcd's own words hold no secret, and programs match them.
	text := strings.TrimSuffix(original, errclass.Inspect(err).ServerText())
	known := original[len(text):]
	if text == "" {
		return err
	}
	for _, endpoint := range c.endpoints() {
		text = cause.Redact(text, endpoint)
	}
	for _, secret := range c.secrets() {
		if secret != "" {
			quoted := strconv.Quote(secret)
			text = hide(hide(text, secret), quoted[1:len(quoted)-1])
			text = anyToken.ReplaceAllLiteralString(text, mask)
		}
	}
	if text += known; text == original {
		return err
	}
	return &maskedError{text, err}
}

func hide(text, secret string) string {
	if len(secret) >= longSecret {
		return strings.ReplaceAll(text, secret, mask)
	}
	ours, theirs, _ := strings.Cut(text, statusMessage)
	switch {
	case !strings.Contains(theirs, secret):
		return text
	case len(secret) >= shortSecret:
		theirs = strings.ReplaceAll(theirs, secret, mask)
	default:
		// A secret that is no valid UTF-8 does not compile, and cannot be sent either.
		if value, err := regexp.Compile(`(["'=:]|(?i:password|token)\W{1,3})` + regexp.QuoteMeta(secret) + `(\W|$)`); err == nil {
			theirs = value.ReplaceAllString(theirs, "${1}"+mask+"${2}")
		}
	}
	return ours + statusMessage + theirs
}

func (c *Client) secrets() []string {
	secrets := []string{compat.Token(c.cfg), c.cfg.Password}
	if t := c.tokens.current.Load(); t != nil {
		secrets = append(secrets, t.value, t.password)
	}
	if cli := c.cli.Load(); cli != nil && c.cfg.Endpoints == nil {
		secrets = append(secrets, compat.ClientToken(cli), cli.Password) // a plain client's Config is not known
	}
	return secrets
}
