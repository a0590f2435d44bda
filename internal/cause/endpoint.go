package cause

import "strings"

// An Endpoint is why one endpoint is not connected. The root package documents
// the fields, as EndpointError.
type Endpoint struct {
	Endpoint string
	Err      error
	Hint     string
}

// HasScheme reports whether endpoint is a URL with this scheme, in any case.
func HasScheme(endpoint, scheme string) bool {
	return strings.HasPrefix(strings.ToLower(endpoint), scheme+"://")
}
