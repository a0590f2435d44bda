package cause

import (
	"cmp"
	"fmt"
	"net/http"
	"net/url"
	"regexp"
	"strconv"
	"strings"
)

// Workaround: gRPC has no error values for a failed CONNECT. It gives these words, and
// then the proxy's whole answer.
var (
	tunnelTexts  = []string{"failed to do connect handshake", "reading server HTTP response", "failed to write the HTTP request"}
	tunnelStatus = regexp.MustCompile(`(?:HTTP/\d\.\d|status code:) (\d{3})`)
)

// noAddressText is how dialing fails when gRPC found no address for the proxy.
const noAddressText = "dial tcp: missing address"

// describeTunnel gives only the code of the proxy's answer. The rest may be a
// page of HTML, or repeat the proxy's login.
func describeTunnel(err error) string {
	match := tunnelStatus.FindStringSubmatch(err.Error())
	if match == nil {
		return "the proxy did not open a tunnel"
	}
	code, _ := strconv.Atoi(match[1])
	return fmt.Sprintf("the proxy refused the tunnel (%s)", strings.TrimSpace(match[1]+" "+http.StatusText(code)))
}

// proxyFor returns the proxy that the environment names for endpoint, or nil.
func proxyFor(endpoint string) *url.URL {
	if IsSocket(endpoint) {
		return nil
	}
	if !strings.Contains(endpoint, "://") {
		endpoint = "https://" + endpoint
	}
	u, err := url.Parse(endpoint)
	if err != nil || u.Host == "" {
		return nil
	}
	// gRPC asks for https, whatever the endpoint's scheme.
	proxy, _ := http.ProxyFromEnvironment(&http.Request{URL: &url.URL{Scheme: "https", Host: u.Host}})
	return proxy
}

// ByProxy reports whether connecting to endpoint may have failed at an HTTP proxy,
// so that err says nothing about the endpoint.
func ByProxy(err error, endpoint string) bool { return Failure{Err: err}.proxyHint(endpoint) != "" }

// proxyHint says what to check if the failure is a proxy's, or returns "". A dial option
// can turn the proxy off, so the environment proves nothing: the error must fit as well.
func (f Failure) proxyHint(endpoint string) string {
	proxy := proxyFor(endpoint)
	if proxy == nil || f.CustomDialer {
		return ""
	}
	name := fmt.Sprintf("the proxy %s from HTTPS_PROXY", proxy.Host)
	const bypass = ", or add the endpoint's host to NO_PROXY"
	reason, text := ReasonOf(f.Err), cmp.Or(f.Err, ErrNoAnswer).Error()
	dialedProxyPort := strings.Contains(text, "dial tcp ") && strings.Contains(text, ":"+cmp.Or(proxy.Port(), "443")+": ")
	switch {
	case reason == NoTunnel:
		return "check that " + name + " allows and reaches this endpoint" + bypass
	case ContainsAny(text, noAddressText, "lookup "+proxy.Hostname()+":", "lookup "+proxy.Hostname()+" "):
		return name + " cannot be looked up: check its name" + bypass
	case dialedProxyPort:
		return name + " cannot be reached: check that it is running" + bypass
	case reason == NoAnswer:
		return "check the member, and " + name + bypass
	default:
		return ""
	}
}
