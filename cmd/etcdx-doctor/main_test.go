package main

import (
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/etcdx/etcdx/internal/etcdtest"
)

func TestTheDoctorNamesAProxyThatRefusesOrIsDown(t *testing.T) {
	if !etcdtest.Alone(t) {
		return
	}
	proxy := httptest.NewServer(http.NotFoundHandler())
	defer proxy.Close()
	etcdtest.UseProxy(t, proxy.URL)
	expect := func(cause string) {
		t.Helper()
		var out strings.Builder
		code := run([]string{"--endpoints=etcd.invalid:2379", "--dial-timeout=1s"}, environment(""), &out, &out)
		text := strings.Join(strings.Fields(out.String()), " ")
		for _, want := range []string{"connection failed: " + cause, "proxy " + proxy.Listener.Addr().String(), "NO_PROXY"} {
			if code != exitUnhealthy || !strings.Contains(text, want) {
				t.Errorf("want %q, got the exit code %d and:\n%s", want, code, &out)
			}
		}
	}
	expect("the proxy refused the tunnel (404 Not Found)")
	proxy.Close()
	expect("connection refused")
}
