package cause

import "strings"

// An Endpoint is why one endpoint is not connected. The root package documents
// the first three fields, as EndpointError.
type Endpoint struct {
	Endpoint string
	Err      error
	Hint     string
	// FailedTLS is set if TLS is what failed.
	FailedTLS bool
}

// HasScheme reports whether endpoint is a URL with this scheme, in any case.
func HasScheme(endpoint, scheme string) bool {
	return strings.HasPrefix(strings.ToLower(endpoint), scheme+"://")
}

// Line returns the endpoint, what is wrong and what to check, on one line.
func (e Endpoint) Line() string { return Escape(e.Endpoint) + ": " + e.Text() }

// Text is Line without the endpoint.
func (e Endpoint) Text() string {
	text := Describe(e.Err)
	if e.Hint != "" {
		text += "; " + e.Hint
	}
	return Escape(text)
}
