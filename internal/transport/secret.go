package transport

import (
	"errors"
	"strings"

	"google.golang.org/grpc/status"

	"github.com/etcdx/etcdx/internal/cause"
	"github.com/etcdx/etcdx/internal/compat"
	"github.com/etcdx/etcdx/internal/errclass"
)

// A gateway may repeat a password or a token in its error. This file takes them out.

const (
	// statusMessage comes before the other side's words in the text of a gRPC error.
	statusMessage = " desc = "
	// A secret of longSecret bytes does not occur by chance, and is hidden anywhere. A
	// shorter one may be an ordinary word, so it is hidden only in the other side's words.
	longSecret = 16
	// longestText bounds what a server or a gateway can put into an event, in bytes.
	longestText = 1000
)

// Sanitize makes err fit for a log or a terminal: with no secret, short and escaped.
func (c *Client) Sanitize(err error) error {
	if err == nil {
		return nil
	}
	err = c.withoutSecrets(err)
	return cause.Reword(err, cause.Escape(cause.Truncate(err.Error(), longestText)))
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
	// Leave a known error text at the end untouched. It holds no secret, and programs match on
	// it.
	text := strings.TrimSuffix(original, errclass.Inspect(err).KnownText())
	known := original[len(text):]
	text = cause.Redact(text, c.endpoints()...)
	for _, secret := range c.secrets() {
		text = hide(text, secret)
	}
	if text+known == original {
		return err
	}
	return &maskedError{text + known, err}
}

func hide(text, secret string) string {
	ours, theirs, found := strings.Cut(text, statusMessage)
	switch {
	case len(secret) >= longSecret:
		return cause.Mask(text, secret)
	case found && !strings.HasPrefix(theirs, "etcdx: "):
		return ours + statusMessage + cause.Mask(theirs, secret)
	default:
		return text
	}
}

func (c *Client) secrets() []string {
	secrets := append(c.logins.Secrets(), compat.Token(c.cfg), c.cfg.Password)
	if cli := c.cli.Load(); c.adopted {
		secrets = append(secrets, compat.ClientToken(cli), cli.Password) // a plain client's Config is not known
	}
	return secrets
}
